"""Every setting, once. A field gives the flag, the BATON_* variable, the .env line and its row in docs/settings.md."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import platformdirs
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    IPvAnyAddress,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from shared.redis.names import MODEL_NAME, MODEL_NAME_RULE

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_OTHER_WORDS = {"warn": "warning", "fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


def cache_dir() -> Path:
    """Where fetched programs and compiled kernels are kept."""
    return platformdirs.user_cache_path("baton")


def _split(given: object) -> list[str]:
    items = given if isinstance(given, list | tuple) else [] if given is None else [given]
    parts = (part.strip() for one in items for part in str(one).split(","))
    return [part for part in parts if part]


def _is_a_model_name(name: str) -> str:
    if not MODEL_NAME.fullmatch(name):
        raise ValueError(f"a name must be {MODEL_NAME_RULE}")
    return name


ModelName = Annotated[str, AfterValidator(_is_a_model_name)]
# Given with commas between, or as a flag that is repeated.
Words = Annotated[list[str], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="BATON_",
        env_ignore_empty=True,
        extra="ignore",  # One .env serves every command, and other programs too.
        allow_inf_nan=False,
    )

    @classmethod
    def only(cls, values: Mapping[str, Any]) -> Self:
        """These and the defaults, whatever this process's variables say."""
        complete: dict[str, Any] = {name: field.default for name, field in cls.model_fields.items()} | dict(values)
        return cls(**complete)

    @field_validator("*", mode="before")
    @classmethod
    def _take_as_meant(cls, given: Any, info: ValidationInfo) -> Any:
        """A word from a fixed list may be in any case, and neither it nor a switch minds spaces around it."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        is_word = any(get_origin(kind) is Literal or kind is bool for kind in (annotation, *get_args(annotation)))
        if isinstance(given, str) and (is_word or info.field_name in ("device", "engine")):
            word = given.strip().lower()
            return _OTHER_WORDS.get(word, word)
        return given


class RedisSettings(Settings):
    redis_url: str = Field(
        "redis://127.0.0.1:6379", description="A Redis or Valkey server, a Sentinel group or a Cluster."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="debug, info, warning or error."
    )
    log_format: Literal["text", "json"] = Field("text", description="text, or json for one object a line.")


class ModelsSettings(Settings):
    models_dir: Path | None = Field(None, description="A folder of model files, in YAML. It is watched for changes.")


class RequestSettings(RedisSettings, ModelsSettings):
    """For a request over HTTP, and for a line of a batch."""

    max_body_bytes: int = Field(32 * 2**20, ge=1, description="The largest request body.")
    max_image_bytes: int = Field(20 * 2**20, ge=1, description="The most that a request's image files may add up to.")
    image_hosts: Words = Field(
        [], description="Hosts that image URLs may point to, as HOST, HOST:PORT or *.DOMAIN. By default, none."
    )
    response_ttl: float = Field(3600, gt=0, description="Seconds that a response is kept for previous_response_id.")


class BatchSettings(RequestSettings):
    rq_url: str | None = Field(None, description="A Redis server for rq, needed when --redis-url is a Cluster.")
    batch_concurrency: int = Field(64, ge=1, description="The lines of a batch that may be queued or running at once.")


class GatewaySettings(RequestSettings):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    auth: bool = Field(False, description="Every route but the health checks and the page needs an API key.")
    api_keys: Words = Field([], description="Keys without limits, beside those of `baton keys`. It implies --auth.")
    model_sources: Words = Field(
        ["*"],
        description="Where a model that is added over HTTP may come from: patterns of hub ids such as Qwen/*, and "
        "folders such as /models.",
    )
    tls_cert: FilePath | None = Field(
        None, description="A certificate chain in PEM. With it, the gateway speaks HTTPS."
    )
    tls_key: FilePath | None = Field(None, description="Its private key, if that is in a file of its own.")
    cors_origins: Words = Field([], description="The origins whose pages may call the gateway, or *. By default, none.")
    cors_methods: Words = Field([], description="The methods that they may use. By default, all.")
    cors_headers: Words = Field([], description="The headers that they may send. By default, all.")
    cors_credentials: bool = Field(False, description="Let them send cookies and HTTP authentication.")
    max_inflight_bytes: int = Field(
        160 * 2**20, ge=2, description="The bytes of request bodies held at once. Past it, a request waits its turn."
    )
    header_timeout: float = Field(30, gt=0, description="Seconds that a client has to send a request's headers.")
    body_timeout: float = Field(30, gt=0, description="Seconds that a client has to send each 16 KiB of a body.")
    keep_alive_timeout: float = Field(
        75, gt=0, description="Seconds that an idle connection stays open. Make it longer than a load balancer's."
    )
    max_queue: int = Field(1000, ge=1, description="Jobs that may wait for each model before requests get 429.")
    queue_timeout: float = Field(
        300, gt=0, description="Seconds that a job may go without a worker, or without Redis, before it fails."
    )
    job_ttl: float = Field(15, ge=0.5, description="Seconds after a gateway's death at which its jobs lapse.")
    resume_grace: float = Field(
        60, gt=0, description="Seconds that a job with an Idempotency-Key runs on after its client has left."
    )
    result_ttl: float = Field(
        3600,
        gt=0,
        description="Seconds that the result of an asynchronous or Idempotency-Key job is kept, and "
        "that a picture's URL works.",
    )
    max_audio_bytes: int = Field(100 * 2**20, ge=1, description="The largest recording that may be sent to transcribe.")
    max_file_bytes: int = Field(100 * 2**20, ge=1, description="The largest file that may be uploaded.")
    max_stored_bytes: int = Field(500 * 2**20, ge=1, description="The most that one key's files may add up to.")
    file_ttl: int = Field(7 * 24 * 3600, ge=1, description="Seconds that files, and batches that have ended, are kept.")
    shutdown_grace: float = Field(5, ge=0, description="Seconds that a stopping gateway gives its open replies.")

    @property
    def checks_keys(self) -> bool:
        return self.auth or bool(self.api_keys)


class PullSettings(Settings):
    revision: str | None = Field(None, description="A branch, tag or commit of the model on the hub.")
    trust_remote_code: bool = Field(False, description="Fetch and run Python code that comes with the checkpoint.")


class WorkerSettings(RedisSettings, ModelsSettings, PullSettings):
    name: ModelName | None = Field(
        None, description="The name to serve under, in place of the hub id or the folder's name."
    )
    aliases: Annotated[list[ModelName], NoDecode, BeforeValidator(_split)] = Field(
        [], description="Other names to serve it under."
    )
    task: Literal["auto", "generate", "embed", "rerank"] = Field(
        "auto", description="generate, embed or rerank. auto goes by the checkpoint."
    )
    chat_template: str | None = Field(None, description="A Jinja template, or its file, in place of the model's own.")
    trust_control_tokens: bool = Field(
        False, description="Read a control token in a message, such as <|im_end|>, as that token and not as text."
    )
    truncate: bool = Field(False, description="Cut a text to embed or rerank that is too long, in place of a 400.")
    normalize_scores: bool = Field(False, description="Give a reranker's scores from 0 to 1, not on its own scale.")
    lora: Words = Field([], description="A LoRA adapter to serve beside the model, as NAME=PATH. It may be repeated.")
    engine: str = Field(
        "auto",
        description="batching, stock, or for a GGUF file llama.cpp. auto takes batching where it can.",
    )
    path: Literal["auto", "fused", "packed", "triton", "triton-attention", "eager"] = Field(
        "auto",
        description="fused, packed, triton, triton-attention or eager: how the engine runs the model. "
        "With any but auto, falling back is an error.",
    )
    engine_url: str | None = Field(None, description="A vLLM or SGLang server that runs the model for this worker.")
    engine_api_key: str | None = Field(None, description="That server's API key.")
    llama_arguments: str | None = Field(None, description="Run a GGUF file on llama-server, with these arguments.")
    vision: bool = Field(True, description="Take images, if the model can. Without, only its language model runs.")
    max_image_pixels: int = Field(64_000_000, ge=1, description="The most pixels that an image may have.")
    max_image_tiles: int = Field(
        16,
        ge=1,
        description="The most tiles that an image is cut into, beside its overview. For Qwen3-VL and Qwen3.5, the "
        "most squares of 256 by 256 pixels.",
    )
    max_audio_seconds: int = Field(4 * 3600, ge=1, description="The longest recording to transcribe.")
    max_output_pixels: int = Field(2048 * 2048, ge=64, description="The most pixels that an image to draw may have.")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N. auto takes a GPU where there is one.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="float32, bfloat16 or float16, for weights and KV cache. auto takes what the device is fast in.",
    )
    quantize: Literal["int8", "int4"] | None = Field(None, description="int8 or int4: round the weights as they load.")
    gpus: Words = Field([], description="The GPUs that the worker may see, by number.")
    num_gpus: int | None = Field(
        None, ge=1, description="GPUs to split the layers across. By default 1, or all --gpus."
    )
    max_gpu_memory: ByteSize | None = Field(None, description="The most weights to put on each GPU, such as 15GiB.")
    cpu_offloading: bool = Field(False, description="Keep the layers that fit on no GPU in main memory.")
    threads: int | None = Field(None, ge=1, description="CPU threads. By default, one for each core within reach.")
    max_batch: int = Field(32, ge=1, description="Sequences, or texts to embed, that a worker runs at once.")
    max_model_len: int | None = Field(None, ge=2, description="A context length below the model's own.")
    max_step_tokens: int | None = Field(
        None,
        ge=1,
        description="A fixed token budget for each step. By default 4096 on a GPU; on a CPU 256, "
        "and fewer while replies stream.",
    )
    kv_cache_tokens: int | None = Field(
        None, ge=16, description="How many tokens the KV cache holds, in place of a share of memory."
    )
    cpu_memory_utilization: float = Field(
        0.4,
        gt=0,
        le=1,
        description="The share of the memory free after loading that a CPU worker's cache may take.",
    )
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1, description="The share of its GPU that a worker fills.")
    compile: bool = Field(True, description="Use compiled kernels on a CPU, and CUDA graphs on a GPU.")
    simd: Literal["auto", "avx2"] = Field("auto", description="avx2 keeps the CPU kernels from using AVX-512.")
    speculate: bool = Field(True, description="Draft tokens by prompt lookup. The output is the same.")
    flush_interval: float = Field(
        0.025, ge=0, le=1, description="Tokens made within this many seconds share a chunk. A first token never waits."
    )
    worker_ttl: float = Field(
        5, ge=0.5, description="Seconds of silence after which a worker counts as dead. A crash is seen sooner."
    )
    hang_timeout: float = Field(10, gt=0, description="Seconds that a step may go without finishing a layer.")
    drain_timeout: float = Field(
        25, ge=0, description="Seconds that a draining worker spends on jobs that no peer can continue."
    )

    @property
    def adapters(self) -> dict[str, str]:
        return {name: path for name, _, path in (entry.partition("=") for entry in self.lora)}

    @field_validator("lora")
    @classmethod
    def _are_adapters(cls, entries: list[str]) -> list[str]:
        if not all(re.fullmatch(f"{MODEL_NAME.pattern}=.+", entry) for entry in entries):
            raise ValueError(f"each must be NAME=PATH, with a name of {MODEL_NAME_RULE}")
        if len({entry.partition("=")[0] for entry in entries}) < len(entries):
            raise ValueError("each adapter needs a name of its own")
        return entries

    @field_validator("engine_url")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^\s/]+\S*", url):
            raise ValueError("it must look like http://HOST:PORT")
        return url and url.rstrip("/").removesuffix("/v1")

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError("it must be auto, cpu, cuda or cuda:N")
        return device


class NodeSettings(WorkerSettings):
    workers: int = Field(
        1, ge=1, description="Workers for a model that starts on demand, or that is given to `baton up`."
    )
    idle_timeout: float = Field(
        300, gt=0, description="Seconds after which an unused model that started on demand is stopped."
    )
    max_models: int | None = Field(
        None, ge=1, description="The models that may be loaded on demand at once. By default, as many as fit."
    )
    max_memory: ByteSize | None = Field(
        None,
        gt=0,
        description="The memory that this node's models may take together, such as 24GiB. By default, what is free "
        "when it starts, or its share of its GPU.",
    )


class UpSettings(GatewaySettings, NodeSettings, BatchSettings):
    share: bool = Field(
        False, description="Give the embedded Redis a password and an outside address, so that machines can join."
    )
    share_address: IPvAnyAddress | None = Field(
        None, description="That address, if this machine has several. It implies --share."
    )
    data_dir: Path | None = Field(
        None, description="Where the embedded Redis keeps its data. By default, the user's data folder."
    )
    redis_port: int = Field(
        6379, ge=0, le=65535, description="The embedded Redis's port. If it is taken, or 0, a free one is used."
    )


class ChatSettings(Settings):
    url: str = Field("http://127.0.0.1:8000", description="The gateway to talk to.")
    api_key: str | None = Field(None, description="Its API key, if it needs one.")
    system: str | None = Field(None, description="A system message.")
