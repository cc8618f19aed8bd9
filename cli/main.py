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
    for name, (settings, _) in COMMANDS.items():
        add_flags(commands[name], settings)
    return parser


def main() -> None:
    words = sys.argv[1:] or ["--help"]
    try:
        arguments = build_parser().parse_args(fastchat.translate(words))
        settings = read_settings(COMMANDS[arguments.command][0], arguments)
        logs.configure(arguments.command, getattr(settings, "log_level", "info"))
        importlib.import_module(f"cli.commands.{arguments.command}").run(settings, arguments)
    except FatalError as error:
        sys.exit(f"baton {words[0]}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
