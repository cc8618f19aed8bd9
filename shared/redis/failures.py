"""What can go wrong with a command, and which of those things an error from redis-py means."""

import re
import ssl
from collections.abc import Iterator

from redis import exceptions
from redis.connection import DefaultParser

from shared.errors import FatalError, RedisCallError, brief
from shared.redis.url import RedisUrl

FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
UNREACHABLE = "cannot be reached"
FAILING_OVER = "is failing over to a replica"
MOVING = "is moving a Cluster slot"
# By the first word of Redis's error.
_REFUSALS = {
    "MISCONF": "cannot write to its disk, which may be full, and refuses writes (MISCONF)",
    "READONLY": "is a replica, and refuses writes (READONLY)",
    "MASTERDOWN": "is a replica that has lost its master (MASTERDOWN)",
    "NOREPLICAS": "has fewer replicas than its min-replicas-to-write, and refuses writes (NOREPLICAS)",
    "BUSY": "is busy with a script that runs too long (BUSY)",
    "LOADING": "is loading its data (LOADING)",
    "CLUSTERDOWN": "has a Cluster slot that no node serves (CLUSTERDOWN)",
    "TRYAGAIN": MOVING,
    "ASK": MOVING,
}
# Inside a script a denial is a plain ERR, worded one way by Redis 7.0 and another since.
_DENIED_IN_SCRIPT = re.compile("ACL failure in script|The user executing the script")
# A master that becomes a replica ends each blocked command with this error, and then closes its connection. Only for a
# ConnectionError does redis-py close it too; otherwise the pool would hand it to the next command. All its parsers
# share this table, so it holds for every topology, and for RQ.
DefaultParser.EXCEPTION_CLASSES["UNBLOCKED"] = exceptions.ConnectionError


class ScriptError(RedisCallError):
    """Redis ran a script or a command, and that failed: the script is wrong, or a key holds what it should not."""

    def __init__(self, message: str, reason: str = "") -> None:
        """`reason` is for clients, so it names no key."""
        super().__init__(message)
        self.reason = reason or message


class RedisUnavailableError(RedisCallError):
    """Redis did not answer, or cannot serve now. The command may or may not have taken effect."""

    def __init__(self, message: str, reason: str = UNREACHABLE) -> None:
        """`reason` follows the word Redis. It is for clients, so it has no address, user or key."""
        super().__init__(message)
        self.reason = reason


class RedisFullError(RedisUnavailableError):
    """Redis is at its `maxmemory`, and refused a command that needs more."""


class RedisUnsuitableError(RedisUnavailableError, FatalError):
    """Waiting will not help: the server is too old, cannot run our scripts, or refuses these credentials."""

    def __init__(self, message: str, reason: str = "is not set up as Baton needs; the log says how") -> None:
        super().__init__(message, reason)


def diagnose(error: Exception, url: RedisUrl, key: str = "") -> ScriptError | RedisUnavailableError:
    """`key` is the first key of the command that failed."""
    text, place = brief(error), f"Redis at {url.label}"
    if isinstance(error, exceptions.OutOfMemoryError):
        return RedisFullError(f"{place} is out of memory", "is out of memory")
    if lasting := _misconfiguration(error, url):
        return RedisUnavailableError(str(lasting).rstrip("."), lasting.reason)
    code = getattr(error, "status_code", None)
    # redis-py's own, once it has been told to try again many times, or is sent to a node that has no slots yet.
    if text == "TTL exhausted" or (isinstance(error, AttributeError) and "connection_kwargs" in text):
        code = "TRYAGAIN"
    if code == "UNBLOCKED" and "instance state changed" in text:
        return RedisUnavailableError(f"{place} {FAILING_OVER}", FAILING_OVER)
    if reason := _REFUSALS.get(code or ""):
        # Only Redis's own words tell a failing snapshot from a failing append-only file.
        return RedisUnavailableError(f"{place} {reason}" + (f": {text}" if code == "MISCONF" else ""), reason)
    if isinstance(error, exceptions.MaxClientsReachedError):
        return RedisUnavailableError(f"{place} has reached its maxclients", "has reached its maxclients")
    # A script that meets a Cluster slot on the move fails too, but that is an outage.
    in_script = type(error) is exceptions.ResponseError and "user_script" in text and "cluster" not in text
    if code == "WRONGTYPE":
        which = f"A key that a script uses with {key}" if in_script else f"The key {key}"
        message = f"{which} holds the wrong type of value (WRONGTYPE); `baton doctor` looks for such keys"
        return ScriptError(message, "A key in Redis holds the wrong type of value (WRONGTYPE)")
    if in_script:
        return ScriptError(f"A script failed in Redis: {text}")
    cause = "nothing listens there" if isinstance(error.__context__, ConnectionRefusedError) else text
    if type(error) is exceptions.ResponseError and code == "ERR" and "cluster" not in text:
        return RedisUnavailableError(f"{place} refused a command: {text}", "refused a command; the log says why")
    return RedisUnavailableError(f"{place} is unavailable ({cause})")


def unsuitable(error: Exception, url: RedisUrl) -> RedisUnsuitableError | None:
    """For an error at the first contact, when it is better to stop than to wait for an operator."""
    if lasting := _misconfiguration(error, url):
        return lasting
    if "cluster mode" in str(error).lower():
        return RedisUnsuitableError(f"The URL does not suit Redis at {url.label}: {brief(error)}.")
    return None


def _misconfiguration(error: Exception, url: RedisUrl) -> RedisUnsuitableError | None:
    place = f"Redis at {url.label}"
    for cause in _causes(error):
        text = str(cause)
        if isinstance(cause, exceptions.AuthenticationError):
            return RedisUnsuitableError(f"{place} refused the URL's credentials.", "refused Baton's credentials")
        if isinstance(cause, exceptions.NoPermissionError) or _DENIED_IN_SCRIPT.search(text):
            reason = f"does not let Baton's user {_denied(text)} (NOPERM)"
            return RedisUnsuitableError(f"{place} {reason}; its ACL must allow that.", reason)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return RedisUnsuitableError(
                f"{place} {_bad_certificate(cause, url)}.", "has a TLS certificate that Baton cannot verify"
            )
    return None


def _denied(text: str) -> str:
    if command := re.search(r"run the '([\w|-]+)' command", text):
        return f"run {command[1].upper().replace('|', ' ')}"
    if "channel" in text:
        return "use a channel"
    return "use a key" if "key" in text else "run a command"


def _bad_certificate(error: ssl.SSLCertVerificationError, url: RedisUrl) -> str:
    wanted = re.search(r"not valid for '(.+)'", error.verify_message)
    if wanted and wanted[1] not in (host for host, _ in url.nodes):
        advice = (
            "set announce-hostnames and resolve-hostnames on the Sentinels"
            if url.topology == "sentinel"
            else "set cluster-announce-hostname, and cluster-preferred-endpoint-type hostname"
        )
        return f"announces the address {wanted[1]}, which its TLS certificate lacks; add it there, or {advice}"
    return f"has a TLS certificate that cannot be verified: {error.verify_message.rstrip('.')}"


def _causes(error: BaseException) -> Iterator[BaseException]:
    """redis-py wraps what a socket, a Cluster's node or a Sentinel raised."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while isinstance(cause, FAILURES) and cause not in seen:
        yield cause
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
