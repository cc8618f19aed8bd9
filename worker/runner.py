"""The engine's thread: steps the engine, passes its tokens through the text layer, and contains what goes wrong."""

import logging
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue

from shared.chunks import Delta
from shared.errors import Failure, FatalError, brief
from worker.engine.protocol import Engine, Output, Request, generation_failed
from worker.tasks.base import Generation
from worker.tasks.pool import PooledText
from worker.text.choice import Choice

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    generation: Generation
    delta: Delta | None = None
    error: Failure | None = None
    is_first: bool = False
    is_last: bool = False


def prove(engine: Engine, request: Request | None = None) -> None:
    """Generate one token. A worker that cannot must never look healthy."""
    request = request or Request("proof", [0])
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
        self._generations: list[Generation] = []
        self._in_engine: set[Generation] = set()
        self._owners: dict[Hashable, tuple[Generation, Choice | PooledText]] = {}
        # Set aside while a job that may have killed workers runs alone.
        self._suspended: set[Generation] = set()
        # Part of a step that raised. Each runs alone until it has made a token.
        self._unproven: set[Generation] = set()
        self._steps = 0
        self._is_idle = True

    @property
    def activity(self) -> tuple[int, int] | None:
        """None while there is nothing to do; otherwise a value that changes for as long as the work advances."""
        return None if self._is_idle else (self._steps, self._engine.progress)

    def start(self, generation: Generation) -> None:
        self._orders.put(lambda: self._generations.append(generation))

    def stop(self, generation: Generation) -> None:
        self._orders.put(lambda: self._remove(generation))

    def suspend(self) -> Future[None]:
        """Set aside everything that has been started. The future is done once none of it is in a step."""
        done: Future[None] = Future()

        def suspend() -> None:
            self._suspended.update(self._generations)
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
        """Make the engine hold exactly the generations that should run now."""
        wanted = [generation for generation in self._generations if generation not in self._suspended]
        wanted = [generation for generation in wanted if generation in self._unproven][:1] or wanted
        for generation in self._in_engine.difference(wanted):
            self._withdraw(generation)
        for generation in wanted:
            if generation not in self._in_engine:
                self._in_engine.add(generation)
                self._owners.update({choice: (generation, choice) for choice in generation.choices})
                for request in generation.requests():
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
        generation, choice = self._owners[output.id]
        if output.error:
            return self._fail(generation, output.error)
        self._unproven.discard(generation)
        is_first = not choice.ids
        try:
            delta = choice.advance(output)
        except Exception as error:
            return self._fail(generation, generation_failed(brief(error)))
        if delta.finish_reason:
            self._engine.abort(choice)
        if is_last := bool(delta.finish_reason) and not generation.num_unfinished:
            self._remove(generation)
        return Update(generation, delta, is_first=is_first, is_last=is_last)

    def _recover(self, cause: str) -> None:
        involved = list(self._in_engine)
        for generation in involved:
            self._withdraw(generation)
        if len(involved) > 1:
            logger.warning("A step failed (%s); its %d jobs are retried one at a time.", cause, len(involved))
            self._unproven.update(involved)
        else:
            prove(self._engine)  # If the engine is what broke, the job is innocent and goes to another worker.
            self._deliver([self._fail(involved[0], generation_failed(cause))])

    def _fail(self, generation: Generation, error: Failure) -> Update:
        self._remove(generation)
        return Update(generation, error=error, is_last=True)

    def _remove(self, generation: Generation) -> None:
        if generation in self._generations:
            self._generations.remove(generation)
        self._withdraw(generation)
        self._suspended.discard(generation)
        self._unproven.discard(generation)

    def _withdraw(self, generation: Generation) -> None:
        self._in_engine.discard(generation)
        for choice in generation.choices:
            self._engine.abort(choice)
            self._owners.pop(choice, None)
