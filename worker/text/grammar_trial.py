"""Tries a large grammar in a process of its own. llguidance cannot be interrupted, some grammars take it minutes or
gigabytes, and a long chain of `$ref` overflows its stack, which would end the worker.

This file is also that process's program, so it imports nothing of Baton's.
"""

import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

# Of CPU time, so that a busy worker and an idle one agree.
MAX_SECONDS = 10
_MAX_BYTES = 2**30
_USUAL_STACK = 2 * 2**20


def try_apart(source: str, vocab_size: int) -> None:
    """Raises ValueError if compiling it would harm the worker. Its other mistakes are left for the real compilation."""
    command = [sys.executable, "-P", __file__, str(vocab_size), str(MAX_SECONDS)]
    # In a session of its own, or Ctrl-C would look like the grammar's fault.
    trial = subprocess.run(command, input=source.encode(), capture_output=True, check=False, start_new_session=True)
    if b"unknown special token" in trial.stdout:  # The trial stopped there, and so proves nothing of the rest.
        raise ValueError("it names a special token")
    if trial.returncode == -signal.SIGXCPU:
        raise ValueError(f"it takes over {MAX_SECONDS} s to compile")
    if trial.returncode in (-signal.SIGSEGV, -signal.SIGBUS):
        raise ValueError("it is nested too deeply")
    if trial.returncode in (-signal.SIGABRT, -signal.SIGKILL):
        raise ValueError("it takes too much memory to compile")


def _compile(vocab_size: int, seconds: int) -> None:
    source, tokenizer = sys.stdin.buffer.read().decode(), LLTokenizer("byte", n_vocab=vocab_size)
    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_DATA, _MAX_BYTES)):
        with suppress(ValueError):  # The hard limit is lower still.
            resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))
    # A little less stack than the worker's threads have, so that what passes here fits there.
    stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
    threading.stack_size((_USUAL_STACK if stack == resource.RLIM_INFINITY else stack) * 7 // 8)

    def attempt() -> None:
        matcher = LLMatcher(tokenizer, source, log_level=0)
        matcher.compute_bitmask()
        print(matcher.get_error().partition("\n")[0])

    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()


if __name__ == "__main__":
    _compile(*map(int, sys.argv[1:]))
