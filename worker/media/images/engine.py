"""Runs pipelines, one job at a time. A pipeline keeps its loop to itself, so it has a thread of its own."""

import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import torch

from shared.chunks import Delta
from shared.errors import Failure, RequestError, brief
from worker.engine.protocol import Engine, EngineInfo, Output, Request
from worker.media.images.drawing import draw
from worker.media.images.plan import Plan, Planner

# `step` returns this often, so that a cancellation need not wait for a denoising step to end.
_POLL_SECONDS = 0.05
# On a CPU, one layer of a large picture can take minutes. Past this much computing it counts as hung.
_LONGEST_LAYER_SECONDS = 600


class _AbortedError(BaseException):
    """Unwinds a pipeline, past any handler of its own."""


@dataclass
class _Run:
    plan: Plan
    is_proof: bool
    # A Failure refuses the job, and a string says why the pipeline broke.
    results: SimpleQueue[Delta | Failure | str] = field(default_factory=SimpleQueue)
    is_aborted: bool = False


class DrawingEngine(Engine):
    def __init__(self, info: EngineInfo, planner: Planner) -> None:
        self.info, self.planner = info, planner
        self._runs: dict[Hashable, _Run] = {}
        self._waiting: SimpleQueue[_Run] = SimpleQueue()
        self._current: _Run | None = None
        self._layers = 0
        # The count of layers that `progress` last saw, and the thread's CPU time when it first saw that.
        self._seen = (0, 0.0)
        parts = {id(part): part for pipeline in planner.pipelines.values() for part in pipeline.components.values()}
        for part in parts.values():
            for module in part.modules() if isinstance(part, torch.nn.Module) else ():
                module.register_forward_pre_hook(self._before_layer)
        self._thread = threading.Thread(target=self._keep_drawing, args=(torch.get_num_threads(),), daemon=True)
        self._thread.start()

    def add(self, request: Request) -> None:
        self._runs[request.id] = run = _Run(request.media or self.planner.proof(), is_proof=request.media is None)
        self._waiting.put(run)

    def abort(self, request_id: Hashable) -> None:
        if run := self._runs.pop(request_id, None):
            run.is_aborted = True

    def step(self) -> list[Output]:
        if not self._runs:
            return []
        request_id, run = next(iter(self._runs.items()))
        try:
            result = run.results.get(timeout=_POLL_SECONDS)
        except Empty:
            return []
        if isinstance(result, str):
            raise RuntimeError(result)
        if isinstance(result, Failure):
            return [Output(request_id, [], error=result)]
        return [] if run.is_proof and not result.finish_reason else [Output(request_id, [], media=result)]

    @property
    def progress(self) -> int:
        """Layers begun and, on a CPU, the milliseconds spent computing the last. A thread that is stuck spends none."""
        layers = self._layers
        if self.info.device != "cpu" or not hasattr(time, "pthread_getcpuclockid"):
            return layers
        spent = time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident or 0))
        if layers != self._seen[0]:
            self._seen = (layers, spent)
        return layers + int(1000 * min(spent, self._seen[1] + _LONGEST_LAYER_SECONDS))

    def close(self) -> None:
        for request_id in list(self._runs):
            self.abort(request_id)

    def _before_layer(self, *_: object) -> None:
        self._layers += 1
        if self._current and self._current.is_aborted:
            raise _AbortedError

    def _keep_drawing(self, threads: int) -> None:
        torch.set_num_threads(threads)
        while True:
            self._run(self._waiting.get())

    def _run(self, run: _Run) -> None:
        self._current = run
        try:
            draw(run.plan, run.results.put)
        except _AbortedError:
            pass
        except RequestError as error:
            run.results.put(error.failure)
        except Exception as error:
            run.results.put(brief(error))
        finally:
            self._current = None
