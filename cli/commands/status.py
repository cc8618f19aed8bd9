"""`baton status`"""

import argparse
import socket
import time
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from cli.connection import UnreachableError, with_link
from cli.tables import new_console, table
from shared.errors import FatalError
from shared.queue.fleet import Fleet, WorkerStatus, survey
from shared.queue.nodes import NodeStatus
from shared.settings import RedisSettings

_COLUMNS = ("worker", "state", "pid", "running", "served", "engine", "device", "type", "")
_COLOURS = {"ready": "green", "loading": "yellow", "draining": "yellow", "failed": "red"}


def run(settings: RedisSettings, arguments: argparse.Namespace) -> None:
    fleet = with_link(settings.redis_url, survey)
    if arguments.watch:
        _watch(settings.redis_url, fleet, as_json=arguments.json)
    if arguments.json:
        print(fleet.model_dump_json(indent=2))
    else:
        new_console().print(Group(*_describe(fleet, {})))
    hosts = {worker.host for model in fleet.models for worker in model.workers if worker.state == "ready"}
    if arguments.check and socket.gethostname() not in hosts:
        raise FatalError("This host has no ready worker.")


def _watch(url: str, fleet: Fleet, *, as_json: bool) -> None:
    """Until Ctrl-C. Into a pipe, each second's view follows the last."""
    console, seen_at = new_console(), time.monotonic()
    view: RenderableType = Group(*_describe(fleet, {}))
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            if as_json:
                print(fleet.model_dump_json(), flush=True)
            elif console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view)
            time.sleep(1)
            before = {model.id: model.totals.get("completion_tokens", 0) for model in fleet.models}
            try:
                fleet = with_link(url, survey)
            except UnreachableError as error:
                view = Text(str(error), "red")
                continue
            elapsed, seen_at = time.monotonic() - seen_at, time.monotonic()
            made = {
                model.id: model.totals.get("completion_tokens", 0) - before.get(model.id, 0) for model in fleet.models
            }
            view = Group(*_describe(fleet, {name: max(count, 0) / elapsed for name, count in made.items()}))


def _describe(fleet: Fleet, speeds: dict[str, float]) -> Iterator[RenderableType]:
    unused = sorted({name for node in fleet.nodes for name in node.models} - {model.id for model in fleet.models})
    if not (fleet.models or unused):
        yield Text("No models yet. Add one with `baton models add SOURCE`, or run `baton worker MODEL`.")
    for model in fleet.models:
        summary = f": {model.waiting} waiting, {model.running} running" + ("" if model.workers else ", no workers")
        summary += f", the oldest has waited {model.oldest_wait:.0f} s" if model.oldest_wait >= 1 else ""
        summary += f", {speeds[model.id]:.0f} tokens/s" if model.id in speeds else ""
        yield Text.assemble((model.id, "bold"), summary)
        if model.workers:
            yield table(_COLUMNS, map(_row, model.workers))
        for worker in model.workers:
            if worker.fallback:
                yield Text(f"{worker.id}: {worker.fallback}", "yellow")
            if worker.differences:
                yield Text(f"{worker.id} differs from the definition: {worker.differences}.", "yellow")
    for name in unused:
        yield Text.assemble((name, "bold"), ": not started yet")
    for node in fleet.nodes:
        yield from _describe_node(node)
    for problem in (problem for folder in fleet.folders for problem in folder.problems):
        yield Text(problem, "red")


def _describe_node(node: NodeStatus) -> Iterator[Text]:
    loaded = ", ".join(name for name, model in node.models.items() if model.workers) or "nothing"
    memory = f"{node.memory_used / 2**30:.1f} of {node.memory / 2**30:.1f} GiB"
    yield Text.assemble((f"node {node.id}", "bold"), f": {loaded} loaded, in about {memory}")
    for name, model in node.models.items():
        if model.progress or model.error or model.lacks_room:
            is_failed = model.error and not model.progress
            yield Text(
                f" {name}: {model.progress or model.error or 'no room for it'}", "red" if is_failed else "yellow"
            )


def _row(worker: WorkerStatus) -> list[object]:
    engine = worker.engine and f"{worker.engine}/{worker.path}"
    note = worker.error or worker.progress or (worker.adapters and f"adapters: {worker.adapters}")
    state = Text(worker.state, _COLOURS[worker.state])
    return [worker.id, state, worker.pid, worker.running, worker.served, engine, worker.device, worker.dtype, note]
