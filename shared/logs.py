"""One log format for every process, as text or as JSON. No line holds a prompt, a reply or a secret."""

import json
import logging
import sys
from collections.abc import MutableMapping
from datetime import UTC, datetime
from typing import Any


class JobLog(logging.LoggerAdapter[logging.Logger]):
    """Lines about one job. Its id is the one in `x-request-id`, on gateway and worker alike."""

    def __init__(self, logger: logging.Logger, job_id: str) -> None:
        super().__init__(logger, {"request_id": job_id})
        self._job_id = job_id

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        return super().process(f"Job {self._job_id}: {msg}", kwargs)


class _AsJson(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "role": self._role, "message": super().format(record)}
        return json.dumps(line | ({"request_id": job_id} if (job_id := vars(record).get("request_id")) else {}))


def configure(role: str, level: str, style: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _AsJson(role) if style == "json" else logging.Formatter(f"%(asctime)s {role}: %(message)s", "%H:%M:%S")
    )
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
