"""What `baton up` prints once it is ready: where it is, and what to try."""

import json
import shlex

from cli.connection import with_link
from shared.queue.job_queue import JobQueue
from shared.redis.names import ModelKeys
from shared.settings import UpSettings

_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "chat": ("chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}),
    "generate": ("completions", {"prompt": "Once upon a time", "max_tokens": 64}),
    "embed": ("embeddings", {"input": "Hello"}),
    "rerank": ("rerank", {"query": "What is a baton?", "documents": ["A fish.", "A stick passed in a relay."]}),
}


def reachable(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def welcome(settings: UpSettings, model: str, redis_client: str, *, is_embedded: bool) -> str:
    host = reachable(settings.host)
    url = f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{settings.port}"
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.checks_keys else ""
    card = with_link(settings.redis_url, lambda link: JobQueue(link, model).read_card())
    route, question = _EXAMPLES["chat" if card.get("chat") == "1" else card.get("task", "generate")]
    body = shlex.quote(json.dumps({"model": model, **question}))
    lines = [
        f"\nBaton is ready at {url}/v1 (watch it at {url}/, and read its reference at {url}/docs). Ctrl-C stops it.\n",
        "Ask it something:",
        f"  curl {url}/v1/{route} -H 'Content-Type: application/json'{key} -d {body}\n",
        "Look into its queue:",
        f"  {redis_client} XINFO CONSUMERS {shlex.quote(ModelKeys(model).jobs)} workers\n",
    ]
    if settings.auth:
        lines.append("Make an API key with `baton keys add NAME`.\n")
    if is_embedded:
        lines.append(f"`baton worker`, `baton status` and the like take --redis-url {settings.redis_url}\n")
    return "\n".join(lines)
