"""FastChat's command lines. Each flag becomes one of ours, or draws a line on why it is needless, or is refused."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from shared.errors import FatalError
from shared.models.templates import NAMED_TEMPLATES

_QUEUED = "a worker has no port and no controller, only --redis-url"
_FROM_CHECKPOINT = "a quantised checkpoint's config says this"
_OWN_KERNELS = "Baton has its own engine"
_SWITCHES = {
    *("--load-8bit", "--load-4bit", "--multi-modal", "--no-register", "--ssl", "--embed-in-truncate"),
    *("--gptq-act-order", "--enable-exllama", "--exllama-cache-8bit", "--enable-xft", "--allow-credentials"),
}
_NEEDLESS = {
    "worker": {
        **dict.fromkeys(["--host", "--port", "--worker-address", "--worker", "--no-register", "--ssl"], _QUEUED),
        **dict.fromkeys(["--controller-address", "--controller"], _QUEUED),
        **dict.fromkeys(["--gptq-wbits", "--gptq-groupsize", "--gptq-act-order"], _FROM_CHECKPOINT),
        **dict.fromkeys(["--awq-wbits", "--awq-groupsize"], _FROM_CHECKPOINT),
        **dict.fromkeys(["--enable-exllama", "--exllama-cache-8bit", "--enable-xft"], _OWN_KERNELS),
        "--multi-modal": "a vision model is known by its checkpoint",
        "--stream-interval": "tokens are sent as they come, a few together where --flush-interval allows",
        "--seed": "each request has a seed of its own",
        "--embed-in-truncate": "a request asks for this itself, with truncate",
    },
    "api": dict.fromkeys(
        ["--controller-address", "--controller"], "the gateway is the controller, and needs only --redis-url"
    ),
}
_REFUSED = {
    "worker": {
        **dict.fromkeys(["--gptq-ckpt", "--awq-ckpt"], "give the quantised checkpoint's folder as the model"),
        "--model-base": "give the base as the model and the adapter as --lora NAME=PATH; merge a LLaVA adapter first",
        "--exllama-gpu-split": "use --num-gpus and --max-gpu-memory",
        "--xft-dtype": "use --dtype and --quantize",
    },
    "api": {},
}


def _names(given: str) -> list[str]:
    name, *aliases = given.split(",")
    return [f"--name={name}", *(f"--aliases={alias}" for alias in aliases)]


def _template(name: str) -> list[str]:
    if name not in NAMED_TEMPLATES:
        raise FatalError(
            f"--conv-template {name} is not one of {', '.join(NAMED_TEMPLATES)}; leave it out for the checkpoint's "
            "own template, or give a --chat-template."
        )
    return [f"--chat-template={name}"]


def _json_list(flag: str) -> Callable[[str], list[str]]:
    def translate(given: str) -> list[str]:
        try:
            return [f"{flag}={','.join(json.loads(given))}"]
        except (ValueError, TypeError):
            raise FatalError(f"{given} is not a JSON list of strings; {flag} takes them with commas between.") from None

    return translate


def _tls(_: object) -> list[str]:
    if not {"SSL_KEYFILE", "SSL_CERTFILE"} <= os.environ.keys():
        raise FatalError(
            "--ssl needs SSL_KEYFILE and SSL_CERTFILE in the environment; or give --tls-key and --tls-cert."
        )
    return [f"--tls-key={os.environ['SSL_KEYFILE']}", f"--tls-cert={os.environ['SSL_CERTFILE']}"]


def _model(path: str) -> list[str]:
    """FastChat serves a model under the last part of its path."""
    return [path, f"--name={PurePath(path).name}"]


def _renamed(flag: str) -> Callable[[str], list[str]]:
    return lambda given: [f"{flag}={given}"]


_TRANSLATED: dict[str, dict[str, Callable[[Any], list[str]]]] = {
    "worker": {
        "--model-path": _model,
        **dict.fromkeys(["--model-name", "--model-names"], _names),
        **dict.fromkeys(["--limit-worker-concurrency", "--limit-model-concurrency"], _renamed("--max-batch")),
        **dict.fromkeys(["--exllama-max-seq-len", "--xft-max-seq-len"], _renamed("--max-model-len")),
        "--load-8bit": lambda _: ["--quantize=int8"],
        "--load-4bit": lambda _: ["--quantize=int4"],
        "--conv-template": _template,
        "--debug": lambda _: ["--log-level=debug"],
    },
    "api": {
        "--allow-credentials": lambda _: ["--cors-credentials"],
        "--allowed-origins": _json_list("--cors-origins"),
        "--allowed-methods": _json_list("--cors-methods"),
        "--allowed-headers": _json_list("--cors-headers"),
        "--ssl": _tls,
    },
}


def translate(command: str, words: list[str]) -> list[str]:
    """The same command line, in Baton's own flags."""
    if command not in _TRANSLATED:
        return words
    translated, needless, refused = _TRANSLATED[command], _NEEDLESS[command], _REFUSED[command]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in (*translated, *needless, *refused):
        # FastChat's --debug takes a value, and its forks' does not.
        options: dict[str, Any] = {"action": "store_true"} if flag in _SWITCHES else {}
        options = {"nargs": "?", "const": "True"} if flag == "--debug" else options
        parser.add_argument(flag, dest=flag, default=argparse.SUPPRESS, **options)
    try:
        found, rest = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise FatalError(f"{error.argument_name}: {error.message}.") from None
    given = vars(found)
    for flag in (flag for flag in refused if flag in given):
        raise FatalError(f"{flag} is FastChat's; {refused[flag]}.")
    for flag in (flag for flag in needless if flag in given):
        print(f"baton {command}: {flag} is not needed: {needless[flag]}.", file=sys.stderr)
    return [word for flag, convert in translated.items() if flag in given for word in convert(given[flag])] + rest
