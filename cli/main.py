"""The `baton` command. It imports next to nothing until it knows its subcommand, so that `--help` is quick."""

import importlib
import os
import sys

from cli.commands import COMMANDS
from cli.spelling import suggestion

# What other servers' users will try first.
_OTHER_NAMES = {"serve": "up", "run": "up", "start": "up", "ps": "status", "list": "status", "download": "pull"}


def main() -> None:
    command, *words = sys.argv[1:] or ["--help"]
    if command in ("help", "-h", "--help") and words:
        command, words = words[0], [*words[1:], "--help"]
    try:
        if command in ("help", "-h", "--help"):
            print(_help())
        elif command in ("version", "-V", "--version"):
            print("baton", importlib.import_module("importlib.metadata").version("baton-llm"))
        elif command in COMMANDS:
            _run(command, words)
        else:
            print(f"baton: {_not_a_command(command)} See `baton --help`.", file=sys.stderr)
            sys.exit(2)
        sys.stdout.flush()
    except BrokenPipeError:  # Whoever was reading, such as head, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)


def _help() -> str:
    commands = "\n".join(f"  {name:14}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: baton COMMAND [FLAGS]\n\nA model server on Redis that never loses a reply.\n\n"
        f"{commands}\n\n`baton COMMAND --help` lists a command's flags, and `baton --version` gives the version."
    )


def _not_a_command(word: str) -> str:
    if word.startswith("-"):
        return "A command comes before its flags, as in `baton up --port 8080`."
    hint = f" Did you mean {_OTHER_NAMES[word]}?" if word in _OTHER_NAMES else suggestion(word, COMMANDS)
    return f"There is no command {word!r}.{hint}"


def _run(command: str, words: list[str]) -> None:
    import gc

    gc.disable()  # What is imported stays for good, so collecting meanwhile is a waste.
    from cli import arguments
    from shared import logs
    from shared.errors import FatalError

    try:
        settings, given = arguments.read(command, words)
        logs.configure(command, getattr(settings, "log_level", "info"), getattr(settings, "log_format", "text"))
        arguments.warn_of_misspelt_variables()
        module = importlib.import_module(f"cli.commands.{command.replace('-', '_')}")
        gc.freeze()
        gc.enable()
        module.run(settings, given)
    except FatalError as error:
        logs.say_last(f"baton {command}: {error}")
        sys.exit(1)
