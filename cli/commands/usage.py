"""`baton usage`"""

import argparse
import json

from cli.connection import with_link
from cli.tables import new_console, table
from shared.api_keys import ANYONE, read_keys
from shared.queue.fleet import model_names
from shared.redis.link import Link
from shared.redis.names import ModelKeys
from shared.settings import RedisSettings

_COUNTS = ("requests", "prompt_tokens", "completion_tokens")


def add_arguments(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    parser.add_argument("--json", action="store_true", help="Print it as JSON.")
    return [parser]


def run(settings: RedisSettings, arguments: argparse.Namespace) -> None:
    rows = with_link(settings.redis_url, _read)
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        new_console().print(table(rows[0], (row.values() for row in rows)) if rows else "Nothing has been used yet.")


async def _read(link: Link) -> list[dict[str, object]]:
    names = {key.id: key.name for key in (ANYONE, *(await read_keys(link)).values())}
    rows: list[dict[str, object]] = []
    for model in await model_names(link):
        counts = {
            field.decode(): int(count) for field, count in (await link.call("HGETALL", ModelKeys(model).usage)).items()
        }
        for key in {field.partition(":")[0] for field in counts if ":" in field}:
            own = {name: counts.get(f"{key}:{name}", 0) for name in _COUNTS}
            rows.append({"key": key, "name": names.get(key, "from --api-keys"), "model": model, **own})
    return sorted(rows, key=lambda row: (str(row["name"]), str(row["key"]), str(row["model"])))
