"""`baton status`"""

import argparse
import socket

from rich.console import Console
from rich.table import Table
from rich.text import Text

from cli.connection import with_link
from shared.errors import FatalError
from shared.fleet import Fleet, WorkerStatus, survey
from shared.settings import RedisSettings

_COLUMNS = ("worker", "state", "pid", "running", "served", "engine", "device", "type", "")
_COLOURS = {"ready": "green", "loading": "yellow", "draining": "yellow", "failed": "red"}


def run(settings: RedisSettings, arguments: argparse.Namespace) -> None:
    fleet = with_link(settings.redis_url, survey)
    if arguments.json:
        print(fleet.model_dump_json(indent=2))
    else:
        _show(fleet)
    hosts = {worker.host for model in fleet.models for worker in model.workers if worker.state == "ready"}
    if arguments.check and socket.gethostname() not in hosts:
        raise FatalError("This host has no ready worker.")


def _show(fleet: Fleet) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # So that grep finds a whole sentence on one line.
    if not fleet.models:
        console.print("No models yet. Start one with `baton worker MODEL`.")
    for model in fleet.models:
        summary = f": {model.waiting} waiting, {model.running} running" + ("" if model.workers else ", no workers")
        console.print(Text.assemble((model.id, "bold"), summary))
        if model.workers:
            table = Table(*_COLUMNS, box=None, header_style="dim")
            table.columns[0].no_wrap = True
            for worker in model.workers:
                numbers = map(str, (worker.pid, worker.running, worker.served))
                table.add_row(worker.id, Text(worker.state, _COLOURS[worker.state]), *numbers, *_details(worker))
            console.print(table)


def _details(worker: WorkerStatus) -> list[str | None]:
    engine = worker.engine and f"{worker.engine}/{worker.path}"
    adapters = worker.adapters and f"adapters: {worker.adapters}"
    return [engine, worker.device, worker.dtype, worker.error or worker.progress or adapters]
