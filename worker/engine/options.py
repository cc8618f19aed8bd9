"""The worker's settings that an engine needs, as plain data, so that the engine needs only torch and transformers."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class EngineOptions:
    """shared/settings.py says what each means. A worker gives them all; the defaults serve tests and benchmarks."""

    task: str = "auto"
    engine: str = "auto"
    path: str = "auto"
    vision: bool = True
    trust_remote_code: bool = False
    # The folder of each LoRA adapter, by its name.
    adapters: dict[str, Path] = field(default_factory=dict)
    num_gpus: int = 1
    max_gpu_memory: int | None = None
    cpu_offloading: bool = False
    llama_arguments: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    threads: int | None = None
    max_batch: int = 32
    max_model_len: int | None = None
    max_step_tokens: int | None = None
    kv_cache_tokens: int | None = None
    cpu_memory_utilization: float = 0.4
    gpu_memory_utilization: float = 0.9
    compile: bool = True
    simd: str = "auto"
    speculate: bool = True
    cache_dir: Path = field(default_factory=lambda: Path.home() / ".cache" / "baton")
