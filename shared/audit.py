"""The record of who changed what: a line in the log of the process that did it, and an entry in Redis."""

import getpass
import logging
import socket
from contextlib import suppress

from typing_extensions import TypedDict

from shared.errors import RedisCallError
from shared.redis.link import Link
from shared.redis.names import CHANGES

logger = logging.getLogger(__name__)

KEPT = 10_000
_LONGEST = 1000


class Change(TypedDict):
    time: float
    """In Unix time."""
    who: str
    """A key's name, or a user and a machine."""
    action: str
    """Such as `key.revoke`."""
    subject: str
    """The model, key, batch, job or worker that was changed."""
    details: str
    """What changed, without secrets."""


def operator() -> str:
    """Who is running this command."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = "someone"
    return f"{user}@{socket.gethostname()}"


async def record(link: Link, who: str, action: str, subject: str, details: str = "", *, is_quiet: bool = False) -> None:
    """For a change that has been made. `action` is such as `key.revoke`. None of the texts may hold a secret.

    A command says what it did in its own words, and so is quiet."""
    change = {"who": who, "action": action, "subject": subject, "details": details[:_LONGEST]}
    if not is_quiet:
        what = f" {change['details']!r}" if details else ""
        logger.info("%s: %s %r%s", who, action, subject, what, extra={"fields": change})
    with suppress(RedisCallError):  # A full Redis must not turn a revocation into an error.
        words = (word for pair in change.items() for word in pair)
        await link.call("XADD", CHANGES, "MAXLEN", "~", KEPT, "*", "v", 1, *words)


async def read_changes(link: Link, limit: int) -> list[Change]:
    """Newest first."""
    return [
        Change(
            time=int(entry.partition(b"-")[0]) / 1000,
            who=fields[b"who"].decode(),
            action=fields[b"action"].decode(),
            subject=fields[b"subject"].decode(),
            details=fields[b"details"].decode(),
        )
        for entry, fields in await link.call("XREVRANGE", CHANGES, "+", "-", "COUNT", limit)
    ]
