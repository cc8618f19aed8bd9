"""The engine's thread: steps the engine, passes its tokens through the text layer, and contains what goes wrong."""

import logging
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue

from shared.chunks import Delta
from shared.errors import Failure, FatalError, brief
from worker.engine.protocol import Engine, Output, Request, generation_failed
from worker.tasks.base import AnyTask, EngineChoice

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    task: AnyTask
    delta: Delta | None = None
    error: Failure | None = None
    is_first: bool = False
    is_last: bool = False


def prove(engine: Engine, request: Request) -> None:
    """Generate one token. A worker that cannot must never look healthy."""
    if len(request.prompt) >= (room := engine.info.context_length) > 1:
        raise FatalError(f"One image takes {len(request.prompt)} tokens, and the context has room for {room}.")
    try:
        engine.add(request)
        while not (outputs := engine.step()):
            if engine.fault:
                raise RuntimeError(engine.fault)
        engine.abort(request.id)
        if failure := outputs[0].error:
            raise RuntimeError(failure.message)
    except Exception as error:
        raise FatalError(f"The model cannot generate: {brief(error)}.") from error


class Runner:
    """Other threads give it orders, which it carries out between steps."""

    def __init__(self, engine: Engine, deliver: Callable[[list[Update]], None]) -> None:
        self._engine = engine
        self._deliver = deliver
        self._orders: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._tasks: list[AnyTask] = []
        self._in_engine: set[AnyTask] = set()
        self._owners: dict[Hashable, tuple[AnyTask, EngineChoice]] = {}
        # Set aside while a job that may have killed workers runs alone.
        self._suspended: set[AnyTask] = set()
        # Part of a step that raised. Each runs alone until it has made a token.
        self._unproven: set[AnyTask] = set()
        self._steps = 0
        self._is_idle = True

    @property
    def activity(self) -> tuple[int, int] | None:
        """None while there is nothing to do; otherwise a value that changes for as long as the work advances."""
        return None if self._is_idle else (self._steps, self._engine.progress)

    def start(self, task: AnyTask) -> None:
        self._orders.put(lambda: self._tasks.append(task))

    def stop(self, task: AnyTask) -> None:
        self._orders.put(lambda: self._remove(task))

    def suspend(self) -> Future[None]:
        """Set aside everything that has been started. The future is done once none of it is in a step."""
        done: Future[None] = Future()

        def suspend() -> None:
            self._suspended.update(self._tasks)
            if done.set_running_or_notify_cancel():
                done.set_result(None)

        self._orders.put(suspend)
        return done

    def resume(self) -> None:
        self._orders.put(self._suspended.clear)

    def run(self) -> None:
        """Never returns; raises FatalError if the engine can no longer generate."""
        self._is_idle = False
        while True:
            while not self._orders.empty():
                self._orders.get()()
            self._arrange()
            if self._in_engine:
                self._step()
            else:
                self._is_idle = True
                self._orders.get()()
                self._is_idle = False

    def _arrange(self) -> None:
        """Make the engine hold exactly the tasks that should run now."""
        wanted = [task for task in self._tasks if task not in self._suspended]
        wanted = [task for task in wanted if task in self._unproven][:1] or wanted
        for task in self._in_engine.difference(wanted):
            self._withdraw(task)
        for task in wanted:
            if task not in self._in_engine:
                self._in_engine.add(task)
                self._owners.update({choice: (task, choice) for choice in task.choices})
                for request in task.requests():
                    self._engine.add(request)

    def _step(self) -> None:
        try:
            outputs = self._engine.step()
        except Exception as error:
            logger.debug("A step raised.", exc_info=True)
            cause = brief(error)
        else:
            self._steps += bool(outputs)
            self._deliver([self._advance(output) for output in outputs if output.id in self._owners])
            return
        # Outside the handler, whose traceback holds the failed step's tensors.
        self._recover(cause)

    def _advance(self, output: Output) -> Update:
        task, choice = self._owners[output.id]
        if output.error:
            return self._fail(task, output.error)
        self._unproven.discard(task)
        is_first = not choice.ids
        try:
            delta = choice.advance(output)
        except Exception as error:
            return self._fail(task, generation_failed(brief(error)))
        if delta.finish_reason:
            self._engine.abort(choice)
        if is_last := bool(delta.finish_reason) and not task.num_unfinished:
            self._remove(task)
        return Update(task, delta, is_first=is_first, is_last=is_last)

    def _recover(self, cause: str) -> None:
        involved = list(self._in_engine)
        for task in involved:
            self._withdraw(task)
        if len(involved) > 1:
            logger.warning("A step failed (%s); its %d jobs are retried one at a time.", cause, len(involved))
            self._unproven.update(involved)
        else:
            # If the engine is what broke, this raises, and the job goes to another worker.
            prove(self._engine, Request("proof", [0]))
            self._deliver([self._fail(involved[0], generation_failed(cause))])

    def _fail(self, task: AnyTask, error: Failure) -> Update:
        self._remove(task)
        return Update(task, error=error, is_last=True)

    def _remove(self, task: AnyTask) -> None:
        if task in self._tasks:
            self._tasks.remove(task)
        self._withdraw(task)
        self._suspended.discard(task)
        self._unproven.discard(task)

    def _withdraw(self, task: AnyTask) -> None:
        self._in_engine.discard(task)
        for choice in task.choices:
            self._engine.abort(choice)
            self._owners.pop(choice, None)
