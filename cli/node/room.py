"""Which workers fit on a node, how large each may be, and which gives way to another."""

import logging
import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from cli.node.deployment import Deployment, Role, Slot
from cli.node.memory import Memory
from shared.settings import NodeSettings
from worker.loading.hardware import available_cores

logger = logging.getLogger(__name__)

# A model that is busy gives way only once it has served this long, and another has waited as long.
_TIME_SLICE = 30
# A worker is started again with a smaller share of a GPU only if that frees a good deal.
_TOO_LARGE = 1.2
MIB = 2**20


class Size(NamedTuple):
    grant: int
    hints: dict[str, Any]


class Room:
    def __init__(self, settings: NodeSettings, memory: Memory, deployments: Collection[Deployment]) -> None:
        """`deployments` is a live view."""
        self._settings, self.memory, self._deployments = settings, memory, deployments
        self._cores = available_cores()

    @property
    def used(self) -> int:
        """A worker that waits for another's memory has it from the moment that the other has ended."""
        return sum(slot.grant for slot in self._slots() if slot.is_loaded) + sum(
            max(slot.grant - (slot.replaces.grant if slot.replaces.is_loaded else 0), 0)
            for slot in self._slots()
            if slot.replaces and not slot.is_loaded
        )

    def others_on_demand(self, deployment: Deployment) -> list[Deployment]:
        return [other for other in self._deployments if other is not deployment and other.is_loaded_on_demand]

    def fits(self, deployment: Deployment, role: Role, need: int) -> bool:
        settings, num_others = self._settings, len(self.others_on_demand(deployment))
        if num_others >= deployment.too_many or (role == "demand" and num_others >= (settings.max_models or 10**9)):
            return False
        if not settings.max_memory and (settings.max_models or not self.used):
            return True  # The worker knows better than an estimate, and says so if it cannot fit.
        return self.used + need <= self.memory.total

    def size(self, need: int, *, freed: int = 0) -> Size:
        """For a new worker. Models that come and go seldom work at once, so they share the memory but not the cores."""
        num_sharing, free = self._num_sharing(need), self.memory.total - self.used + freed
        grant = self.memory.grant(need, num_sharing)
        grant = grant if self._settings.max_models else max(min(grant, free), need)
        threads = max(self._cores // max(self._num_kept, self._settings.workers), 1)
        return Size(grant, self.memory.hints(grant, num_sharing, self._settings) | {"threads": threads})

    def make(self, deployment: Deployment, need: int) -> bool:
        """Has a model give way, if one should now. False if none ever will."""
        if any(slot.replaces or (slot.is_loaded and not slot.is_wanted) or slot.is_too_large for slot in self._slots()):
            return True  # Room is already being made.
        others = self.others_on_demand(deployment)
        staying = [slot for slot in self._slots() if slot.is_wanted and slot.role != "demand"]
        goes_by_memory = self._settings.max_memory or not self._settings.max_models
        is_too_much = sum(map(self._fair_grant, staying)) + need > self.memory.total
        if is_too_much and goes_by_memory and (staying or self._settings.max_memory):
            return False
        now, is_overdue = time.monotonic(), deployment.waited > _TIME_SLICE
        may_go = (
            other
            for other in others
            if not other.is_busy or (is_overdue and all(0 < one.ready_at < now - _TIME_SLICE for one in other.wanted))
        )
        if oldest := min(may_go, key=lambda other: other.recency, default=None):
            logger.info("%s was used least recently, so it stops to make room for %s.", oldest.name, deployment.name)
            oldest.stop_on_demand()
            return True
        large = (slot for slot in self._slots() if slot.is_wanted and slot.grant > _TOO_LARGE * self._fair_grant(slot))
        if goes_by_memory and (largest := max(large, key=lambda slot: slot.grant, default=None)):
            logger.info(
                "A worker for %s restarts in less memory, for %s.", largest.assignment.spec.name, deployment.name
            )
            largest.is_too_large = True
            return True
        return bool(others)

    def explain(self, need: int) -> str:
        total, free = self.memory.total, max(self.memory.total - self.used, 0)
        return (
            f"It needs about {need // MIB} MiB, and its node has {free // MIB} of {total // MIB} MiB left; "
            "see --quantize, --max-memory and the other models' replicas."
        )

    def _slots(self) -> Iterator[Slot]:
        return (slot for deployment in self._deployments for slot in deployment.slots)

    def _fair_grant(self, slot: Slot) -> int:
        return min(slot.grant, self.memory.grant(slot.need, self._num_sharing(slot.need)))

    @property
    def _num_kept(self) -> int:
        return sum(map(_kept_here, self._deployments))

    def _num_sharing(self, need: int) -> int:
        settings, kept = self._settings, self._num_kept
        on_demand = sum(bool(one.definition) and not _kept_here(one) for one in self._deployments)
        if settings.max_models:
            return max(kept + min(on_demand, settings.max_models) * settings.workers, 1)
        least = kept + min(on_demand, 1) * settings.workers
        return max(self.memory.num_sharing(need, kept + on_demand * settings.workers), least, 1)


def _kept_here(deployment: Deployment) -> int:
    """The workers that this node can expect to keep for a model."""
    replicas = deployment.definition.spec.replicas if deployment.definition else 0
    return max(deployment.num_given, -(-replicas // (len(deployment.peers) + 1)))
