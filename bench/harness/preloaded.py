"""What the fork server imports once, for every child."""

from importlib import import_module

for module in (
    "api.server",
    "bench.harness.workers",
    "transformers.models.llama.modeling_llama",
    "worker.checkpoint",
    "worker.engine.loader",
    "worker.layouts",
    "worker.text.loader",
):
    import_module(module)
