"""The engine's thread: steps the engine, passes its tokens through the text layer, and contains what goes wrong."""

import logging
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue

from shared.chunks import Delta
from shared.errors import Failure, FatalError, RequestError, brief
from worker.engine.protocol import Engine, Output, Request, generation_failed
from worker.slots import Share, divide
from worker.tasks.base import AnyTask, EngineChoice

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    task: AnyTask
    delta: Delta | None = None
    error: Failure | None = None
    # The first and the last of the whole task, on this worker. These are committed at once.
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

    def __init__(self, engine: Engine, deliver: Callable[[list[Update]], None], capacity: int) -> None:
        """The engine is given at most `capacity` sequences, or one for each task if there are more tasks than that."""
        self._engine = engine
        self._deliver = deliver
        self._capacity = capacity
        self._orders: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._shares: dict[AnyTask, Share] = {}
        # Every choice that the engine holds.
        self._owners: dict[Hashable, tuple[Share, EngineChoice]] = {}
        # Set aside while a job that may have killed workers runs alone.
        self._suspended: set[AnyTask] = set()
        # Part of a step that raised. Each runs alone until it has made a token.
        self._unproven: set[AnyTask] = set()
        # False once something has happened that may change who gets the slots.
        self._is_arranged = True
        self._steps = 0
        self._is_idle = True

    @property
    def activity(self) -> tuple[int, int] | None:
        """None while there is nothing to do; otherwise a value that changes for as long as the work advances."""
        return None if self._is_idle else (self._steps, self._engine.progress)

    def start(self, task: AnyTask) -> None:
        self._orders.put(lambda: self._shares.setdefault(task, Share(task)))

    def stop(self, task: AnyTask) -> None:
        self._orders.put(lambda: self._remove(task))

    def suspend(self) -> Future[None]:
        """Set aside everything that has been started. The future is done once none of it is in a step."""
        done: Future[None] = Future()

        def suspend() -> None:
            self._suspended.update(self._shares)
            if done.set_running_or_notify_cancel():
                done.set_result(None)

        self._orders.put(suspend)
        return done

    def resume(self) -> None:
        self._orders.put(self._suspended.clear)

    def run(self) -> None:
        """Never returns; raises FatalError if the engine can no longer generate."""
        while True:
            self._is_idle = False
            if not self.turn():
                self._is_idle = True
                self._obey()

    def turn(self) -> bool:
        """Carry out the orders, and run one step. False if there was nothing to run."""
        while not self._orders.empty():
            self._obey()
        while not self._is_arranged:
            self._is_arranged = True
            self._arrange()
        if not self._owners:
            return False
        self._step()
        return True

    def _obey(self) -> None:
        self._orders.get()()
        self._is_arranged = False

    def _arrange(self) -> None:
        """Make the engine hold exactly the choices that should run now."""
        wanted = [share for task, share in self._shares.items() if task not in self._suspended]
        wanted = [share for share in wanted if share.task in self._unproven][:1] or wanted
        slots = divide(self._capacity, wanted)
        has_newcomer = any(not (share.running or share.has_output) for share in wanted)
        for share in self._shares.values():
            # Engines read prompts in the order of arrival. So a row of them steps back, and rejoins behind a newcomer.
            if has_newcomer and len(share.running) > 1:
                self._pause(share, share.prefilling[1:])
            if len(share.running) > (count := slots.get(share, 0)):
                self._pause(share, list(share.running)[count:])
        self._fill(slots)

    def _fill(self, slots: dict[Share, int]) -> None:
        """Round-robin, beginning with the tasks that hold the least."""
        short = [share for share, count in slots.items() if len(share.running) < count]
        short.sort(key=lambda share: (share.task.job.is_background, len(share.running), share.has_output))
        while short:
            for share in short:
                self._add(share)
            short = [share for share in short if share.waiting and len(share.running) < slots[share]]

    def _add(self, share: Share) -> None:
        choice = share.waiting.popleft()
        share.running[choice], self._owners[choice] = False, (share, choice)
        try:
            self._engine.add(choice.request())
        except Exception as error:
            self._deliver([self._fail(share.task, _failure_of(error))])

    def _pause(self, share: Share, choices: list[EngineChoice]) -> None:
        """They are the first to get a slot again, and go on from their next token."""
        for choice in reversed(choices):
            self._engine.pause(choice)
            del share.running[choice], self._owners[choice]
            share.waiting.appendleft(choice)

    def _step(self) -> None:
        try:
            outputs = self._engine.step()
        except Exception as error:
            logger.debug("A step raised.", exc_info=True)
            cause = brief(error)
        else:
            self._steps += bool(outputs)
            self._deliver([self._advance(output) for output in outputs if output.id in self._owners])
            if self._engine.is_starved:
                self._narrow()
            return
        # Outside the handler, whose traceback holds the failed step's tensors.
        self._recover(cause)

    def _advance(self, output: Output) -> Update:
        share, choice = self._owners[output.id]
        task = share.task
        if output.error:
            return self._fail(task, output.error)
        if task in self._unproven:
            self._unproven.remove(task)
            self._is_arranged = False
        try:
            delta = choice.advance(output)
        except Exception as error:
            return self._fail(task, _failure_of(error))
        if task.job.is_timed:
            if share.running[choice]:
                delta.decode_ns = share.lap()
            else:
                delta.prefill_ns = share.lap()
        is_first, share.has_output, share.running[choice] = not share.has_output, True, True
        if delta.finish_reason:
            self._engine.abort(choice)
            del share.running[choice], self._owners[choice]
            share.limit += 1
            self._is_arranged = False
        if is_last := not share.num_unfinished:
            self._remove(task)
        return Update(task, delta, is_first=is_first, is_last=is_last)

    def _narrow(self) -> None:
        """The engine is short of memory, so the widest task gives some up. Left alone, the engine would make its
        newest sequence wait, whoever's that is. The limit rises again by one with each choice or task that ends."""
        if wide := [share for share in self._shares.values() if len(share.running) > 1]:
            share = max(wide, key=lambda share: (share.task.job.is_background, len(share.running)))
            share.limit = len(share.running) - max(len(share.prefilling) - 1, 1)
            self._is_arranged = False

    def _recover(self, cause: str) -> None:
        involved = [share for share in self._shares.values() if share.running]
        for share in involved:
            self._pause(share, list(share.running))
        self._is_arranged = False
        if len(involved) > 1:
            logger.warning("A step failed (%s); its %d jobs are retried one at a time.", cause, len(involved))
            self._unproven.update(share.task for share in involved)
        else:
            # If the engine is what broke, this raises, and the job goes to another worker.
            prove(self._engine, Request("proof", [0]))
            self._deliver([self._fail(involved[0].task, generation_failed(cause))])

    def _fail(self, task: AnyTask, error: Failure) -> Update:
        self._remove(task)
        return Update(task, error=error, is_last=True)

    def _remove(self, task: AnyTask) -> None:
        if not (share := self._shares.pop(task, None)):
            return
        for choice in (*share.running, *share.waiting):  # The engine may remember one that was paused.
            self._engine.abort(choice)
            self._owners.pop(choice, None)
        share.waiting.clear()
        for other in self._shares.values():
            other.limit += 1
        self._suspended.discard(task)
        self._unproven.discard(task)
        self._is_arranged = False


def _failure_of(error: Exception) -> Failure:
    return error.failure if isinstance(error, RequestError) else generation_failed(brief(error))
