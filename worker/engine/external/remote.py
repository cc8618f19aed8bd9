"""vLLM and SGLang servers, which the user runs."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpx

from shared.errors import FatalError, brief
from worker.engine.external.server import Server, StatusError, checked, events, seed_of
from worker.engine.protocol import EngineInfo, Output, Report, Request, Sampling, SamplingLimit, Score

logger = logging.getLogger(__name__)

# SGLang reserves cache for every token that a request with `ignore_eos` asks for.
_SEGMENT_TOKENS = 256
# SGLang's own health check gives up after 20 s.
_START_TIMEOUT = 30


class Remote(Server):
    name: str
    lacks: frozenset[str]
    sampling_limits: tuple[SamplingLimit, ...] = (
        SamplingLimit("repetition_window", -1, "counts every token for its penalties, so repeat_last_n must be -1"),
    )
    # How long its health check takes when all is well.
    check_seconds = 0.0

    def __init__(self, address: dict[str, Any], card: dict[str, Any]) -> None:
        self.address, self._model, self.context_length = address, card["id"], int(card["max_model_len"])
        self.label = f"The {self.name} server"

    def inspect(self, http: httpx.Client) -> None:
        """Learn the limits that depend on how the server was started."""

    def describe(self, vocab_size: int, max_model_len: int | None) -> EngineInfo:
        if max_model_len and max_model_len > self.context_length:
            raise FatalError(f"--max-model-len is {max_model_len}, but the server takes {self.context_length} tokens.")
        return EngineInfo(
            "external",
            self.name,
            "remote",
            "unknown",
            max_model_len or self.context_length,
            vocab_size,
            lacks=self.lacks,
            sampling_limits=self.sampling_limits,
        )

    def _tokens_left(self, request: Request) -> int:
        room = self.context_length - len(request.prompt)
        limit = room if request.max_tokens is None else min(room, request.max_tokens)
        return max(limit - len(request.output), 1)


class Vllm(Remote):
    name, lacks = "vLLM", frozenset({"score_prompt", "constraint"})

    def inspect(self, http: httpx.Client) -> None:
        """With speculative decoding vLLM refuses min_p and logit_bias. The only way to find out is to try them."""
        for name, value in {"min_p": 0.5, "logit_bias": {"0": 1}}.items():
            body = {"model": self._model, "prompt": [0], "max_tokens": 1, "temperature": 1, "min_p": 0, name: value}
            try:
                with suppress(httpx.TransportError):  # A refusal comes at once, but a token may wait in its queue.
                    checked(http.post("/v1/completions", json=body, timeout=5))
            except StatusError as error:
                if error.is_refusal and name in error.message:
                    self.sampling_limits += (SamplingLimit(name, 0, f"refuses it: {error.message.rstrip('.')}"),)

    async def generate(self, http: httpx.AsyncClient, request: Request) -> AsyncIterator[Output]:
        body = _sampling(request.sampling) | {
            "model": self._model,
            "prompt": request.prompt + request.output,
            "max_tokens": self._tokens_left(request),
            "logprobs": request.logprobs,
            "cache_salt": request.salt or None,
            "stream": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        # Send a seed only if one was asked for: any seed makes vLLM use its slower sampler for the whole batch.
        if request.is_seeded and not request.sampling.is_greedy:
            body["seed"] = seed_of(request)
        async for event in events(http, "/v1/completions", body):
            for choice in event["choices"]:
                if choice.get("token_ids") is None and choice["text"]:
                    raise RuntimeError("it returns no token ids, which needs vLLM 0.10.2 or newer")
                if choice.get("token_ids"):
                    yield Output(request.id, choice["token_ids"], _scores(choice["logprobs"], request.logprobs or 0))


class Sglang(Remote):
    name, lacks = "SGLang", frozenset({"logprobs", "score_prompt", "constraint"})
    sampling_limits = (*Remote.sampling_limits, SamplingLimit("repetition_penalty", 2, "takes at most 2"))
    # It generates a token, and looks for it once a second.
    check_seconds = 1.0

    def __init__(self, address: dict[str, Any], card: dict[str, Any]) -> None:
        super().__init__(address, card)
        self.context_length -= 8  # It keeps a few positions for itself.
        self._is_deterministic = False

    def inspect(self, http: httpx.Client) -> None:
        info = self._read_server_info(http)
        if longest := info.get("max_req_input_len"):
            self.context_length = min(self.context_length, longest)
        if pool := info.get("max_total_num_tokens"):  # It rounds a prompt up to whole pages, and keeps one spare.
            self.context_length = min(self.context_length, pool - 2 * (info.get("page_size") or 1))
        self._is_deterministic = bool(info.get("enable_deterministic_inference"))
        if info.get("incremental_streaming_output") is False:
            logger.warning(
                "SGLang repeats the whole reply with each token, which is slow for long replies with a penalty. "
                "Start it with --incremental-streaming-output."
            )

    async def generate(self, http: httpx.AsyncClient, request: Request) -> AsyncIterator[Output]:
        body = {"input_ids": request.prompt + request.output, "sampling_params": self._params(request), "stream": True}
        seen = 0
        async for event in events(http, "/generate", body | ({"extra_key": request.salt} if request.salt else {})):
            ids, meta = event.get("output_ids", []), event["meta_info"]
            # Its scheduler's errors come as the reason for finishing, perhaps beside a token that means nothing.
            if (reason := meta.get("finish_reason")) and reason["type"] == "abort":
                raise StatusError(reason.get("status_code") or 500, reason.get("message") or "it aborted the request")
            if (total := meta["completion_tokens"]) > seen:
                # An event holds all the ids so far, or only the new ones, as the server was started.
                yield Output(request.id, ids[seen:total] if len(ids) >= total else ids[seen - total :])
                seen = total

    def _read_server_info(self, http: httpx.Client) -> dict[str, Any]:
        """Older versions have only the second route, and a proxy may hide both."""
        for route in ("/server_info", "/get_server_info"):
            with suppress(httpx.TransportError, StatusError, ValueError):
                return dict(checked(http.get(route)).json())
        return {}

    def _params(self, request: Request) -> dict[str, Any]:
        sampling, left = request.sampling, self._tokens_left(request)
        params = _sampling(sampling)
        if sampling.is_penalized:
            # Its penalties count only what one request has generated, so each segment would start them afresh. A
            # request that may stop at an end token reserves only an estimate, and can ask for the whole reply.
            params |= {"max_new_tokens": left, "ignore_eos": False}
        else:
            params["max_new_tokens"] = min(left, _SEGMENT_TOKENS)
        # A seed slows its sampler too. But in deterministic mode, requests without one all share the same.
        if (request.is_seeded or self._is_deterministic) and not sampling.is_greedy:
            params["sampling_seed"] = seed_of(request, is_positional=True)
        return params


_BY_OWNER: dict[str, type[Vllm | Sglang]] = {"vllm": Vllm, "sglang": Sglang}


def connect(url: str, api_key: str | None, names: set[str], report: Report) -> Remote:
    """Waits for the server, which may start after its worker. `names` are what it might call the model."""
    address: dict[str, Any] = {"base_url": url, "headers": {"authorization": f"Bearer {api_key}"} if api_key else {}}
    with httpx.Client(**address, timeout=_START_TIMEOUT) as http:
        server = _identify(_get_when_up(http, "/v1/models", report), address, names)
        _get_when_up(http, "/health", report)  # SGLang lists its model while it is still warming up.
        server.inspect(http)
    return server


def _get_when_up(http: httpx.Client, route: str, report: Report) -> httpx.Response:
    while True:
        try:
            if not (response := http.get(route)).is_server_error:
                return response
            report(f"waiting for the server at --engine-url (status {response.status_code} from {route})")
        except httpx.TransportError as error:
            report(f"waiting for the server at --engine-url ({brief(error)})")
        time.sleep(0.25)


def _identify(models: httpx.Response, address: dict[str, Any], names: set[str]) -> Remote:
    if models.status_code in (401, 403):
        raise FatalError("The server at --engine-url wants an API key; give it as BATON_ENGINE_API_KEY.")
    try:
        cards = models.json()["data"]
        card = next((card for card in cards if card["id"] in names), cards[0])
        return _BY_OWNER[card["owned_by"]](address, card)
    except (ValueError, LookupError, TypeError):
        raise FatalError("The server at --engine-url is neither vLLM nor SGLang, going by its /v1/models.") from None


def _sampling(sampling: Sampling) -> dict[str, Any]:
    """Every value is given, so that the server's own defaults play no part. The worker says when a reply ends."""
    return {name: value for name, value in vars(sampling).items() if name != "repetition_window"} | {
        "temperature": 0 if sampling.is_greedy else sampling.temperature,
        "top_p": sampling.top_p or 1,
        "top_k": sampling.top_k or -1,
        # With speculative decoding, vLLM refuses even a bias of 0.
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items() if bias} or None,
        "ignore_eos": True,
    }


def _scores(logprobs: dict[str, Any] | None, count: int) -> list[Score]:
    scores = []
    for own, top in zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True) if logprobs else ():
        ranked = sorted(top.items(), key=lambda pair: -pair[1])[:count]
        scores.append(Score(own, [(int(name.removeprefix("token_id:")), value) for name, value in ranked]))
    return scores
