"""Parses the command line and runs one subcommand."""

import argparse
import importlib
import sys
from importlib.metadata import version

from cli import fastchat
from cli.flags import add_flags, read_settings
from shared import logs
from shared.errors import FatalError
from shared.settings import (
    DEFAULT_MODEL,
    BatchSettings,
    ChatSettings,
    GatewaySettings,
    PullSettings,
    RedisSettings,
    Settings,
    UpSettings,
    WorkerSettings,
)

# Each name is also a module of cli.commands, with a function run(settings, arguments).
COMMANDS: dict[str, tuple[type[Settings], str]] = {
    "up": (UpSettings, "Run Redis, a gateway and workers on this machine."),
    "api": (GatewaySettings, "Run a gateway."),
    "worker": (WorkerSettings, "Run a worker for one model."),
    "status": (RedisSettings, "Show each model's queue and workers."),
    "chat": (ChatSettings, "Talk to a model in the terminal."),
    "drain": (RedisSettings, "Ask a worker to hand over its jobs and stop."),
    "keys": (RedisSettings, "Add, list or revoke API keys."),
    "usage": (RedisSettings, "Show the requests and tokens of each key and model."),
    "batch-worker": (BatchSettings, "Run the batches of the Batch API."),
    "doctor": (RedisSettings, "Check Redis, the device, the compiler and the memory."),
    "pull": (PullSettings, "Download a model, so that a worker can start without the hub."),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("baton", description="A model server on Redis that never loses a reply.")
    parser.add_argument("--version", action="version", version=f"baton {version('baton-llm')}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    epilog = "A setting such as --redis-url can also be given as BATON_REDIS_URL, in the environment or in .env."
    commands = {
        name: subparsers.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        for name, (_, summary) in COMMANDS.items()
    }
    source = "A hub id, a folder, a GGUF file, a model file, or a name in --models-dir."
    commands["up"].add_argument("models", metavar="MODEL", nargs="*", help=f"{source} [{DEFAULT_MODEL}]")
    commands["worker"].add_argument("model", metavar="MODEL", help=source)
    commands["pull"].add_argument("model", metavar="MODEL", help="A hub id.")
    commands["chat"].add_argument("model", metavar="MODEL", nargs="?", help="Needed only if several are served.")
    commands["drain"].add_argument("worker", metavar="WORKER", help="Its id, as `baton status` shows it.")
    commands["status"].add_argument("--json", action="store_true", help="Print what /v1/fleet returns.")
    commands["status"].add_argument("--check", action="store_true", help="Fail unless this host has a ready worker.")
    commands["status"].add_argument("--watch", action="store_true", help="Keep it up to date, until Ctrl-C.")
    commands["usage"].add_argument("--json", action="store_true", help="Print it as JSON.")
    for name, (settings, _) in COMMANDS.items():
        for command in _add_key_actions(commands[name]) if name == "keys" else [commands[name]]:
            add_flags(command, settings)
    return parser


def _add_key_actions(keys: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    actions = keys.add_subparsers(dest="action", metavar="ACTION", required=True)
    summaries = {
        "add": "Make a key, and print it once.",
        "list": "Show the keys.",
        "revoke": "End a key, within seconds.",
    }
    add, listing, revoke = (actions.add_parser(name, help=text, description=text) for name, text in summaries.items())
    add.add_argument("key", metavar="NAME", help="Whose it is.")
    add.add_argument("--models", help="The models that it may use, with commas between. By default, all.")
    add.add_argument("--requests-per-minute", "--rpm", type=int, metavar="N")
    add.add_argument("--tokens-per-minute", "--tpm", type=int, metavar="N", help="Of prompts and replies together.")
    add.add_argument("--concurrency", type=int, metavar="N", help="Requests that may be waiting or running at once.")
    add.add_argument("--priority", type=int, default=0, metavar="N", help="From -9 to 9; a higher one goes first. [0]")
    add.add_argument("--admin", action="store_true", help="It may drain workers.")
    listing.add_argument("--json", action="store_true", help="Print them as JSON.")
    revoke.add_argument("key", metavar="KEY", help="Its name, its id or the key itself.")
    return [add, listing, revoke]


def main() -> None:
    words = sys.argv[1:] or ["--help"]
    try:
        arguments = build_parser().parse_args(fastchat.translate(words))
        settings = read_settings(COMMANDS[arguments.command][0], arguments)
        logs.configure(
            arguments.command, getattr(settings, "log_level", "info"), getattr(settings, "log_format", "text")
        )
        importlib.import_module(f"cli.commands.{arguments.command.replace('-', '_')}").run(settings, arguments)
    except FatalError as error:
        logs.say_last(f"baton {words[0]}: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
