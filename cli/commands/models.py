"""`baton models add|list|set|remove`"""

import argparse
import json
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import ValidationError
from rich.text import Text

from cli.connection import with_link
from cli.flags import add_flags, flag_of
from cli.models import find_models
from cli.spelling import suggestion
from cli.tables import new_console, table
from shared import audit
from shared.errors import FatalError, RequestError, first_problem
from shared.models.changes import Changes, merged
from shared.models.definitions import PROCESS_SETTINGS, Definition, Definitions
from shared.models.spec import Defaults, ModelSpec, absolute
from shared.models.states import ModelState, follow, list_states
from shared.queue.fleet import survey_model
from shared.queue.nodes import folders, nodes
from shared.redis.link import Link
from shared.settings import RedisSettings, WorkerSettings

_OF_WORKER = WorkerSettings.model_fields.keys() - PROCESS_SETTINGS - {"name", "aliases"}
_OF_SPEC = ("source", "aliases", "replicas", "system_prompt")
_COLOURS = {"ready": "green", "failed": "red", "stopped": ""}


def add_arguments(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    actions = parser.add_subparsers(dest="action", metavar="add|list|set|remove", required=True)
    summaries = {
        "add": "Define a model, and wait until a node has its files.",
        "list": "Show each model's definition and state.",
        "set": "Change a definition, and wait until the workers have been replaced.",
        "remove": "Stop serving a model. Replies that have begun are finished.",
    }
    add, listing, change, remove = (
        actions.add_parser(one, help=text, description=text) for one, text in summaries.items()
    )
    add.add_argument("given", metavar="SOURCE", help="A hub id, a folder, a GGUF file, or a model file to copy.")
    add.add_argument("--name", help="The name to serve under, in place of the hub id or the folder's name.")
    listing.add_argument("--json", action="store_true", help="Print them as JSON.")
    for one in (change, remove):
        one.add_argument("name", metavar="NAME")
    change.add_argument("--source", default=argparse.SUPPRESS, help="Another hub id, folder or GGUF file.")
    change.add_argument("--unset", action="append", metavar="KEY", help="A setting or a default to take out.")
    for one in (add, change):
        own: dict[str, Any] = {"default": argparse.SUPPRESS}
        one.add_argument("--replicas", metavar="N", help="Workers to keep running. With 0, it starts on demand.", **own)
        one.add_argument("--system-prompt", metavar="TEXT", help="For a chat that has no system message.", **own)
        one.add_argument(
            "--default",
            action="append",
            metavar="KEY=VALUE",
            help=r"""Such as temperature=0.3, or in JSON: 'stop=["\n"]'.""",
        )
        one.add_argument("--no-wait", action="store_true", help="Return as soon as Redis has the definition.")
        add_flags(one, WorkerSettings, only={*_OF_WORKER, "aliases"})
    return [add, listing, change, remove]


def run(settings: RedisSettings, arguments: argparse.Namespace) -> None:
    action = {"add": _add, "list": _list, "set": _set, "remove": _remove}[arguments.action]
    try:
        with_link(settings.redis_url, partial(action, arguments=arguments))
    except RequestError as error:
        raise FatalError(str(error)) from None
    except KeyboardInterrupt:
        print("What was stored stays, and the fleet goes on with it; see `baton models list`.", file=sys.stderr)
        raise


async def _add(link: Link, arguments: argparse.Namespace) -> None:
    changes = Changes(link, audit.operator(), is_quiet=True)
    for model in find_models([arguments.given], WorkerSettings.model_construct(name=arguments.name)):
        for note in model.spec.notes:
            print(f"Warning: {note}", file=sys.stderr)
        was_served = await survey_model(link, model.name)
        await changes.add(_changed(model.portable, arguments))
        try:
            await _wait(link, model.name, arguments, "is defined")
        except FatalError:
            with suppress(RequestError):
                await (changes.withdraw if was_served else changes.remove)(model.name)
            raise


async def _set(link: Link, arguments: argparse.Namespace) -> None:
    name, changes = arguments.name, Changes(link, audit.operator(), is_quiet=True)
    if not (vars(arguments).keys() & {*_OF_SPEC, *_OF_WORKER} or arguments.default or arguments.unset):
        raise FatalError("Say what to change, such as --replicas 1; see `baton models set --help`.")
    known = await Definitions(link).read()

    def change(before: Definition | None) -> Definition:
        if not before:
            raise FatalError(f"{name!r} has no definition; `baton models add` makes one.{suggestion(name, known)}")
        known[name], spec = before, _changed(before.spec, arguments).spec
        return Definition(spec=spec, is_untrusted=before.is_untrusted and not _vouches(vars(arguments), spec))

    def take_back(now: Definition | None) -> Definition:
        if not now or now.changed_at != after.changed_at:
            raise FatalError(f"{name} could not start, and has been changed again since.")
        return known[name]

    after = await changes.edit(name, change)
    try:
        await _wait(link, name, arguments, "is changed")
    except FatalError as error:
        await changes.put(name, take_back)
        raise FatalError(f"{error} The change has been taken back.") from None


def _vouches(given: dict[str, Any], spec: ModelSpec) -> bool:
    """Whether this command trusts the model's code, or itself names all the files that the model runs."""
    names_all = "source" in given and all(name in given for name in ("revision", "lora") if name in spec.worker)
    return names_all or given.get("trust_remote_code") is True


async def _remove(link: Link, arguments: argparse.Namespace) -> None:
    await Changes(link, audit.operator(), is_quiet=True).remove(arguments.name)
    print(f"{arguments.name} is removed. Its files stay where they are.")


async def _list(link: Link, arguments: argparse.Namespace) -> None:
    states = await list_states(link)
    if arguments.json:
        print(json.dumps([state.model_dump() for state in states], indent=2))
    else:
        columns = ("name", "state", "workers", "replicas", "source", "")
        empty = "No models yet. Add one with `baton models add SOURCE`."
        new_console().print(table(columns, map(_row, states)) if states else empty)
    for problem in (one for folder in await folders(link).read() for one in (*folder.problems, *folder.warnings)):
        print(f"Warning: {problem}", file=sys.stderr)


def _row(state: ModelState) -> list[object]:
    aliases = f"also {', '.join(state.aliases)}" if state.aliases else ""
    origin = f"from {state.file}" if state.file else "" if state.source else "its workers were started by hand"
    note = state.error or state.progress or "; ".join(filter(None, (aliases, origin)))
    shown = Text(state.state.replace("_", " "), _COLOURS.get(state.state, "yellow"))
    return [state.name, shown, state.ready_workers, state.replicas or "on demand", state.source or "-", note]


def _changed(spec: ModelSpec, arguments: argparse.Namespace) -> Definition:
    """Only flags count here. A variable or a .env is about this machine, and a definition is for all."""
    given = vars(arguments)
    try:
        flags = WorkerSettings.only({name: given[name] for name in (*_OF_WORKER, "aliases") if name in given})
        changes = {name: given[name] for name in _OF_SPEC if name in given}
        changes |= {"source": absolute(given["source"])} if "source" in given else {}
        changes |= {"aliases": flags.aliases} if "aliases" in given else {}
        worker = flags.model_dump(mode="json", include=_OF_WORKER & given.keys())
        if "lora" in worker:
            worker["lora"] = [f"{name}={absolute(path)}" for name, path in flags.adapters.items()]
        defaults = dict(map(_default, arguments.default or ()))
        for name in (key.strip("-").replace("-", "_") for key in given.get("unset") or ()):
            sections = ((_OF_WORKER, worker), (Defaults.model_fields, defaults), (_OF_SPEC[1:], changes))
            if (section := next((one for names, one in sections if name in names), None)) is None:
                known = (one for names, _ in sections for one in names)
                raise FatalError(f"--unset is {name!r}, which a definition does not have.{suggestion(name, known)}")
            section[name] = None
        return Definition.of(merged(spec, changes | {"worker": worker} | ({"defaults": defaults} if defaults else {})))
    except ValidationError as error:
        (name, *inner), problem = first_problem(error)
        flag = f"--default {inner[0]}" if name == "defaults" else flag_of(str(name))
        raise FatalError(f"{flag} is {error.errors()[0]['input']!r}, but {problem}.") from None


def _default(pair: str) -> tuple[str, object]:
    name, has_value, text = pair.partition("=")
    if not has_value or (name := name.replace("-", "_")) not in Defaults.model_fields:
        raise FatalError(
            f"--default is {pair!r}, but it must be KEY=VALUE, for one of {', '.join(Defaults.model_fields)}."
        )
    with suppress(ValueError):
        return name, json.loads(text) if name == "stop" and text.startswith(("[", '"')) else text
    return name, text


async def _wait(link: Link, name: str, arguments: argparse.Namespace, outcome: str) -> None:
    if arguments.no_wait:
        print(f"{name} {outcome}.")
        return
    said = None
    async for state in follow(link, name):
        if state.progress not in (None, said):
            print(f"{name}: {(said := state.progress)}.", file=sys.stderr)
    if state.state == "failed":
        raise FatalError(f"{name} cannot start. {state.error}")
    if state.state == "waiting_for_room":
        note = f"No node has room for more than its {state.ready_workers} workers; see `baton status`."
    elif state.ready_workers:
        note = f"It has {state.ready_workers} ready {'worker' if state.ready_workers == 1 else 'workers'}."
    elif await nodes(link).read():
        note = "It starts on its first request."
    else:
        note = f"No node is running; serve it with `baton node` or `baton worker {name}`."
    print(f"{name} {outcome}. {note}")
