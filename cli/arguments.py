"""What each subcommand takes: a class of settings, and a few arguments of its own."""

import argparse
import logging
from importlib import import_module
from typing import Any, NoReturn

from cli import fastchat
from cli.commands import COMMANDS
from cli.flags import add_flags, given_variables, read_settings, variable_of
from cli.spelling import suggestion
from shared.settings import (
    DEFAULT_MODEL,
    BatchSettings,
    ChatSettings,
    GatewaySettings,
    NodeSettings,
    PullSettings,
    RedisSettings,
    Settings,
    UpSettings,
    WorkerSettings,
)

logger = logging.getLogger(__name__)

# Any other command takes RedisSettings.
_SETTINGS: dict[str, type[Settings]] = {
    "up": UpSettings,
    "api": GatewaySettings,
    "worker": WorkerSettings,
    "node": NodeSettings,
    "chat": ChatSettings,
    "batch-worker": BatchSettings,
    "pull": PullSettings,
}
_MODEL = "The name of a defined model, a hub id, a folder, a GGUF file or a model file."
_OWN: dict[str, dict[str, dict[str, Any]]] = {
    "up": {"models": {"metavar": "MODEL", "nargs": "*", "help": f"{_MODEL} [{DEFAULT_MODEL}]"}},
    "worker": {
        "model": {"metavar": "MODEL", "help": _MODEL},
        "--assigned": {"action": "store_true", "help": argparse.SUPPRESS},
    },
    "pull": {"model": {"metavar": "MODEL", "help": "A hub id."}},
    "chat": {"model": {"metavar": "MODEL", "nargs": "?", "help": "Needed only if several are served."}},
    "drain": {"worker": {"metavar": "WORKER", "help": "Its id, as `baton status` shows it."}},
    "status": {
        "--json": {"action": "store_true", "help": "Print what /v1/fleet returns."},
        "--check": {"action": "store_true", "help": "Fail unless this host has a ready worker."},
        "--watch": {"action": "store_true", "help": "Keep it up to date, until Ctrl-C."},
    },
}
# Each of these has a function `add_arguments(parser)`, which gives the parsers that are to take the settings.
_DESCRIBE_THEMSELVES = ("models", "keys", "usage", "backup", "restore")
_EPILOG = "A setting such as --redis-url can also be given as BATON_REDIS_URL, in the environment or in .env."


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, **options: Any) -> None:
        """From Python 3.14, argparse hands `options` of its own down to a subcommand's parser."""
        super().__init__(prog, description=description, epilog=_EPILOG, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        """One line, where argparse would bury it under every flag that there is."""
        end = "" if message.endswith((".", "?")) else "."
        self.exit(2, f"{self.prog}: {message[0].upper()}{message[1:]}{end} See `{self.prog} --help`.\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self._without_unknown_flags(*super().parse_known_args(args, namespace))

    def parse_known_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self._without_unknown_flags(*super().parse_known_intermixed_args(args, namespace))

    def _without_unknown_flags(self, known: Any, unknown: list[str]) -> tuple[Any, list[str]]:
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            self.error(f"there is no flag {flags[0]}.{suggestion(flags[0], self._option_string_actions)}")
        return known, unknown


def read(command: str, words: list[str]) -> tuple[Settings, argparse.Namespace]:
    arguments = parse(command, words)
    return read_settings(_SETTINGS.get(command, RedisSettings), arguments), arguments


def parse(command: str, words: list[str]) -> argparse.Namespace:
    parser = _Parser(f"baton {command}", COMMANDS[command])
    for name, options in _OWN.get(command, {}).items():
        parser.add_argument(name, **options)
    is_own = command in _DESCRIBE_THEMSELVES
    for leaf in import_module(f"cli.commands.{command}").add_arguments(parser) if is_own else [parser]:
        add_flags(leaf, _SETTINGS.get(command, RedisSettings))
    # Models may stand on both sides of a flag.
    parse_words = parser.parse_intermixed_args if command == "up" else parser.parse_args
    return parse_words(fastchat.translate(command, words))


def warn_of_misspelt_variables() -> None:
    """Only of a near miss: a variable that is like none of ours may be another program's, as Compose's are."""
    known = {variable_of(name) for settings in _SETTINGS.values() for name in settings.model_fields}
    for name in sorted(given_variables() - known - {"BATON_MODEL"}):
        if name.startswith("BATON_") and (hint := suggestion(name, sorted(known), cutoff=0.9)):
            logger.warning("%s is not a setting, and has no effect.%s", name, hint)
