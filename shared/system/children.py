"""What the supervisor and a worker both need in order to run a child process."""

import ctypes
import signal
import sys
from collections.abc import Callable
from functools import partial

_SET_PARENT_DEATH_SIGNAL = 1


def dying_with_parent(by: signal.Signals) -> Callable[[], object] | None:
    """A `preexec_fn` by which even a parent that gets SIGKILL leaves no child behind."""
    # Looked up before the fork: after it, another thread's lock could be held for ever.
    return partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, by) if sys.platform == "linux" else None


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit code {status}"
    return f"signal {signal.Signals(-status).name if -status in set(signal.Signals) else -status}"
