"""The hard inputs. Each is within the stated limits."""

import base64
import io
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from PIL import Image

from bench.harness.workers import Quirks
from bench.neighbours.clients import Body, ask, dawdle

# The gateway's limits for headers and bodies, shortened so that the run need not wait for the default.
TIMEOUT = 4
MB = 10**6
# Given the gateway's port, it gives its outcome.
Client = Callable[[int], str]


@dataclass(frozen=True)
class Worker:
    # On the hub. None is the tiny random model.
    source: str | None = None
    quirks: Quirks = field(default_factory=Quirks)
    settings: dict[str, Any] = field(default_factory=dict)
    # A small request, for a model that generates no text. The stream then has a worker of its own.
    probe: tuple[str, Body] | None = None


@dataclass(frozen=True)
class Input:
    what: str
    worker: Worker
    # Called before anything is timed, since making a large body takes a while.
    clients: Callable[[], list[Client]]
    at_once: bool = True


FREE = Worker(quirks=Quirks(is_free=True, step_seconds=0.005))
_FREE_GPT2 = Worker("distilbert/distilgpt2", FREE.quirks)
_VISION = Worker("HuggingFaceTB/SmolVLM-256M-Instruct", FREE.quirks, {"kv_cache_tokens": 8192})
_STOCK = Worker("distilbert/distilgpt2", settings={"engine": "stock"})
_EMBEDDER = Worker("sentence-transformers/all-MiniLM-L6-v2", probe=("/v1/embeddings", {"input": "cat"}))
_RANKER = Worker("cross-encoder/ms-marco-MiniLM-L6-v2", probe=("/v1/rerank", {"query": "cat", "documents": ["dog"]}))
_HELLO = [{"role": "user", "content": "Hello"}]


def _posts(path: str, count: int = 1, **fields: Any) -> list[Client]:
    body = json.dumps({"model": "m"} | fields, ensure_ascii=False, separators=(",", ":")).encode()
    return [partial(ask, path=path, body=body)] * count


_chats = partial(_posts, "/v1/chat/completions", messages=_HELLO, max_tokens=1)
_completions = partial(_posts, "/v1/completions", prompt="Hello", ignore_eos=True)


def _carrying(size: int, count: int) -> list[Client]:
    """All of it travels to the worker, which serves the request."""
    return _chats(count, chat_template_kwargs={"notes": "word " * (size // 5)})


def _rerank() -> list[Client]:
    text = "".join(random.Random(0).choices("的一是不了人我在有他中大上国年生子天", k=9000))
    return _posts("/v1/rerank", query=text, documents=[text] * 32, truncate=True)


def _images() -> list[Client]:
    file = io.BytesIO()
    Image.frombytes("RGB", (1320, 1320), random.Random(0).randbytes(3 * 1320**2)).save(file, "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", "detail": "low"}
    return _chats(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": image}] * 4}])


def _dawdlers() -> list[Client]:
    head = b"POST /v1/completions HTTP/1.1\r\nhost: gateway\r\ncontent-length: %d\r\n\r\n" % (32 * MB)
    kinds = [(b"", b"")] * 10 + [(b"", head)] * 10 + [(head, b" " * 99)] * 10 + [(head + b" " * 31 * MB, b"")] * 40
    return [partial(dawdle, at_once=at_once, slowly=slowly, patience=5 * TIMEOUT) for at_once, slowly in kinds]


def _schema() -> list[Client]:
    schema = {"type": "object", "properties": {f"field_{number}": {"type": "string"} for number in range(4000)}}
    return _chats(response_format={"type": "json_schema", "json_schema": {"schema": schema}}, max_tokens=8)


INPUTS = {
    "rerank": Input("Rerank with `truncate`: 32 pairs of 9,000 Chinese characters", _RANKER, _rerank),
    "logprobs": Input(
        "Unstreamed, `n` 128, `top_logprobs` 20, `max_tokens` 1,480",
        Worker(),
        lambda: _chats(n=128, logprobs=True, top_logprobs=20, max_tokens=1480, ignore_eos=True),
    ),
    "series": Input("167 requests of 8 MB, one after another", FREE, lambda: _carrying(8 * MB, 167), at_once=False),
    "bodies": Input("20 bodies of 30 MB at once", FREE, lambda: _carrying(30 * MB, 20)),
    "prompts": Input("20 prompts of 30 MB at once", FREE, lambda: _completions(20, prompt="word " * 6 * MB)),
    "ids": Input("30 MB of token ids", _FREE_GPT2, lambda: _completions(prompt=[*range(300, 800)] * 15_000)),
    "objects": Input("30 MB of `{}` in an unknown field", FREE, lambda: _chats(unknown=[{}] * 10 * MB)),
    "images": Input("20 MiB of images", _VISION, _images),
    "connections": Input("70 connections: silent, a byte a second, or stopped after 31 MB", FREE, _dawdlers),
    "texts": Input(
        "2,048 texts to embed",
        _EMBEDDER,
        lambda: _posts("/v1/embeddings", input=[f"Runner {n} took the baton and ran on." for n in range(2048)]),
    ),
    "choices": Input("`n` 128", Worker(quirks=Quirks(step_seconds=0.005)), lambda: _completions(n=128, max_tokens=200)),
    "tokenize": Input(
        "Twelve `/tokenize` calls of 4 MB",
        _FREE_GPT2,
        lambda: _posts("/tokenize", 12, prompt="Another runner continued. " * 153_000),
    ),
    "stops": Input(
        "64 stop strings of 1,000 characters, which the reply keeps beginning",
        FREE,
        lambda: _completions(prompt="a", max_tokens=1000, stop=[f"{'a' * 998}{n:02}" for n in range(64)]),
    ),
    "stock": Input("`n` 128 on the stock engine", _STOCK, lambda: _completions(prompt=" a" * 64, n=128, max_tokens=2)),
    "schema": Input("A schema of 4,000 optional properties", Worker(quirks=Quirks(step_seconds=0.005)), _schema),
}
