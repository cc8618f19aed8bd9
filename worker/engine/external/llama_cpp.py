"""A GGUF file on llama.cpp's server."""

import codecs
import logging
import shlex
import time
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from transformers.integrations.gguf.reader import read_gguf_metadata

from shared.errors import Code, FatalError, RequestError, brief
from worker.engine.external.llama_build import LlamaBuild
from worker.engine.external.llama_images import PLACEHOLDER, ImagePrompt
from worker.engine.external.llama_memory import MARGIN, find_gpus, size_cache
from worker.engine.external.llama_process import LlamaProcess
from worker.engine.external.server import LONGEST_SILENCE, Server, StatusError, checked, events, seed_of
from worker.engine.options import EngineOptions
from worker.engine.protocol import EngineInfo, Output, Report, Request

logger = logging.getLogger(__name__)

_FILE_TYPES = {0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S"}
_FILE_TYPES |= {12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K"}
_FILE_TYPES |= {32: "BF16", 38: "MXFP4"}


class ProjectorError(FatalError):
    """The model may still load without its projector."""


class Pieces:
    """llama-server sends no id for a token that ends inside a character. This recovers such ids from the text."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        """`pieces` holds each token's bytes, in the order of their ids."""
        self._bytes = list(pieces)
        self._ids = {piece: token for token, piece in enumerate(self._bytes)}

    def text_of(self, tokens: list[int]) -> str:
        return b"".join(self._bytes[token] for token in tokens).decode(errors="replace")

    def ends_inside_character(self, tokens: list[int]) -> bool:
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(b"".join(self._bytes[token] for token in tokens[-3:]))
        return bool(decoder.getstate()[0])

    def recover(self, text: str, last: int, count: int) -> list[int]:
        """`count` tokens that spell `text`, ending with `last`. If the model wrote broken UTF-8, which the server has
        replaced, there may be none; then the fewest that spell it."""
        content, ending = text.encode(), self._bytes[last]
        if content.endswith(ending) and (ids := self._spellings(content[: len(content) - len(ending)]).get(count - 1)):
            return [*ids, last]
        spellings = self._spellings(content)
        return spellings[min(spellings)] if spellings else [last]

    def _spellings(self, content: bytes) -> dict[int, list[int]]:
        """One for each possible number of tokens."""
        up_to: list[dict[int, list[int]]] = [{0: []}, *({} for _ in content)]
        for end in range(1, len(content) + 1):
            for start in range(max(end - 64, 0), end):
                if (token := self._ids.get(content[start:end])) is not None:
                    for count, ids in up_to[start].items():
                        up_to[end].setdefault(count + 1, [*ids, token])
        return up_to[-1]


class LlamaCpp(Server):
    label = "llama-server"

    def __init__(
        self, build: LlamaBuild, shards: list[Path], projector: Path | None, options: EngineOptions, report: Report
    ) -> None:
        """Returns once the model is loaded."""
        facts = _read_facts(shards[0])
        gpus = find_gpus(build.program, options)
        names = [gpu.name for gpu in gpus]
        size = sum(file.stat().st_size for file in (*shards, projector) if file)
        # Measuring an image takes a slot, and should not have to wait for a reply to end.
        spare = 1 if projector else 0
        context, capacity = size_cache(facts, size, options, gpus, spare_slots=spare)
        slots = capacity + spare
        arguments = ["--model", str(shards[0]), "--parallel", str(slots), "--ctx-size", str(context * slots)]
        arguments += ["--device", ",".join(names) or "none", "--threads", str(options.threads or -1)]
        if projector:
            arguments += ["--mmproj", str(projector), *([] if gpus else ["--no-mmproj-offload"])]
        given = shlex.split(options.llama_arguments or "")
        if not gpus:
            arguments += build.cpu_arguments(given)
        report("starting llama-server")
        if build.fallback:
            logger.warning("%s", build.fallback)
        self._process = LlamaProcess(build, [*arguments, "--no-webui", "--cache-ram", "0", *given])
        self.address = {"base_url": "http://llama-server"}
        self._http = httpx.Client(**self.address, transport=httpx.HTTPTransport(uds=self._process.socket), timeout=60)
        try:
            self._wait_until_loaded()
        except FatalError:
            self.close()
            if projector and (problem := self._problem_with_projector(shards[0])):
                raise ProjectorError(f"{projector} {problem}.") from None
            raise
        properties = self._http.get("/props").json()
        self._slot_size = granted = properties["default_generation_settings"]["n_ctx"]
        # A projector may be for sound alone.
        self.has_vision = bool(projector and properties.get("modalities", {}).get("vision"))
        self._marker = properties.get("media_marker", PLACEHOLDER)
        self.info = EngineInfo(
            "external",
            "llama.cpp",
            "+".join(names).lower() or "cpu",
            _FILE_TYPES.get(facts.get("general.file_type", -1), "GGUF"),
            min(context, granted) - MARGIN,
            facts["tokenizer.ggml.tokens"],
            capacity=capacity,
            # It sends none for a token that is part of a character.
            lacks=frozenset({"logprobs", "score_prompt"}),
            fallback="" if gpus else build.fallback,
        )
        self._salts: set[str] = set()
        self.pieces = Pieces([])  # Its caller reads the vocabulary.

    @property
    def death(self) -> str | None:
        return self._process.death

    def transport(self) -> httpx.AsyncBaseTransport:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.AsyncHTTPTransport(uds=self._process.socket, limits=limits)

    def close(self) -> None:
        self._process.close()

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._ask("/tokenize", content=text, add_special=add_special_tokens)["tokens"])

    def end_tokens(self) -> frozenset[int]:
        """llama.cpp's end tokens. With `ignore_eos` it bans them all by a logit bias, which its reply lists."""
        settings = self._ask("/completion", prompt=[0], n_predict=1, ignore_eos=True)["generation_settings"]
        return frozenset(entry["token"] for entry in settings["logit_bias"])

    def measure(self, image: str) -> int:
        """The tokens that an image takes. Not every build has a route for that, but all of them refuse a prompt that
        is too long before they embed it, and say how long it is."""
        padding = "\n" + " a1" * self._slot_size
        body = {"prompt": ImagePrompt(PLACEHOLDER, [image]).as_json(self._marker, padding), "n_predict": 1}
        reply = self._post("/completion", body, LONGEST_SILENCE)
        if not (length := reply.json().get("error", {}).get("n_prompt_tokens")):
            message = f"llama-server cannot read an image of this size: {StatusError.of(reply.json()).message}."
            raise RequestError(Code.INVALID_REQUEST, message, "messages")
        return int(length) - len(self.tokenize("", True)) - len(self.tokenize(padding, False))

    def can_continue(self, output: list[int]) -> bool:
        """Some builds fail a reply that does not begin with a whole character."""
        return not self.pieces.ends_inside_character(output)

    async def pick(self, http: httpx.AsyncClient, request: Request, allowed: bytes) -> Output:
        is_allowed = np.frombuffer(allowed, np.uint8, self.info.vocab_size) != 0
        if not self.can_continue(request.output):
            return Output(request.id, [int(is_allowed.argmax())])
        body, given = self._body(request), request.sampling.logit_bias
        # Whichever list is the shorter.
        if is_allowed.mean() < 0.5:
            body["logit_bias"] = [(token, 500 + given.get(token, 0)) for token in np.flatnonzero(is_allowed).tolist()]
        else:
            body["logit_bias"] += [(token, False) for token in np.flatnonzero(~is_allowed).tolist()]
        # Use a new seed. The one that drew the forbidden token would bias this draw in the same direction.
        body |= {"n_predict": 1, "return_tokens": True, "seed": body["seed"] ^ 1}
        reply = checked(await http.post("/completion", json=body)).json()
        return Output(request.id, reply["tokens"][:1])

    async def generate(self, http: httpx.AsyncClient, request: Request) -> AsyncIterator[Output]:
        body, seen, cached = self._body(request) | {"stream": True, "return_progress": True}, 0, 0
        try:
            async for event in events(http, "/completion", body):
                if progress := event.get("prompt_progress"):
                    cached = min(progress["cache"], len(request.prompt))
                elif not event["stop"] and (tokens := event["tokens"]):
                    if (count := event["tokens_predicted"] - seen) > len(tokens):
                        tokens = self.pieces.recover(event["content"], tokens[-1], count)
                    seen = event["tokens_predicted"]
                    yield Output(request.id, tokens, cached_tokens=cached)
        except RuntimeError as error:
            if "Failed to parse input" not in str(error):
                raise
            # The model wrote broken UTF-8, at which some builds give up. Others would show it as this.
            yield Output(request.id, self.pieces.recover("\ufffd", 0, 1))

    def _body(self, request: Request) -> dict[str, Any]:
        sampling, longest = request.sampling, self.info.context_length
        self._salts.add(request.salt)
        return {name: value for name, value in vars(sampling).items() if name != "repetition_window"} | {
            "prompt": self._prompt(request),
            # llama.cpp has no cache salts, so once it has seen two, a new reply may not use its prompt cache.
            "cache_prompt": len(self._salts) == 1 or bool(request.output),
            "seed": seed_of(request),
            "temperature": sampling.temperature if sampling.top_p else 0,
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": longest if sampling.repetition_window < 0 else min(sampling.repetition_window, longest),
            "logit_bias": list(sampling.logit_bias.items()),
        }

    def _prompt(self, request: Request) -> list[int] | dict[str, Any]:
        if not request.images:
            return request.prompt + request.output
        # It takes no ids beside images, so it tokenises the reply so far again.
        prompt: ImagePrompt = request.images.inputs["prompt"]
        return prompt.as_json(self._marker, self.pieces.text_of(request.output))

    def _ask(self, route: str, **body: Any) -> Any:
        return self._post(route, body, 60).raise_for_status().json()

    def _post(self, route: str, body: dict[str, Any], timeout: float) -> httpx.Response:
        try:
            # The server closes a connection that has idled, and may do so just as it is used again.
            return self._http.post(route, json=body, headers={"connection": "close"}, timeout=timeout)
        except httpx.TransportError as error:
            raise FatalError(f"{self.death or f'llama-server does not answer: {brief(error)}'}.") from None

    def _problem_with_projector(self, model: Path) -> str | None:
        if self._process.has_logged("mismatch between text model"):
            return f"is the projector of another model than {model.name}"
        if self._process.has_logged("failed to load multimodal model"):
            return "is damaged, or is not a projector that this llama-server knows"
        return None

    def _wait_until_loaded(self) -> None:
        while not (death := self.death):
            try:
                if self._http.get("/health").is_success:
                    return
            except httpx.TransportError:
                pass
            time.sleep(0.05)
        raise FatalError(f"{death}.")


def _read_facts(file: Path) -> dict[str, Any]:
    """The file's metadata, without the architecture's prefix (such as `llama.`) on the names."""
    try:
        metadata, _ = read_gguf_metadata(str(file))
    except Exception as error:
        raise FatalError(f"{file} is cut short or damaged ({brief(error)}); fetch it again.") from None
    facts = {name.removeprefix(f"{metadata['general.architecture']}."): value for name, value in metadata.items()}
    if facts["general.architecture"] == "clip":
        raise FatalError(f"{file} is a projector; serve the model's own file, which finds it if they lie together.")
    if "pooling_type" in facts or "context_length" not in facts:
        raise FatalError(f"{file} is not a model that generates text; for embeddings, serve the original checkpoint.")
    return facts
