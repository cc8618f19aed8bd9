"""What `baton up` prints once it is ready: where it is, and what to try."""

import json
import shlex
from typing import TYPE_CHECKING

from shared.queue.job_queue import Card
from shared.redis.names import ModelKeys
from shared.settings import UpSettings

if TYPE_CHECKING:
    from cli.embedded_redis import EmbeddedRedis

_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "chat": ("chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}),
    "generate": ("completions", {"prompt": "Once upon a time", "max_tokens": 64}),
    "embed": ("embeddings", {"input": "Hello"}),
    "rerank": ("rerank", {"query": "What is a baton?", "documents": ["A fish.", "A stick passed in a relay."]}),
    "speak": ("audio/speech", {"input": "Hello", "voice": "alloy"}),
    "draw": ("images/generations", {"prompt": "A relay race"}),
}


def reachable(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def _example(model: str, card: Card) -> tuple[str, str]:
    """A route, and curl's flags for it."""
    if (task := "chat" if card.get("chat") == "1" else card.get("task", "generate")) == "transcribe":
        return "audio/transcriptions", f"-F model={shlex.quote(model)} -F file=@RECORDING.mp3"
    route, question = _EXAMPLES.get(task, _EXAMPLES["generate"])
    body = shlex.quote(json.dumps({"model": model, **question}))
    return route, f"-H 'Content-Type: application/json' -d {body}" + (" -o hello.mp3" if task == "speak" else "")


def welcome(settings: UpSettings, model: str | None, card: Card, redis: "EmbeddedRedis | None") -> str:
    host = reachable(settings.host)
    url = f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{settings.port}"
    lines = [
        f"\nBaton is ready at {url}/v1 (watch it at {url}/, and read its reference at {url}/docs). Ctrl-C stops it.\n"
    ]
    if model:
        key = ' -H "Authorization: Bearer $API_KEY"' if settings.checks_keys else ""
        route, flags = _example(model, card)
        client = redis.client_command if redis else "redis-cli -u $BATON_REDIS_URL"
        lines += [
            "Ask it something:",
            f"  curl {url}/v1/{route}{key} {flags}\n",
            "Look into its queue:",
            f"  {client} XINFO CONSUMERS {shlex.quote(ModelKeys(model).jobs)} workers\n",
        ]
    lines.append(f"Add {'another' if model else 'a'} model with `baton models add SOURCE`.\n")
    if settings.auth:
        lines.append("Make an API key with `baton keys add NAME`.\n")
    if redis and redis.shared_url:
        lines += [
            "Add a machine by running this on it. The line gives all of the fleet away, and nothing is encrypted:",
            f"  BATON_REDIS_URL={shlex.quote(redis.shared_url)} baton node\n",
            "It helps when requests wait. `baton models set NAME --replicas 2` keeps a model loaded on both.\n",
        ]
    if redis:
        lines.append(f"`baton models`, `baton status` and the like take --redis-url {settings.redis_url}\n")
    return "\n".join(lines)
