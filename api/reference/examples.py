"""An example for each route that takes a body, made for one caller from the models that they may use."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from api.reference import samples
from shared.queue.job_queue import Card

# The examples that change a fleet touch only a model and a key of this name, and start a batch only from this file.
NAME = "example"
BATCH_FILE = "example.jsonl"
PLACEHOLDER = "MODEL"


class Served(NamedTuple):
    """What one caller can use."""

    # By name, with the best for an example first.
    cards: Mapping[str, Card] = {}
    # The id of their newest upload of the example's file.
    batch_file: str | None = None


class Kind(NamedTuple):
    called: str
    # What such a model's card has.
    card: Card
    # Most models are of this kind, so one that no worker has loaded yet is worth a try.
    is_usual: bool = False

    def name_in(self, served: Served) -> str:
        known = [name for name, card in served.cards.items() if self.card.items() <= card.items()]
        untried = [name for name, card in served.cards.items() if self.is_usual and "task" not in card]
        return [*known, *untried, PLACEHOLDER][0]

    def note_for(self, served: Served) -> str:
        if (card := served.cards.get(self.name_in(served))) is None:
            return f"Put the name of {self.called} in place of `{PLACEHOLDER}`: none is known that you may use."
        is_known = self.card.items() <= card.items()
        return "" if is_known else f"This needs {self.called}. No worker has loaded this one yet, so it may not be."


_ANY = Kind("a model", {})
_TEXT = Kind("a model that writes text", {"task": "generate"}, is_usual=True)
_CHAT = Kind("a chat model", {"chat": "1"}, is_usual=True)
_VISION = Kind("a chat model with vision", {"chat": "1", "vision": "1"})
_INFILL = Kind("a model that fills in the middle", {"infill": "1"})
_EMBED = Kind("an embedding model", {"task": "embed"})
_RERANK = Kind("a reranking model", {"task": "rerank"})
_HEAR = Kind("a model that transcribes", {"task": "transcribe"})
_SPEAK = Kind("a model that speaks", {"task": "speak"})
_DRAW = Kind("a model that draws", {"task": "draw"})


@dataclass(frozen=True)
class Example:
    # A form's fields, but for its files; or the JSON.
    body: dict[str, Any]
    title: str = "Example"
    note: str = ""
    # By field: the file's name and its contents.
    files: dict[str, tuple[str, bytes]] = field(default_factory=dict)
    # The kind of model that it needs. The name of one is put in its body.
    kind: Kind | None = None

    def for_caller(self, served: Served) -> "Example":
        if not self.kind:
            return self
        body = {"model": self.kind.name_in(served)} | self.body
        return replace(self, body=body, note=self.kind.note_for(served) or self.note)

    def for_openapi(self) -> dict[str, Any]:
        """OpenAPI has no place for a file in an example, so the page reads those from an extension."""
        files = {name: {"name": called, "base64": _base64(data)} for name, (called, data) in self.files.items()}
        optional = {"description": self.note, "x-files": files}
        return {"summary": self.title, "value": self.body, **{name: one for name, one in optional.items() if one}}


def with_examples(document: dict[str, Any], served: Served) -> dict[str, Any]:
    """A copy: the document is shared by all callers."""
    examples, in_paths = _examples(served), _path_examples(served)
    paths = {path: dict(operations) for path, operations in document["paths"].items()}
    for path, operations in paths.items():
        for method, operation in operations.items():
            operations[method] = operation = dict(operation)
            if own := examples.get(f"{method.upper()} {path}"):
                named = {one.title.lower().replace(" ", "_"): one.for_caller(served).for_openapi() for one in own}
                content = {kind: one | {"examples": named} for kind, one in operation["requestBody"]["content"].items()}
                operation["requestBody"] = operation["requestBody"] | {"content": content}
            if value := in_paths.get(path):
                given = operation["parameters"]
                operation["parameters"] = [one | {"example": value} if one["in"] == "path" else one for one in given]
    return document | {"paths": paths}


def _path_examples(served: Served) -> dict[str, str]:
    return {
        "/v1/models/{model}": _ANY.name_in(served),
        "/v1/text-to-speech/{voice}": "alloy",
        **dict.fromkeys(["/v1/admin/models/{name}", "/v1/admin/keys/{key}", "/v1/admin/keys/{key}/rotate"], NAME),
    }


def _examples(served: Served) -> dict[str, list[Example]]:
    return _text() | _media() | _ollama() | _fastchat(served) | _batches(served) | _admin()


_QUESTION = "What is the capital of France?"
_MESSAGES = [{"role": "user", "content": _QUESTION}]
_ASKED = {"messages": _MESSAGES, "max_tokens": 64}
_OPENING = "The capital of France is"
_TEXTS = ["Paris is the capital of France.", "Bread is made from flour."]
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 30}},
    "required": ["city"],
    "additionalProperties": False,
}


def _whole_and_streamed(kind: Kind, body: dict[str, Any]) -> list[Example]:
    return [Example(body, "A whole reply", kind=kind), Example(body | {"stream": True}, "A stream", kind=kind)]


def _text() -> dict[str, list[Example]]:
    schema = {"type": "json_schema", "json_schema": {"name": "capital", "schema": _CITY}}
    weather = {"name": "get_weather", "description": "The weather in a city.", "parameters": _CITY}
    call = {
        "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
        "tools": [{"type": "function", "function": weather}],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
    }
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_base64(samples.picture())}"}}
    look = {"messages": [{"role": "user", "content": [{"type": "text", "text": "What is in this picture?"}, picture]}]}
    before, after = "def add(a, b):\n    ", "\n\nprint(add(1, 2))\n"
    return {
        "POST /v1/chat/completions": [
            *_whole_and_streamed(_CHAT, _ASKED),
            Example(_ASKED | {"response_format": schema}, "JSON that fits a schema", kind=_CHAT),
            Example(_ASKED | call, "A tool call", kind=_CHAT),
            Example(_ASKED | look, "A picture", kind=_VISION),
        ],
        "POST /v1/completions": _whole_and_streamed(_TEXT, {"prompt": _OPENING, "max_tokens": 16}),
        "POST /v1/responses": _whole_and_streamed(_CHAT, {"input": _QUESTION, "max_output_tokens": 64}),
        "POST /v1/responses/compact": [Example({"input": _QUESTION, "max_output_tokens": 128}, kind=_CHAT)],
        "POST /v1/messages": _whole_and_streamed(_CHAT, _ASKED),
        "POST /v1/messages/count_tokens": [Example({"messages": _MESSAGES}, kind=_CHAT)],
        "POST /v1/fim/completions": [Example({"prompt": before, "suffix": after, "max_tokens": 16}, kind=_INFILL)],
        "POST /infill": [Example({"input_prefix": before, "input_suffix": after, "n_predict": 16}, kind=_INFILL)],
        "POST /v1/tokenize": [Example({"prompt": _QUESTION}, kind=_TEXT)],
        "POST /v1/detokenize": [Example({"tokens": [72, 73, 74]}, kind=_TEXT)],
        "POST /v1/embeddings": [Example({"input": _TEXTS}, kind=_EMBED)],
        "POST /v1/rerank": [Example({"query": _QUESTION, "documents": _TEXTS}, kind=_RERANK)],
    }


def _media() -> dict[str, list[Example]]:
    greeting, note = "Good morning. It is a fine day.", "The sample is only a tone, so its text is empty."
    recording = [Example({}, note=note, files={"file": ("tone.wav", samples.tone())}, kind=_HEAR)]
    image, mask = {"image": ("sun.png", samples.picture())}, {"mask": ("mask.png", samples.mask())}
    return {
        "POST /v1/audio/speech": [Example({"input": greeting}, kind=_SPEAK)],
        "POST /tts": [Example({"input": greeting}, kind=_SPEAK)],
        "POST /v1/text-to-speech/{voice}": [Example({"text": greeting}, kind=_SPEAK)],
        "POST /v1/audio/transcriptions": recording,
        "POST /v1/audio/translations": recording,
        "POST /v1/images/generations": [Example({"prompt": "A lighthouse at dawn"}, kind=_DRAW)],
        "POST /v1/images/edits": [Example({"prompt": "An oil painting of a sunny field"}, files=image, kind=_DRAW)],
        "POST /v1/images/inpainting": [Example({"prompt": "A red balloon"}, files=image | mask, kind=_DRAW)],
    }


def _ollama() -> dict[str, list[Example]]:
    short = {"options": {"num_predict": 64}, "stream": False}
    pulled = "This model is here already, so nothing is downloaded. To add one, name it as `hf.co/OWNER/NAME`."
    return {
        "POST /api/chat": _whole_and_streamed(_CHAT, {"messages": _MESSAGES} | short),
        "POST /api/generate": _whole_and_streamed(_TEXT, {"prompt": _QUESTION} | short),
        "POST /api/embed": [Example({"input": _TEXTS}, kind=_EMBED)],
        "POST /api/embeddings": [Example({"prompt": _QUESTION}, kind=_EMBED)],
        "POST /api/show": [Example({}, kind=_ANY)],
        "POST /api/pull": [Example({}, note=pulled, kind=_TEXT)],
        "DELETE /api/delete": [Example({"model": NAME}, note=_after("PUT /v1/admin/models/{name}"))],
    }


def _fastchat(served: Served) -> dict[str, list[Example]]:
    generate = [Example({"prompt": _OPENING, "max_new_tokens": 16}, kind=_TEXT)]
    prompt = {"model": _TEXT.name_in(served), "prompt": _QUESTION, "max_tokens": 64}
    return {
        "POST /worker_generate": generate,
        "POST /worker_generate_stream": generate,
        "POST /worker_get_embeddings": [Example({"input": _TEXTS}, kind=_EMBED)],
        "POST /count_token": [Example({"prompt": _QUESTION}, kind=_TEXT)],
        "POST /api/v1/chat/completions": [Example(_ASKED, kind=_CHAT)],
        "POST /api/v1/token_check": [Example({"prompts": [prompt]}, note=_TEXT.note_for(served))],
        "POST /get_worker_address": [Example({}, kind=_ANY)],
        "POST /model_details": [Example({}, kind=_TEXT)],
        "POST /worker_get_conv_template": [Example({}, kind=_CHAT)],
    }


def _batches(served: Served) -> dict[str, list[Example]]:
    endpoint, body = "/v1/chat/completions", {"model": _CHAT.name_in(served)} | _ASKED
    line = json.dumps({"custom_id": "france", "method": "POST", "url": endpoint, "body": body})
    note = f"{_CHAT.note_for(served)} The sample has one line: `{line}`".lstrip()
    batch = {"input_file_id": served.batch_file or "FILE_ID", "endpoint": endpoint, "completion_window": "24h"}
    return {
        "POST /v1/files": [
            Example({"purpose": "batch"}, note=note, files={"file": (BATCH_FILE, f"{line}\n".encode())})
        ],
        "POST /v1/batches": [Example(batch, note="" if served.batch_file else _after("POST /v1/files"))],
    }


def _admin() -> dict[str, list[Example]]:
    model, key = {"source": "HuggingFaceTB/SmolLM2-135M-Instruct"}, {"requests_per_minute": 60, "expires_at": "1d"}
    with_model, with_key = _after("PUT /v1/admin/models/{name}"), _after("POST /v1/admin/keys")
    return {
        "PUT /v1/admin/models/{name}": [Example(model, note="The fleet's nodes will download this small model.")],
        "PATCH /v1/admin/models/{name}": [Example({"defaults": {"temperature": 0.7}}, note=with_model)],
        "POST /v1/admin/keys": [Example({"name": NAME} | key)],
        "PUT /v1/admin/keys/{key}": [Example(key)],
        "PATCH /v1/admin/keys/{key}": [Example({"tokens_per_day": 200_000}, note=with_key)],
        "POST /v1/admin/keys/{key}/rotate": [Example({"overlap": "12h"}, note=with_key)],
    }


def _after(route: str) -> str:
    return f"This acts on what the example of `{route}` makes, so send that first."


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
