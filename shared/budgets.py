"""A key's budgets: the day and the month that are running, in UTC, and the tokens that it has spent in each."""

import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from shared.redis.link import Link
from shared.redis.names import spent_key

_DAY = 24 * 3600


class Period(NamedTuple):
    unit: str
    # As 2030-01-31, or 2030-01.
    name: str
    ends_at: int


def periods() -> tuple[Period, Period]:
    """Today and this month, in the order of `ApiKey.budgets`."""
    return _periods_of(int(time.time() // _DAY))


@lru_cache(1)
def _periods_of(day_number: int) -> tuple[Period, Period]:
    day = datetime.fromtimestamp(day_number * _DAY, UTC)
    next_month = (day.replace(day=1) + timedelta(days=31)).replace(day=1)
    return (
        Period("day", f"{day:%Y-%m-%d}", (day_number + 1) * _DAY),
        Period("month", f"{day:%Y-%m}", int(next_month.timestamp())),
    )


async def read_spent(link: Link, api_key_id: str) -> dict[str, int]:
    """By `day` and `month`."""
    running = periods()
    counts = await link.call("MGET", *(spent_key(api_key_id, period.name) for period in running))
    return {period.unit: int(count or 0) for period, count in zip(running, counts, strict=True)}
