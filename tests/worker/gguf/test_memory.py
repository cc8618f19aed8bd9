"""What a file's plain matrices take while they load, where no kernel packs them, as on a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from shared.errors import NoRoomError
from tests.worker.gguf.families import write_family
from worker.engine.options import EngineOptions
from worker.engine.quantized import layout
from worker.engine.quantized.weight import TorchProducts
from worker.gguf.checkpoint import GgufModel
from worker.gguf.header import read_header
from worker.loading import placement
from worker.loading.weights import Weights

PIECE = 1024


class Allocations(TorchDispatchMode):
    """The bytes of each new tensor in main memory that is larger than a piece in float32."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        out = operation(*arguments, **options or {})
        is_new = not any(result.alias_info for result in operation._schema.returns)
        if is_new and isinstance(out, torch.Tensor) and out.is_cpu and out.nbytes > 4 * PIECE:
            self.sizes.append(out.nbytes)
        return out


@pytest.fixture
def read(cache, monkeypatch):
    def read(path, device="cpu", dtype=torch.bfloat16, room=2**30):
        monkeypatch.setattr(placement, "_room", lambda *_, **__: room)
        checkpoint = GgufModel(read_header([path])).checkpoint(cache, cache)
        weights = Weights(checkpoint, AutoModelForCausalLM, EngineOptions(cache_dir=cache), lambda _: None)
        return weights.read(placement.Placement([torch.device(device)], dtype, None, "F16", True, TorchProducts()))

    return read


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["gemma4 small", "gpt-oss"])
def test_a_plain_matrix_is_made_once_in_its_final_type_and_on_its_device(tmp_path, read, monkeypatch, name, device):
    path, twin = write_family(tmp_path / "m.gguf", name, kinds=["F16"])
    monkeypatch.setattr(layout, "_WEIGHTS_AT_A_TIME", PIECE)
    with Allocations() as made:
        model = read(path, device)
    assert {one.device.type for one in (*model.parameters(), *model.buffers())} == {device}
    assert sorted(made.sizes) == sorted(
        one.nbytes for one in model.parameters() if one.is_cpu and one.nbytes > 4 * PIECE
    )
    if device == "cpu":
        for key, weight in model.named_parameters():
            assert weight.equal(twin.get_parameter(key).to(weight.dtype))


def test_plain_matrices_are_counted_in_the_type_that_they_will_have(tmp_path, read):
    path = write_family(tmp_path / "m.gguf", "mixtral", kinds=["F16"]).path
    assert read(path, room=path.stat().st_size).dtype == torch.bfloat16
    with pytest.raises(NoRoomError, match="in float32/F16, but cpu has room for"):
        read(path, dtype=torch.float32, room=int(1.5 * path.stat().st_size))


def test_a_device_that_runs_out_while_it_is_filled_has_no_room_and_the_error_holds_no_weights(
    tmp_path, read, monkeypatch
):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(torch.nn.Module, "to", run_out)
    with pytest.raises(NoRoomError, match="do not fit on meta: CUDA out of memory") as raised:
        read(write_family(tmp_path / "m.gguf", "mixtral", kinds=["F16"]).path, "meta")
    assert raised.value.__context__ is None
