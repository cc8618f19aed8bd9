"""`baton chat`"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx

from shared.errors import FatalError, brief
from shared.settings import ChatSettings

# A model's output is text, and must not drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _RefusedError(Exception):
    pass


def run(settings: ChatSettings, arguments: argparse.Namespace) -> None:
    base_url = settings.url.rstrip("/").removesuffix("/v1")
    base_url = base_url if "://" in base_url else f"http://{base_url}"
    headers = {"authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}
    try:
        with httpx.Client(base_url=base_url, headers=headers, timeout=httpx.Timeout(None, connect=5)) as client:
            _converse(client, _choose_model(client, arguments.model), settings.system)
    except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as error:
        raise FatalError(f"Cannot talk to a gateway at {base_url} ({brief(error)}). Is `baton up` running?") from None
    except _RefusedError as error:
        raise FatalError(str(error)) from None


def _choose_model(client: httpx.Client, asked: str | None) -> str:
    served: dict[str, Any] = {model["id"]: model for model in _checked(client.get("/v1/models")).json()["data"]}
    models = [name for name, model in served.items() if not model.get("parent")]  # No aliases or adapters.
    if asked in served or (asked is None and len(models) == 1):
        return asked or models[0]
    raise FatalError(f"Name a model that is served: {', '.join(served)}." if served else "No model is served yet.")


def _converse(client: httpx.Client, model: str, system: str | None) -> None:
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # Gives input() its editing keys and history.
        print(f"Talking to {model}. Ctrl-C stops a reply, /clear starts afresh, Ctrl-D leaves.")
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    while True:
        try:
            line = input("\n> " if is_interactive else "").strip()
        except EOFError:
            return
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _show(_reply(client, model, asked))}]
            except _RefusedError as error:
                if not is_interactive:
                    raise
                print(error, file=sys.stderr)


def _show(pieces: Iterator[str]) -> str:
    text = ""
    with suppress(KeyboardInterrupt):
        for piece in pieces:
            text += piece
            print(_CONTROL.sub("", piece), end="", flush=True)
    print()
    return text


def _reply(client: httpx.Client, model: str, messages: list[dict[str, str]]) -> Iterator[str]:
    body = {"model": model, "messages": messages, "stream": True}
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in _checked(response).iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise _RefusedError(event["error"]["message"])
                yield event["choices"][0]["delta"].get("content", "")


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_error:
        response.read()
        with suppress(KeyError, TypeError, ValueError):
            raise _RefusedError(response.json()["error"]["message"])
        response.raise_for_status()
    return response
