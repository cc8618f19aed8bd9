"""Runs `llama-server` as the worker's child, on a socket that only this user can reach."""

import logging
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections import deque
from pathlib import Path

from shared.system.children import describe_exit, dying_with_parent
from worker.engine.external.llama_build import LlamaBuild

logger = logging.getLogger(__name__)

_CAUSES = {
    signal.SIGILL: "it was built for a newer processor than this one; build llama.cpp here and put it on PATH",
    signal.SIGKILL: "the system probably ran out of memory; try a smaller quantisation or --max-model-len",
    signal.SIGBUS: "the model's file was probably changed or cut short while in use",
    signal.SIGSEGV: "that is a fault in llama.cpp, or a damaged model file",
}


class LlamaProcess:
    def __init__(self, build: LlamaBuild, arguments: list[str]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="baton-"))
        self.socket = str(self._folder / "llama.sock")
        self._last_lines: deque[str] = deque(maxlen=50)
        self._process = subprocess.Popen(
            [build.program, *arguments, "--host", self.socket],
            env={name: value for name, value in os.environ.items() if name != "LLAMA_API_KEY"} | build.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the worker, which still needs its child in order to drain.
            preexec_fn=dying_with_parent(signal.SIGKILL),
        )
        self._log_thread = threading.Thread(target=self._read_log, name="llama-log", daemon=True)
        self._log_thread.start()

    @property
    def death(self) -> str | None:
        if (status := self._process.poll()) is None:
            return None
        self._log_thread.join(1)
        errors = (line for line in self._last_lines if re.search(r"error|failed|assert", line, re.IGNORECASE))
        cause = next((text for number, text in _CAUSES.items() if status == -number), None) or next(errors, None)
        return f"llama-server ended with {describe_exit(status)}" + (f": {cause[-300:].rstrip('.')}" if cause else "")

    def has_logged(self, words: str) -> bool:
        """Among its last lines, once it has ended."""
        return any(words in line for line in self._last_lines)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read_log(self) -> None:
        assert self._process.stdout
        for raw in self._process.stdout:
            line = raw.decode(errors="replace").strip()
            self._last_lines.append(re.sub(r"^[\d.]+ [A-Z] ", "", line))
            logger.debug("llama-server: %s", line)
