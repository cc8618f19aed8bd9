"""Has pytest-xdist fork its processes from the harness's fork server, which they then share.

Otherwise each of them imports torch, transformers and diffusers twice: for itself, and for a fork server of its own.
They also inherit what bench/harness/preloaded.py prepares, such as FastAPI's validators. `-n0` gives a plain process.
"""

import atexit
import os
import sys
from multiprocessing import Pipe, forkserver
from pathlib import Path
from types import ModuleType

import psutil
from execnet import gateway_io
from execnet.gateway_base import Popen2IO

from bench.harness.processes import FORKS, kill_all

_SERVER = forkserver._forkserver


def fork_test_processes():
    # Importing torch's libraries may start CUDA's driver, which no fork can then use.
    if sys.platform == "linux" and not Path("/dev/nvidiactl").exists():
        gateway_io.Popen2IOMaster = _Forked
        _SERVER.ensure_running()
        atexit.register(_kill_children, psutil.Process(_SERVER._forkserver_pid))


def _kill_children(server):
    """What a crashed test left would keep the server alive, and with it any pipe that pytest writes to."""
    kill_all(server.children(recursive=True))


class _Forked(Popen2IO):
    """Stands in for execnet's `python -c PROGRAM`, and the pipes to and from it."""

    def __init__(self, command, execmodel):
        (their_input, our_output), (our_input, their_output) = Pipe(duplex=False), Pipe(duplex=False)
        key = getattr(_SERVER, "_forkserver_authkey", None)  # From Python 3.14, the server asks for it.
        with their_input, our_output, our_input, their_output:
            self._process = FORKS.Process(target=_run, args=(command[-1], key, their_input, their_output))
            self._process.start()
            files = os.fdopen(os.dup(our_output.fileno()), "wb"), os.fdopen(os.dup(our_input.fileno()), "rb")
        super().__init__(*files, execmodel)

    def wait(self):
        self._process.join()
        return self._process.exitcode

    def kill(self):
        self._process.kill()


def _run(program, key, source, sink):
    with source, sink:
        os.dup2(source.fileno(), 0)
        os.dup2(sink.fileno(), 1)
    sys.stdin = os.fdopen(0, closefd=False)
    # A fork knows the server's address, but not its process id, and so would start another.
    _SERVER.ensure_running, _SERVER._forkserver_authkey = lambda: None, key
    main = sys.modules["__main__"] = ModuleType("__main__")  # Or each of our own forks would import pytest.
    exec(program, vars(main))
