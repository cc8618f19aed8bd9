"""What the fork server imports once, for every child."""

import gc
from importlib import import_module

for module in (
    "api.batches.service",
    "api.server",
    "cli.arguments",
    "cli.commands.status",
    "pydantic.v1",  # FastAPI looks for it.
    "bench.harness.workers",
    "transformers.models.llama.modeling_llama",
    "worker.loading.checkpoint",
    "worker.engine.build",
    "worker.layouts",
    "worker.text.checkpoint",
):
    import_module(module)
gc.freeze()  # Otherwise each child's first collection walks all this, and so copies it.
