"""Logs each trouble with Redis when it begins and when it ends, however many commands meet it."""

import logging
import math
import time
from dataclasses import dataclass, field
from functools import cache

from shared.redis.failures import UNREACHABLE, RedisUnavailableError, ScriptError

logger = logging.getLogger(__name__)

# A trouble that comes and goes is logged at most this often, and one that nothing has met for so long is over.
_QUIET_SECONDS = 60
_MOST_REMEMBERED = 256


@dataclass
class _Incident:
    logged_at: float = -math.inf
    met_at: float = -math.inf
    # What has failed. Reads go on while a disk is full, so only the success of one of these shows that it is over.
    scopes: set[str] = field(default_factory=set)


class Incidents:
    def __init__(self, label: str, *, quiet: bool = False) -> None:
        self._label, self._quiet = label, quiet
        self._by_reason: dict[str, _Incident] = {}
        self._warned_at: dict[str, float] = {}
        self.has_open = False

    def failed(self, error: ScriptError | RedisUnavailableError, scope: str) -> None:
        """`scope` names what failed. The empty one is the whole server, whose every outage is logged."""
        if len(self._by_reason) > _MOST_REMEMBERED:
            self._by_reason.clear()
        is_fault, message, now = isinstance(error, ScriptError), str(error).rstrip("."), time.monotonic()
        incident = self._by_reason.setdefault(message if is_fault else error.reason, _Incident())
        is_new, incident.met_at = now - incident.met_at > _QUIET_SECONDS, now
        if is_fault:  # It may depend on the input, so a later success proves nothing.
            if is_new:
                self._log(logging.ERROR, f"{message}.")
            return
        if is_new:
            incident.scopes.clear()
        if not incident.scopes:
            if scope and now - incident.logged_at < _QUIET_SECONDS:
                return
            incident.logged_at = now
            self._log(logging.WARNING, f"{message}. Retrying.")
        if len(incident.scopes) < _MOST_REMEMBERED:
            incident.scopes.add(scope)
        self.has_open = True

    def succeeded(self, *scopes: str) -> None:
        now, incidents = time.monotonic(), dict(self._by_reason)  # A batch worker's threads share this.
        for reason, incident in incidents.items():
            if not incident.scopes.isdisjoint(scopes):
                incident.scopes.clear()
                news = "is back" if reason == UNREACHABLE else "accepts what it had refused"
                self._log(logging.INFO, f"Redis at {self._label} {news}.")
            elif now - incident.met_at > _QUIET_SECONDS:
                incident.scopes.clear()
        self.has_open = any(incident.scopes for incident in incidents.values())

    def warn(self, message: str, every: float = _QUIET_SECONDS) -> None:
        if message not in self._warned_at or time.monotonic() - self._warned_at[message] > every:
            self._warned_at[message] = time.monotonic()
            self._log(logging.WARNING, message)

    def _log(self, level: int, message: str) -> None:
        if not self._quiet:
            logger.log(level, "%s", message)


@cache
def incidents_of(label: str) -> Incidents:
    """One for the process, since a batch worker opens a new link for each run."""
    return Incidents(label)
