"""Scale to zero, for `baton up --models-dir`: a model has workers only while it is in use."""

import logging
import math
import time
from dataclasses import dataclass

from cli.connection import UnreachableError, with_link
from cli.supervisor import EXIT_NO_ROOM, Child
from shared.errors import Code, FatalError, brief
from shared.queue.fleet import ModelStatus, survey
from shared.queue.job_queue import JobQueue
from shared.redis.link import Link
from shared.settings import UpSettings

logger = logging.getLogger(__name__)

_LOOK_EVERY = 0.2
# A model that is busy gives way only once it has served this long, and another has waited as long.
_TIME_SLICE = 30
_FAILURE_SHOWN_MS = 10_000


@dataclass
class _Model:
    name: str
    workers: list[Child]
    status: ModelStatus
    used_at: float = 0
    ready_at: float = 0
    stopped_at: float = -math.inf
    # How many other models were loaded when it started, and how many have proved too many for it to fit beside.
    num_beside: int = 0
    too_many: float = math.inf

    @property
    def is_wanted(self) -> bool:
        return any(worker.is_wanted for worker in self.workers)

    @property
    def is_loaded(self) -> bool:
        return any(worker.is_wanted or worker.process for worker in self.workers)

    @property
    def is_busy(self) -> bool:
        return bool(self.status.waiting or self.status.running)

    @property
    def waited(self) -> float:
        """Since it was last stopped, however old its backlog is."""
        return min(self.status.oldest_wait, time.monotonic() - self.stopped_at)

    @property
    def recency(self) -> tuple[float, int]:
        """Two models may both have been used since the last look."""
        return self.used_at, self.status.totals.get("last_job_ms", 0)

    def want(self, is_wanted: bool) -> None:
        self.ready_at = 0
        if not is_wanted:
            self.stopped_at = time.monotonic()
        for worker in self.workers:
            worker.want(is_wanted)


class Scaler:
    def __init__(self, settings: UpSettings, workers: dict[str, list[Child]]) -> None:
        self._settings = settings
        self._models = [_Model(name, own, _unknown(name)) for name, own in workers.items()]
        self._looked_at = 0.0
        self._failure = ""

    def tend(self) -> None:
        if self._models and time.monotonic() - self._looked_at > _LOOK_EVERY:
            try:
                with_link(self._settings.redis_url, self._adjust)
                self._failure = ""
            except UnreachableError:
                pass  # The gateway logs it.
            except Exception as error:  # The models that are loaded can go on serving.
                if self._failure != (failure := brief(error)):
                    self._failure, is_bug = failure, not isinstance(error, FatalError)
                    logger.error("Models cannot be started or stopped for now: %s.", failure, exc_info=is_bug)
            self._looked_at = time.monotonic()

    async def _adjust(self, link: Link) -> None:
        statuses, now = {status.id: status for status in (await survey(link)).models}, time.monotonic()
        for model in self._models:
            before, model.status = model.status, statuses.get(model.name, _unknown(model.name))
            # A request may have come and gone between two looks.
            if model.is_busy or model.status.totals != before.totals or (model.is_wanted and not model.ready_at):
                model.used_at = now
            if model.is_wanted and model.status.count("ready"):
                model.ready_at = model.ready_at or now
            if not model.is_loaded and any(worker.failed_with is not None for worker in model.workers):
                await self._on_failure(link, model)
            elif model.is_wanted and now - model.used_at > self._settings.idle_timeout:
                logger.info("%s has been idle for %g s, so it is stopped.", model.name, self._settings.idle_timeout)
                model.want(False)
        unserved = (model for model in self._models if model.status.waiting and not model.is_loaded)
        if longest_waiting := max(unserved, key=lambda model: model.waited, default=None):
            self._start_or_make_room(longest_waiting, now)

    def _start_or_make_room(self, model: _Model, now: float) -> None:
        loaded = [other for other in self._models if other.is_loaded]
        if len(loaded) < min(self._settings.max_models, model.too_many):
            logger.info("%s has a request, so it is started.", model.name)
            model.num_beside = len(loaded)
            model.want(True)
        elif all(other.is_wanted for other in loaded):  # Otherwise room is already being made.
            is_overdue = model.waited > _TIME_SLICE
            may_go = (one for one in loaded if not one.is_busy or (is_overdue and 0 < one.ready_at < now - _TIME_SLICE))
            if oldest := min(may_go, key=lambda other: other.recency, default=None):
                logger.info(
                    "%s was used least recently, so it is stopped to make room for %s.", oldest.name, model.name
                )
                oldest.want(False)

    async def _on_failure(self, link: Link, model: _Model) -> None:
        """If it did not fit, it is tried beside one model fewer. Otherwise its requests are told why it failed."""
        will_retry = model.num_beside > 0 and any(worker.failed_with == EXIT_NO_ROOM for worker in model.workers)
        failed, queue = (
            [worker for worker in model.status.workers if worker.state == "failed"],
            JobQueue(link, model.name),
        )
        for worker in failed:  # While it is on show, gateways refuse the requests that would start it again.
            await link.call("PEXPIRE", queue.keys.worker(worker.id), 1 if will_retry else _FAILURE_SHOWN_MS, "LT")
        message = f"{model.name} failed to load. {failed[-1].error if failed else 'Its worker kept dying.'}"
        for _, entry in () if will_retry else await link.call("XRANGE", queue.keys.jobs, "-", "+"):
            await queue.fail(entry[b"job"].decode(), Code.NO_WORKER, message)
        model.too_many, model.status = model.num_beside if will_retry else math.inf, _unknown(model.name)
        for child in model.workers:
            child.failed_with = None


def _unknown(name: str) -> ModelStatus:
    return ModelStatus(id=name, waiting=0, running=0, workers=[])
