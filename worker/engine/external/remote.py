"""vLLM and SGLang servers, which the user runs."""

import time
from collections.abc import AsyncIterator
from typing import Any

import httpx

from shared.errors import FatalError, brief
from worker.engine.external.server import Server, events, seed_of
from worker.engine.protocol import EngineInfo, Output, Report, Request, Sampling, Score


class Remote(Server):
    name: str
    lacks: frozenset[str]

    def __init__(self, address: dict[str, Any], card: dict[str, Any]) -> None:
        self.address, self._model, self.context_length = address, card["id"], int(card["max_model_len"])
        self.label = f"The {self.name} server"

    def describe(self, vocab_size: int, max_model_len: int | None) -> EngineInfo:
        if max_model_len and max_model_len > self.context_length:
            raise FatalError(f"--max-model-len is {max_model_len}, but the server takes {self.context_length} tokens.")
        context_length = max_model_len or self.context_length
        return EngineInfo("external", self.name, "remote", "unknown", context_length, vocab_size, lacks=self.lacks)


class Vllm(Remote):
    name, lacks = "vLLM", frozenset({"score_prompt", "constraint"})

    async def generate(self, http: httpx.AsyncClient, request: Request) -> AsyncIterator[Output]:
        prompt = request.prompt + request.output
        body = _sampling(request.sampling) | {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": self.context_length - len(prompt),
            "seed": seed_of(request),
            "logprobs": request.logprobs,
            "cache_salt": request.salt or None,
            "stream": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        async for event in events(http, "/v1/completions", body):
            for choice in event["choices"]:
                if choice.get("token_ids") is None and choice["text"]:
                    raise RuntimeError("it returns no token ids, which needs vLLM 0.10.2 or newer")
                if choice.get("token_ids"):
                    yield Output(request.id, choice["token_ids"], _scores(choice["logprobs"], request.logprobs or 0))


class Sglang(Remote):
    name, lacks = "SGLang", frozenset({"logprobs", "score_prompt", "constraint"})

    def __init__(self, address: dict[str, Any], card: dict[str, Any]) -> None:
        super().__init__(address, card)
        self.context_length -= 8  # It keeps a few positions for itself.

    async def generate(self, http: httpx.AsyncClient, request: Request) -> AsyncIterator[Output]:
        prompt, seen = request.prompt + request.output, 0
        limits = {"max_new_tokens": self.context_length - len(prompt), "sampling_seed": seed_of(request)}
        body = {"input_ids": prompt, "sampling_params": _sampling(request.sampling) | limits, "stream": True}
        async for event in events(http, "/generate", body | ({"extra_key": request.salt} if request.salt else {})):
            # An event holds all the ids so far, or only the new ones, as the server was started.
            if (count := event["meta_info"]["completion_tokens"] - seen) > 0:
                seen += count
                yield Output(request.id, event["output_ids"][-count:])


_BY_OWNER: dict[str, type[Vllm | Sglang]] = {"vllm": Vllm, "sglang": Sglang}


def connect(url: str, api_key: str | None, names: set[str], report: Report) -> Remote:
    """Waits for the server, which may start after its worker. `names` are what it might call the model."""
    address: dict[str, Any] = {"base_url": url, "headers": {"authorization": f"Bearer {api_key}"} if api_key else {}}
    with httpx.Client(**address) as http:
        while True:
            try:
                response = http.get("/v1/models")
                if not response.is_server_error:
                    break
            except httpx.TransportError as error:
                report(f"waiting for the server at --engine-url ({brief(error)})")
            time.sleep(0.25)
    if response.status_code in (401, 403):
        raise FatalError("The server at --engine-url wants an API key; give it as BATON_ENGINE_API_KEY.")
    try:
        cards = response.json()["data"]
        card = next((card for card in cards if card["id"] in names), cards[0])
        return _BY_OWNER[card["owned_by"]](address, card)
    except (ValueError, LookupError, TypeError):
        raise FatalError("The server at --engine-url is neither vLLM nor SGLang, going by its /v1/models.") from None


def _sampling(sampling: Sampling) -> dict[str, Any]:
    """Every value is given, so that the server's own defaults play no part. The worker says when a reply ends."""
    return vars(sampling) | {
        "temperature": sampling.temperature if sampling.top_p else 0,
        "top_p": sampling.top_p or 1,
        "top_k": sampling.top_k or -1,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
        "ignore_eos": True,
    }


def _scores(logprobs: dict[str, Any] | None, count: int) -> list[Score]:
    scores = []
    for own, top in zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True) if logprobs else ():
        ranked = sorted(top.items(), key=lambda pair: -pair[1])[:count]
        scores.append(Score(own, [(int(name.removeprefix("token_id:")), value) for name, value in ranked]))
    return scores
