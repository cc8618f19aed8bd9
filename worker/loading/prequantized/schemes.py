"""What a checkpoint's config says about how it was quantised."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from shared.errors import FatalError, first_problem
from worker.engine.files import read_json
from worker.engine.protocol import UnsupportedError
from worker.engine.quantized.blocks import SLICE

WHOLE_ROW = -1
_Group = Annotated[int, Field(ge=WHOLE_ROW, lt=2**31)]


class Width(NamedTuple):
    bits: int
    group: int


@dataclass(frozen=True)
class Scheme:
    method: str
    # A config may give some layers their own. A layer's shapes show which it has.
    widths: list[Width]
    # Whether every layer's zero points lie in the middle of the codes' range.
    is_symmetric: bool
    # GPTQ's first format stores each zero point less one.
    has_lowered_zeros: bool = False


class _Override(BaseModel):
    bits: float | None = None
    group_size: _Group | None = None
    sym: bool | None = None


class _Gptq(BaseModel):
    bits: float
    group_size: _Group = WHOLE_ROW
    sym: bool = False
    format: str = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, _Override | bool | None] | None = None
    adapter: Any = None
    rotation: Any = None

    def scheme(self) -> Scheme:
        layout = "marlin" if self.is_marlin_format else self.format.lower()
        _require(layout in ("gptq", "gptq_v2"), f"its layout is {layout}")
        overrides = self._plain_overrides()
        is_symmetric = self.sym and all(one.sym is not False for one in overrides)
        return Scheme("gptq", self._widths(overrides, (2, 3, 4, 8)), is_symmetric, layout == "gptq")

    def _plain_overrides(self) -> list[_Override]:
        _require(self.pack_dtype.endswith("int32"), f"it is packed in {self.pack_dtype}")
        _require(not self.adapter and not self.rotation, "it has an adapter or a rotation")
        return [one for one in (self.dynamic or {}).values() if isinstance(one, _Override)]

    def _widths(self, overrides: list[_Override], known: tuple[int, ...]) -> list[Width]:
        every = [_Override(), *overrides]
        return [_width(one.bits or self.bits, one.group_size or self.group_size, known) for one in every]


class _Awq(_Gptq):
    group_size: _Group = 128
    format: str = Field("gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format"))
    backend: str | None = None

    def scheme(self) -> Scheme:
        layout = "llm-awq" if self.backend == "llm-awq" else self.format.lower()
        _require(layout == "gemm", f"its layout is {layout}")
        return Scheme("awq", self._widths(self._plain_overrides(), (4,)), is_symmetric=False)


class _Weights(BaseModel):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: _Group | None = None


class _Targets(BaseModel):
    weights: _Weights | None = None
    input_activations: Any = None
    output_activations: Any = None
    format: str | None = None


class _CompressedTensors(BaseModel):
    format: str | None = None
    # A list stands for one of the library's presets.
    config_groups: dict[str, _Targets | list[str]] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: Any = None

    def scheme(self) -> Scheme:
        is_dense = (self.sparsity_config or {}).get("format", "dense") == "dense"
        _require(is_dense and not self.transform_config, "its weights are sparse or transformed")
        widths, is_symmetric = [], True
        for targets in (self.config_groups or {}).values():
            if isinstance(targets, list) or not (weights := targets.weights):
                raise UnsupportedError("its config does not describe its weights")
            _require((layout := targets.format or self.format) == "pack-quantized", f"its layout is {layout}")
            _require(not targets.input_activations and not targets.output_activations, "its activations are quantised")
            strategy = weights.strategy or ("group" if weights.group_size else "tensor")
            is_known = weights.type == "int" and strategy in ("group", "channel")
            _require(is_known, f"its weights are {weights.type}, scaled by {strategy}")
            group = WHOLE_ROW if strategy == "channel" else weights.group_size or 0
            widths.append(_width(weights.num_bits, group, (2, 4, 8)))
            is_symmetric &= weights.symmetric
        _require(bool(widths), "its config does not describe its weights")
        return Scheme("compressed-tensors", widths, is_symmetric)


_CONFIGS: dict[str, type[_Gptq | _CompressedTensors]] = {
    "gptq": _Gptq,
    "awq": _Awq,
    "compressed-tensors": _CompressedTensors,
}


def read_scheme(folder: Path, config: dict[str, Any]) -> Scheme | None:
    """None for any other method, or for none. Raises UnsupportedError for a variant that our format does not hold."""
    file, given = folder / "config.json", config.get("quantization_config")
    if not given and (file := folder / "quantize_config.json").exists():  # AutoGPTQ once wrote only this.
        given = read_json(file)
        given = {"quant_method": "gptq"} | given if isinstance(given, dict) else given
    if given and not isinstance(given, dict):
        raise FatalError(f"The quantisation config in {file} is not a JSON object.")
    if not given or not (kind := _CONFIGS.get(str(given.get("quant_method")).lower())):
        return None
    try:
        return kind.model_validate({name: value for name, value in given.items() if value is not None}).scheme()
    except ValidationError as error:
        place, problem = first_problem(error)
        raise FatalError(f"The quantisation config in {file} has a bad {place[0]}: {problem}.") from None


def _width(bits: float, group: int, known: tuple[int, ...]) -> Width:
    _require(bits in known, f"it has {bits:g} bits")
    _require(group == WHOLE_ROW or (group > 0 and group % SLICE == 0), f"its groups are of {group}")
    return Width(int(bits), group)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)
