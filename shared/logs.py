"""One log format for every process, as text or as JSON. No line holds a prompt, a reply or a secret."""

import json
import logging
import re
import sys
from collections.abc import Mapping, MutableMapping
from datetime import UTC, datetime
from typing import Any

_is_plain = re.compile(r"[\w./:@+,-]+", re.ASCII).fullmatch


class JobLog(logging.LoggerAdapter[logging.Logger]):
    """Lines about one job. Its id is the one in `x-request-id`, on gateway and worker alike."""

    def __init__(self, logger: logging.Logger, job_id: str) -> None:
        super().__init__(logger, {"request_id": job_id})
        self._job_id = job_id

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        return super().process(f"Job {self._job_id}: {msg}", kwargs)


def log_fields(
    logger: logging.Logger, level: int, message: str, fields: Mapping[str, object], details: Mapping[str, object]
) -> None:
    """`fields` are what the message says. `details` are fields that it does not, so as text they follow it."""
    # Not `logger.log`, which would walk the stack to find its caller: this is run for every request.
    extra = {"fields": fields, "details": details}
    logger.handle(logger.makeRecord(logger.name, level, "", 0, message, (), None, extra=extra))


def as_word(text: str) -> str:
    """Someone else's text, in a form that cannot pass for another field or another line."""
    return text if _is_plain(text) else json.dumps(text)


class _AsText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        details = vars(record).get("details", {}).items()
        pairs = [f" {name}={as_word(value) if type(value) is str else value}" for name, value in details]
        return super().format(record) + "".join(pairs)


class _AsJson(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "role": self._role, "message": super().format(record)}
        if job_id := vars(record).get("request_id"):
            line["request_id"] = job_id
        fields = {**vars(record).get("fields", {}), **vars(record).get("details", {})}
        return json.dumps(line | fields | line, default=str)  # No field takes the place of the line's own.


def configure(role: str, level: str, style: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_AsJson(role) if style == "json" else _AsText(f"%(asctime)s {role}: %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(capture=True)
    for package in ("api", "cli", "shared", "worker"):
        logging.getLogger(package).setLevel(level.upper())


def say_last(message: str) -> None:
    """Why the process is ending. Other threads may still be at work, and this must be the last word."""
    logging.disable()
    formatter = next((one.formatter for one in logging.root.handlers if isinstance(one.formatter, _AsJson)), None)
    record = logging.makeLogRecord({"msg": message, "levelname": "ERROR"})
    sys.stderr.write(f"{formatter.format(record) if formatter else message}\n")
