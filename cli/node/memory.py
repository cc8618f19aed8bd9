"""How much memory a node has for models, and how much each is counted as taking."""

import os
import subprocess
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from shared.settings import NodeSettings, WorkerSettings
from worker.loading.hardware import available_memory

GIB = 2**30
# Against files in 16 bits.
_SCALES = {"int8": 0.55, "int4": 0.35, "float32": 2.0}


@dataclass(frozen=True)
class Memory:
    total: int
    # The size of the GPU that it is part of, or 0 for main memory.
    gpu_size: int = 0

    @classmethod
    def of(cls, settings: NodeSettings) -> "Memory":
        gpu_size = _gpu_size(settings)
        usual = int(gpu_size * settings.gpu_memory_utilization) if gpu_size else available_memory()
        return cls(settings.max_memory or usual, gpu_size)

    def need(self, weight_bytes: int, settings: WorkerSettings) -> int:
        """An estimate of the least that a worker runs in: its weights, its process and a small cache."""
        if self.gpu_size and (settings.engine_url or settings.device == "cpu"):
            return 0
        weights = weight_bytes * _SCALES.get(settings.quantize or settings.dtype, 1)
        return int(weights * 1.1) + (GIB if self.gpu_size else GIB // 2)

    def num_sharing(self, need: int, num_wanted: int) -> int:
        """Of so many workers that might run, how many of this size to leave room for, each with a generous cache."""
        return max(min(num_wanted, self.total // (2 * need + 2 * GIB)), 1)

    def grant(self, need: int, num_sharing: int) -> int:
        """On a GPU a cache takes all its share at the start. In main memory it takes pages only as it uses them."""
        return max(need, self.total // num_sharing) if self.gpu_size and need else need

    def hints(self, grant: int, num_sharing: int, settings: NodeSettings) -> dict[str, Any]:
        """Each worker would otherwise size itself as if it were alone."""
        gpu_share = min(grant / self.gpu_size, 1) if self.gpu_size and grant else 0
        return {
            "cpu_memory_utilization": settings.cpu_memory_utilization / num_sharing,
            "gpu_memory_utilization": gpu_share or settings.gpu_memory_utilization / num_sharing,
        }


def _gpu_size(settings: NodeSettings) -> int:
    """Of the GPU that workers will use. Asking torch would cost the node seconds, and some of that GPU."""
    if settings.device == "cpu" or version("torch").endswith("+cpu"):
        return 0
    visible = settings.gpus or os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(64)))).split(",")
    try:
        gpu = visible[int(settings.device.partition(":")[2] or 0)]
        query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        size = int(subprocess.run(query, capture_output=True, check=True, timeout=20).stdout) * 2**20
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return 0
    return size * (settings.num_gpus or len(settings.gpus) or 1)
