"""What the fork server imports and prepares once, for every child."""

import gc
import logging
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from pydantic import TypeAdapter


def _import_all() -> None:
    from cli.commands import COMMANDS

    for module in (
        *(f"cli.commands.{command.replace('-', '_')}" for command in COMMANDS),
        "cli.arguments",
        "cli.node.running",
        "bench.harness.stack",
        "transformers.models.llama.modeling_llama",
        "worker.loading.checkpoint",
        "worker.loading.prequantized",
        "worker.engine.build",
        "worker.layouts",
        "worker.text.checkpoint",
    ):
        import_module(module)
    if find_spec("diffusers"):
        logging.disable(logging.WARNING)  # It advises torchvision, which Baton does not use.
        import_module("worker.media.images.loading")
        logging.disable(logging.NOTSET)
    if find_spec("triton"):
        import_module("bench.harness.interpreter").speed_up()
    # Its first call compiles the patterns of every family.
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")


def _prepare_gateways() -> None:
    """FastAPI builds a validator for each parameter of each route, twice. Few differ, so those that do are kept."""
    from api.app import create_app
    from api.gateway import Gateway
    from shared.settings import GatewaySettings

    validators: dict[object, TypeAdapter[Any]] = {}

    def validator_for(annotated: Any, config: Any) -> TypeAdapter[Any]:
        key = (annotated.__origin__, repr(annotated), repr(config))
        if key not in validators:
            validators[key] = TypeAdapter(annotated, config=config)
        return validators[key]

    vars(import_module("fastapi._compat.v2"))["TypeAdapter"] = validator_for
    create_app(Gateway(GatewaySettings.only({})))


gc.disable()  # All of it stays for good.
try:
    _import_all()
    _prepare_gateways()
finally:  # The fork server carries on after an ImportError.
    gc.freeze()  # Otherwise each child's first collection walks all this, and so copies it.
    gc.enable()
