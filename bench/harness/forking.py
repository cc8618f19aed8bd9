"""Lets a forked `baton up` or `baton node` fork its own children, so that no worker has to import torch again."""

import gc
import logging
import os
import runpy
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from cli.assignment import PYTHON


class ForkingPopen(subprocess.Popen[bytes]):
    """For `python -m MODULE`, the child runs the module instead of a new interpreter. It is still the caller's own
    child, with the pipes and the session that were asked for. Only its command line is its parent's."""

    def __init__(self, args: Any, *others: Any, **options: Any) -> None:
        if isinstance(args, list | tuple) and list(args[: len(PYTHON)]) == PYTHON:
            words, environment = list(args[len(PYTHON) :]), dict(options.get("env") or os.environ)
            options["preexec_fn"] = partial(_run_module, words, environment, options.get("preexec_fn"))
            sys.stdout.flush()
        super().__init__(args, *others, **options)


def _run_module(words: list[str], environment: Mapping[str, str], prepare: Callable[[], object] | None) -> NoReturn:
    status = 1
    try:
        if prepare:
            prepare()
        _forget_parent(environment)
        sys.argv = words
        sys.modules.pop(words[0], None)
        runpy.run_module(words[0], run_name="__main__")
        status = 0
    except SystemExit as end:
        status = int(end.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)


def _forget_parent(environment: Mapping[str, str]) -> None:
    """What exec would have done."""
    gc.freeze()  # The parent's connections and tasks are not ours to finalise.
    gc.enable()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # As Python starts. Popen has just undone it.
    os.environ.clear()
    os.environ.update(environment)
    logging.root.handlers.clear()
    sys.stdin = os.fdopen(0, closefd=False)
    # Last, since Popen returns once its pipe is closed. The numbers stay taken, as the parent's objects name them.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(file.name) for file in Path("/dev/fd").iterdir()} - {0, 1, 2, nothing}:
        os.dup2(nothing, descriptor, inheritable=False)
