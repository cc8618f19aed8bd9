"""Runs a forward pass a little at a time. Its thread only keeps its place, and never runs beside the caller."""

import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue

import torch


class PausingPass(threading.Thread):
    def __init__(self, forward: Callable[[], torch.Tensor]) -> None:
        super().__init__(daemon=True)
        self._forward, self._result = forward, Future[torch.Tensor]()
        # Each lets it run until that time. None cancels it.
        self._deadlines = SimpleQueue[float | None]()
        self._deadline = 0.0
        self._has_stopped = threading.Semaphore(0)
        self.start()

    @staticmethod
    def add_pauses(model: torch.nn.Module) -> None:
        """From now on, such a pass can pause after any of the model's innermost modules."""
        for module in model.modules():
            if not any(True for _ in module.children()):
                module.register_forward_hook(_pause_if_due)

    def advance(self, seconds: float) -> torch.Tensor | None:
        """Run it for this long, and on to its next pause. Gives its result if it has ended, or raises what it did."""
        self._deadlines.put(time.monotonic() + seconds)
        self._has_stopped.acquire()
        return self._result.result() if self._result.done() else None

    def cancel(self) -> None:
        self._deadlines.put(None)
        self.join()

    def run(self) -> None:
        try:
            self._wait()
            with torch.inference_mode():
                self._result.set_result(self._forward())
        except CancelledError:
            pass  # If it were kept, its traceback would hold all the activations.
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # The same goes for this, which has to be kept.
            self._result.set_exception(error)
        finally:
            self._has_stopped.release()

    def pause_if_due(self) -> None:
        if time.monotonic() >= self._deadline:
            self._has_stopped.release()
            self._wait()

    def _wait(self) -> None:
        if (deadline := self._deadlines.get()) is None:
            raise CancelledError
        self._deadline = deadline


def _pause_if_due(*_: object) -> None:
    if isinstance(thread := threading.current_thread(), PausingPass):
        thread.pause_if_due()
