"""Watches a download: reports how far it is, and gives up on one that has stalled."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from worker.engine.protocol import Report

_REPORT_EVERY = 0.5


class Downloaded(str):
    """A report that has its numbers with it. Its text moves in steps of 5%, so that a log says each once."""

    completed: int
    total: int

    @classmethod
    def of(cls, completed: int, total: int) -> "Downloaded":
        report = cls(f"downloading, {completed * 20 // total * 5}% of {total / 1e6:.0f} MB")
        report.completed, report.total = completed, total
        return report


def unless_stalled(fetch: Callable[[type[tqdm]], Path], patience: float, report: Report) -> Path:
    """`fetch` is given a class of progress bar. Raises TimeoutError once no bar has moved for `patience` seconds.

    Some of the hub client's calls have no timeout and none can be cancelled, so it runs on a thread that is then left
    behind. If that ever finishes, the next start finds its files."""
    result: Future[Path] = Future()
    moved_at, is_watched = time.monotonic(), True

    class Progress(tqdm):
        """A bar that draws nothing. Of the several that a download makes, the one for bytes written reports."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self._counts_bytes, self._reported_at = options.get("desc", "").startswith("Reconstructing"), 0.0

        def update(self, n: float | None = 1) -> None:
            nonlocal moved_at
            self.n += n or 0
            moved_at = time.monotonic() if n else moved_at
            is_due = is_watched and time.monotonic() - self._reported_at > _REPORT_EVERY
            if is_due and self._counts_bytes and self.total and self.total > 2**24:
                self._reported_at = time.monotonic()
                report(Downloaded.of(int(self.n), int(self.total)))

    def run() -> None:
        try:
            result.set_result(fetch(Progress))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="hub", daemon=True).start()
    while not wait([result], max(moved_at + patience - time.monotonic(), 0)).done:
        if time.monotonic() - moved_at >= patience:
            is_watched = False
            raise TimeoutError(f"it made no progress for {patience:g} s")
    return result.result()
