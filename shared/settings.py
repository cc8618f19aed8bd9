"""Every setting, once. A field gives the flag, the BATON_* variable, the .env line and its row in docs/settings.md."""

import re
from pathlib import Path
from typing import Literal

import platformdirs
from pydantic import Field, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from shared.keys import MODEL_NAME

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def cache_dir() -> Path:
    """Where fetched programs and compiled kernels are kept."""
    return platformdirs.user_cache_path("baton")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="BATON_",
        env_ignore_empty=True,
        extra="ignore",  # One .env serves every command, and other programs too.
        allow_inf_nan=False,
    )


class RedisSettings(Settings):
    redis_url: str = Field(
        "redis://127.0.0.1:6379", description="A Redis or Valkey server, a Sentinel group or a Cluster."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="debug, info, warning or error."
    )


class GatewaySettings(RedisSettings):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    max_queue: int = Field(1000, ge=1, description="Jobs that may wait for each model before requests get 429.")
    queue_timeout: float = Field(
        300, gt=0, description="Seconds that a job may go without a worker, or without Redis, before it fails."
    )
    max_body_bytes: int = Field(8 * 2**20, ge=1, description="The largest request body.")
    job_ttl: float = Field(15, ge=0.5, description="Seconds after a gateway's death at which its jobs lapse.")
    resume_grace: float = Field(
        60, gt=0, description="Seconds that a job with an Idempotency-Key runs on after its client has left."
    )
    result_ttl: float = Field(
        3600, gt=0, description="Seconds that the result of an asynchronous or Idempotency-Key job is kept."
    )
    shutdown_grace: float = Field(5, ge=0, description="Seconds that a stopping gateway gives its open replies.")


class WorkerSettings(RedisSettings):
    name: str | None = Field(None, description="The name to serve under, in place of the hub id or the folder's name.")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N. auto takes a GPU where there is one.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="float32, bfloat16 or float16, for weights and KV cache. auto takes what the device is fast in.",
    )
    quantize: Literal["int8"] | None = Field(None, description="int8 stores weights in 8 bits, on the CPU kernels.")
    threads: int | None = Field(None, ge=1, description="CPU threads. By default, one for each core within reach.")
    max_batch: int = Field(32, ge=1, description="Sequences that a worker takes on at once.")
    max_model_len: int | None = Field(None, ge=2, description="A context length below the model's own.")
    max_step_tokens: int | None = Field(
        None, ge=1, description="The token budget of one step. By default 256 on a CPU and 4096 on a GPU."
    )
    kv_cache_tokens: int | None = Field(None, ge=16, description="The KV cache's size, in place of a share of memory.")
    cpu_memory_utilization: float = Field(
        0.4, gt=0, le=1, description="The share of the memory free after loading that a CPU worker's KV cache may take."
    )
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1, description="The share of its GPU that a worker fills.")
    compile: bool = Field(True, description="Use compiled kernels on a CPU, and CUDA graphs on a GPU.")
    simd: Literal["auto", "avx2"] = Field("auto", description="avx2 keeps the CPU kernels from using AVX-512.")
    speculate: bool = Field(True, description="Guess tokens by prompt lookup. The output is the same.")
    flush_interval: float = Field(
        0.025, ge=0, le=1, description="Tokens made within this many seconds share a chunk. A first token never waits."
    )
    worker_ttl: float = Field(5, ge=0.5, description="Seconds of silence after which a worker counts as dead.")
    hang_timeout: float = Field(10, gt=0, description="Seconds that a step may go without finishing a layer.")
    drain_timeout: float = Field(
        25, ge=0, description="Seconds that a draining worker spends on jobs that no peer can continue."
    )

    @field_validator("name")
    @classmethod
    def _is_a_model_name(cls, name: str | None) -> str | None:
        if name is not None and not MODEL_NAME.fullmatch(name):
            raise ValueError(f"a name must match {MODEL_NAME.pattern}")
        return name

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError("it must be auto, cpu, cuda or cuda:N")
        return device


class UpSettings(GatewaySettings, WorkerSettings):
    workers: int = Field(1, ge=1, description="Workers for each model.")
    data_dir: Path | None = Field(
        None, description="Where the embedded Redis keeps its data. By default, the user's data folder."
    )
    redis_port: int = Field(
        6379, ge=0, le=65535, description="The embedded Redis's port. If it is taken, or 0, a free one is used."
    )


class ChatSettings(Settings):
    url: str = Field("http://127.0.0.1:8000", description="The gateway to talk to.")
    system: str | None = Field(None, description="A system message.")
