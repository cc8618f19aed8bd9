"""Lengths and points of time, as people write and read them."""

import re
import time
from datetime import UTC, datetime

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}
_LENGTH = re.compile(r"([0-9]{1,12})([smhdw]?)")


def parse_length(text: str) -> int:
    """In seconds, which is also what a bare number means."""
    if not (parts := _LENGTH.fullmatch(text.strip())):
        raise ValueError("It must be a length of time, such as 90s, 15m, 12h or 30d")
    return int(parts[1]) * _UNITS[parts[2] or "s"]


def parse_moment(text: str) -> int:
    """Unix time, from a length of time after now, or from an ISO date or time. One with no zone is in UTC."""
    if parts := _LENGTH.fullmatch(text := text.strip()):
        return parse_length(text) + (int(time.time()) if parts[2] else 0)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("It must be a length of time such as 30d, or a date or time such as 2030-01-31") from None
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def show_moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))
