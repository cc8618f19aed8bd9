"""A model's card, as Ollama's lists and `/api/show` describe a model."""

import hashlib
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NotRequired

from typing_extensions import TypedDict

from api.dialects.ollama.common import capabilities, timestamp
from shared.models.facts import Facts
from shared.queue.fleet import WorkerStatus
from shared.queue.job_queue import Card

_OPTION_NAMES = {"repetition_penalty": "repeat_penalty", "max_tokens": "num_predict"}
# Ollama's command line shows a time this far off as "Forever".
_FOR_EVER = datetime(2200, 1, 1, tzinfo=UTC).timestamp()


class OllamaDetails(TypedDict):
    parent_model: str
    """Always empty."""
    format: str
    """That of its files, such as `safetensors` or `gguf`."""
    family: str
    """Its architecture."""
    families: list[str]
    """The same, as a list."""
    parameter_size: str
    """How many parameters it has, such as `7.6B`."""
    quantization_level: str
    """How its weights are stored, such as `Q4_K_M`."""
    context_length: NotRequired[int]
    """The most tokens that its context holds."""
    embedding_length: NotRequired[int]
    """The width of its hidden state or its vectors."""


class _Named(TypedDict):
    name: str
    """Its name, with a tag."""
    model: str
    """The same."""
    size: int
    """Its weights, in bytes."""
    digest: str
    """A hash that all the names of one model share."""
    details: OllamaDetails
    """Its architecture, size and quantisation. What is not known is empty."""


class OllamaModel(_Named):
    modified_at: str
    """When it became known."""
    capabilities: list[str]
    """What it can do, such as `completion`, `tools` or `vision`."""


class OllamaRunningModel(_Named):
    expires_at: str
    """When it will be unloaded, unless it is used."""
    size_vram: int
    """Its weights in bytes if it runs on a GPU, and otherwise 0."""
    context_length: int
    """The most tokens that its context holds."""


class OllamaShownModel(TypedDict):
    details: OllamaDetails
    """Its architecture, size and quantisation. What is not known is empty."""
    model_info: dict[str, Any]
    """Its architecture and sizes, under the names that GGUF gives them."""
    capabilities: list[str]
    """What it can do, such as `completion`, `tools` or `vision`."""
    template: str
    """A stand-in that names the variables that the model takes. It is not the model's own template."""
    parameters: str
    """Its defaults, one on each line."""
    system: str
    """Its system prompt."""
    modelfile: str
    """Its name and defaults, as a Modelfile."""
    modified_at: str
    """When it became known."""


class Description:
    """What the card lacks is left empty, as one model that cannot be shown would cost some clients their whole list."""

    def __init__(self, name: str, card: Card) -> None:
        self._name, self._card, self._facts = name, card, Facts.of(card) or Facts()
        # Clients find the context under the family's name, so there has to be one.
        self._family = self._facts.family or "unknown"
        self._context = int(card.get("context_length", 0))
        self._capabilities = [capability for capability, has in capabilities(card).items() if has]
        self._modified_at = timestamp(int(card.get("created", 0)))

    def listed(self) -> OllamaModel:
        return {**self._named(), "modified_at": self._modified_at, "capabilities": self._capabilities}

    def running(self, workers: list[WorkerStatus], stops_at: float) -> OllamaRunningModel:
        is_on_gpu = any(worker.device not in (None, "cpu", "remote") for worker in workers)
        return {
            **self._named(),
            "expires_at": timestamp(min(stops_at, _FOR_EVER)),
            "size_vram": self._facts.weight_bytes if is_on_gpu else 0,
            "context_length": self._context,
        }

    def shown(self) -> OllamaShownModel:
        info = {
            "general.architecture": self._family,
            "general.parameter_count": self._facts.parameters,
            f"{self._family}.context_length": self._context,
            f"{self._family}.embedding_length": self._facts.embedding_length,
            f"{self._family}.vocab_size": int(self._card.get("vocab_size", 0)),
        }
        parameters = list(self._parameters())
        return {
            "details": self._details(),
            "model_info": {name: value for name, value in info.items() if value},
            "capabilities": self._capabilities,
            "template": self._template(),
            "parameters": "\n".join(f"{name:30} {value}" for name, value in parameters),
            "system": self._facts.system_prompt,
            "modelfile": f"FROM {self._name}\n" + "".join(f"PARAMETER {name} {value}\n" for name, value in parameters),
            "modified_at": self._modified_at,
        }

    def _named(self) -> _Named:
        # Names of one model share a digest, as its fingerprint covers its weights and its template.
        identity = self._card.get("measured_on") or self._card.get("base") or self._name
        return {
            "name": self._name,
            "model": self._name,
            "size": self._facts.weight_bytes,
            "digest": hashlib.sha256(f"{identity} {self._card.get('adapter', '')}".encode()).hexdigest(),
            "details": self._details(),
        }

    def _details(self) -> OllamaDetails:
        facts = self._facts
        details: OllamaDetails = {
            "parent_model": "",
            "format": facts.format,
            "family": self._family,
            "families": [self._family],
            "parameter_size": _abbreviated(facts.parameters),
            "quantization_level": facts.quantization,
        }
        if self._context:
            details["context_length"] = self._context
        if facts.embedding_length:
            details["embedding_length"] = facts.embedding_length
        return details

    def _parameters(self) -> Iterator[tuple[str, str]]:
        for name, value in (({"num_ctx": self._context} if self._context else {}) | self._facts.defaults).items():
            for one in value if isinstance(value, list) else [value]:
                yield _OPTION_NAMES.get(name, name), json.dumps(one, ensure_ascii=False)

    def _template(self) -> str:
        """Clients search this for the names of Go's variables, to learn what a model takes."""
        chats, has = self._card.get("chat") == "1", self._capabilities.__contains__
        takes = {"Prompt": True, "System": chats, "Messages": chats, "Tools": has("tools"), "Suffix": has("insert")}
        variables = " ".join(f"{{{{ .{name} }}}}" for name, is_taken in takes.items() if is_taken)
        return f"{{{{/* Baton applies the model's own template, which takes these. */}}}}{variables}"


def _abbreviated(count: int) -> str:
    for unit, size in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return str(count or "")
