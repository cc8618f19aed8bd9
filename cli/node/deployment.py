"""One model on one node: its files, its workers, and whether the fleet needs another from here."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass
from typing import Literal

from cli.assignment import Assignment
from cli.node.fetch import Fetch
from cli.supervisor import Child
from shared.models.definitions import Definition
from shared.queue.fleet import ModelStatus, WorkerStatus
from shared.queue.nodes import NodeModel, NodeStatus

logger = logging.getLogger(__name__)

# Why a worker runs: it is on the command line of `baton up`, is one of the model's replicas, or was asked for.
Role = Literal["given", "replica", "demand"]

# A model that has workers gets one on a further node once a request has waited this long.
_BACKLOG = 2.0
_FIRST_RETRY, _LONGEST_RETRY = 10.0, 600.0
# A worker that has stopped is remembered this long, in case it has left a reply that only its like can finish.
_REMEMBERED = 60.0
_FETCHED_BY = ("revision", "vision", "trust_remote_code", "engine_url", "chat_template")


@dataclass(eq=False)
class Slot:
    """A worker, through the restarts of its process."""

    child: Child
    assignment: Assignment
    revision: str
    role: Role
    need: int
    # What it is counted as taking of the node's memory.
    grant: int
    # It takes over from this one as soon as it is ready.
    replaces: "Slot | None" = None
    # How many other models were loaded on demand when it started.
    num_beside: int = 0
    is_wanted: bool = True
    is_too_large: bool = False
    is_weighed: bool = False
    is_ready: bool = False
    ready_at: float = 0
    fingerprint: str = ""
    alive_at: float = 0

    @property
    def is_loaded(self) -> bool:
        return self.child.is_wanted or self.child.process is not None

    def stop(self) -> None:
        self.is_wanted, self.replaces = False, None
        self.child.want(False)


@dataclass
class Failure:
    error: str
    at: float
    # Seconds before the next try.
    pause: float
    is_on_card: bool = False


class Deployment:
    def __init__(self, name: str, node_id: str, *, has_failed_before: bool = False) -> None:
        self.name, self.node_id = name, node_id
        self.definition: Definition | None = None
        self.status = ModelStatus(id=name, waiting=0, running=0, workers=[])
        # What the other nodes say of it.
        self.peers: list[NodeModel] = []
        self._announced = {node_id}
        # It is kept from users' lists, for a failure from before this node's time.
        self._has_failed_before = has_failed_before
        self.slots: list[Slot] = []
        self.num_given = 0
        self.failure: Failure | None = None
        self.lacks_room = self.cannot_overlap = False
        # How many other models have proved too many for it to fit beside.
        self.too_many = math.inf
        self.used_at, self.stopped_at = 0.0, -math.inf
        # Seconds, from the last of Ollama's requests to give them.
        self.keep_alive: float | None = None
        self.keep_alive_text = b""
        self.fetch: Fetch | None = None
        self._fetching: asyncio.Task[None] | None = None

    @property
    def wanted(self) -> list[Slot]:
        """A worker and the one that is replacing it count as one."""
        replaced = [slot.replaces for slot in self.slots]
        return [slot for slot in self.slots if slot.is_wanted and slot not in replaced]

    def having(self, *roles: Role) -> list[Slot]:
        return [slot for slot in self.wanted if slot.role in roles]

    @property
    def is_loaded_on_demand(self) -> bool:
        return any(slot.is_loaded and slot.role == "demand" for slot in self.slots)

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

    @property
    def weight_bytes(self) -> int | None:
        return self.fetch.weight_bytes if self.fetch else None

    @property
    def is_served(self) -> bool:
        """It has a worker somewhere, or one is on its way."""
        return bool(self.wanted or self._unannounced or any(peer.workers for peer in self.peers))

    @property
    def missing_replicas(self) -> int:
        """Across the fleet. Below zero, it has too many."""
        kept = len(self.having("given", "replica")) + len(self._unannounced) + sum(peer.kept for peer in self.peers)
        return (self.definition.spec.replicas if self.definition else 0) - kept

    @property
    def _unannounced(self) -> list[WorkerStatus]:
        """Workers that no node's notice counts: they were started by hand, or their node is silent."""
        alive = (one for one in self.status.workers if one.state in ("loading", "ready"))
        return [one for one in alive if one.node not in self._announced]

    @property
    def has_failed_everywhere(self) -> bool:
        is_tried = self.is_served or self.fetch or self.status.count("ready") or self.status.count("loading")
        return bool(self.definition and self.failure) and not is_tried and all(peer.error for peer in self.peers)

    def hear(self, peers: list[NodeStatus]) -> None:
        self.peers = [node.models.get(self.name) or NodeModel(changed_at=0) for node in peers]
        self._announced = {self.node_id, *(node.id for node in peers)}

    def follow(self, definition: Definition | None) -> bool:
        """Says whether it has changed."""
        before, self.definition = self.definition, definition
        if (before and before.changed_at) == (definition and definition.changed_at):
            return False
        self.failure, self.too_many, self.lacks_room, self.cannot_overlap = None, math.inf, False, False
        if not (before and definition) or _files_of(before) != _files_of(definition):
            self.forget_files()
        for slot in self.slots:
            if not definition:
                slot.stop()
            elif slot.is_wanted and not slot.ready_at and slot.revision != definition.revision:
                self.abandon(slot)
        return True

    def observe(self, status: ModelStatus | None, now: float) -> None:
        before = self.status
        self.status = status or ModelStatus(id=self.name, waiting=0, running=0, workers=[])
        for slot in self.slots:
            self._observe(slot, now)
        self._has_failed_before &= not self.status.count("ready")
        # A request may have come and gone between two looks.
        if self.is_busy or self.status.totals != before.totals or not all(slot.ready_at for slot in self.wanted):
            self.used_at = now
        needed = [slot.replaces for slot in self.slots]
        self.slots = [
            slot for slot in self.slots if slot.is_wanted or slot in needed or now < slot.alive_at + _REMEMBERED
        ]

    def _observe(self, slot: Slot, now: float) -> None:
        process, old = slot.child.process, slot.replaces
        own = (one for one in self.status.workers if process and (one.node, one.pid) == (self.node_id, process.pid))
        worker = next((one for one in own if one.state == "ready"), None)
        slot.is_ready, slot.alive_at = bool(worker), now if slot.is_loaded else slot.alive_at
        if worker and not slot.ready_at:
            slot.ready_at, slot.fingerprint = now, worker.fingerprint or ""
            self.failure, self.too_many = None, math.inf
        if old and worker:
            logger.info("A new worker for %s is ready, so an old one finishes its replies and stops.", self.name)
            slot.replaces = None
            old.stop()
        elif old and not (old.is_loaded or slot.is_loaded or slot.child.failed_with is not None):
            slot.child.want(True)  # It was waiting for the old one's memory.

    def abandon(self, slot: Slot) -> None:
        """Give up a worker. The one that it was to replace goes on, or starts again."""
        old = slot.replaces
        slot.stop()
        if old and not old.child.is_wanted:
            old.is_wanted, old.is_too_large = True, False
            old.child.want(True)

    def stop_on_demand(self) -> None:
        self.stopped_at, self.keep_alive = time.monotonic(), None
        for slot in self.slots:
            if slot.is_wanted and slot.role == "demand":
                slot.stop()

    def start_fetching(self, assignment: Assignment, turns: asyncio.Semaphore) -> None:
        if not self.fetch:
            self.fetch = Fetch()
            self._fetching = asyncio.create_task(self.fetch.run(assignment, turns))

    def forget_files(self) -> None:
        if self._fetching:
            self._fetching.cancel()
        self.fetch = self._fetching = None

    def fail(self, error: str) -> None:
        logger.error("%s cannot start here. %s", self.name, error)
        self._has_failed_before = False
        pause = min(self.failure.pause * 2, _LONGEST_RETRY) if self.failure else _FIRST_RETRY
        self.failure, self.lacks_room = Failure(error, time.monotonic(), pause), False
        self.forget_files()

    @property
    def may_answer_demand(self) -> bool:
        """After a failure, only for a request that came later."""
        age = time.monotonic() - self.failure.at if self.failure else math.inf
        return age > max(_FIRST_RETRY, self.status.oldest_wait)

    @property
    def is_backing_off(self) -> bool:
        return bool(self.failure and time.monotonic() < self.failure.at + self.failure.pause)

    def next_role(self) -> Role | None:
        """That of the worker which this node should start now."""
        if not self.definition:
            return None
        if len(self.having("given")) < self.num_given:  # Those start without asking.
            return None
        if not self.is_backing_off and self._should_add_replica():
            return "replica"
        # While a failed model is off the lists, no request may ever come to try it again.
        is_hidden = self._has_failed_before or (self.failure and self.failure.is_on_card)
        if is_hidden and not (self.is_backing_off or self.is_served):
            return "demand"
        if self.wanted or not (self.status.waiting and self.may_answer_demand):
            return None
        is_on_its_way = self.status.count("loading") or not self.status.count("ready")
        return "demand" if not self.is_served or (self.status.oldest_wait > _BACKLOG and not is_on_its_way) else None

    def _should_add_replica(self) -> bool:
        """Replicas spread: the node with the fewest adds one, and a new node takes one from a node that has two."""
        own = len(self.having("given", "replica"))
        if any(peer.kept < own and peer.is_able for peer in self.peers):
            return False
        can_relieve = any(peer.replicas and peer.kept > own + 1 for peer in self.peers)
        return self.missing_replicas > 0 or (self.missing_replicas == 0 and can_relieve)

    def spare_replica(self) -> Slot | None:
        """One that this node should give up, once the others are ready."""
        own, kept = self.having("replica"), len(self.having("given", "replica"))
        expected = len(self.wanted) + len(self._unannounced) + sum(peer.workers for peer in self.peers)
        is_busiest = all(peer.kept <= kept or not peer.replicas for peer in self.peers)
        if not own or self.missing_replicas >= 0 or not is_busiest:
            return None
        if not self.status.count("loading") and self.status.count("ready") >= expected:
            return own[-1]
        # Among peers, one that is still starting may be on its way to relieve this node.
        return next((slot for slot in own if not (slot.ready_at or slot.replaces or self.peers)), None)

    def next_to_replace(self) -> Slot | None:
        """One at a time."""
        if not self.definition or any(slot.replaces for slot in self.slots):
            return None
        # Where the old worker has to stop first, each try takes the model out of service.
        if self.is_backing_off or (self.failure and self.cannot_overlap):
            return None
        revision = self.definition.revision
        return next((slot for slot in self.wanted if slot.revision != revision or slot.is_too_large), None)

    def notice(self, idle_timeout: float) -> NodeModel:
        assert self.definition
        notice = NodeModel(
            changed_at=self.definition.changed_at,
            workers=len(self.wanted),
            kept=len(self.having("given", "replica")),
            replicas=len(self.having("replica")),
            has_files=self.weight_bytes is not None,
            lacks_room=self.lacks_room,
            error=self.failure.error if self.failure else "",
        )
        if self.fetch and self.weight_bytes is not None:  # A short download may have ended between two looks.
            notice.completed = notice.total = max(self.fetch.total, self.weight_bytes)
        elif self.fetch:
            notice.progress, notice.completed, notice.total = (
                self.fetch.progress,
                self.fetch.completed,
                self.fetch.total,
            )
        if notice.workers and not notice.kept and (left := self.idle_seconds_left(idle_timeout)) < math.inf:
            notice.stops_at = round(time.time() + left)
        return notice

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self.used_at

    def idle_seconds_left(self, idle_timeout: float) -> float:
        return (idle_timeout if self.keep_alive is None else self.keep_alive) - self.idle_seconds


def _files_of(definition: Definition) -> list[object]:
    return [definition.spec.source, *map(definition.spec.worker.get, _FETCHED_BY)]
