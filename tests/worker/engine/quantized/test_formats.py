"""The block-scaled format: its layout, its rounding and its products on a CPU."""

import pytest
import torch

from tests.worker.engine.quantized.support import FORMATS, check_cpu_products, random_matrix, relative_error
from worker.engine.cpu.library import Kernels
from worker.engine.cpu.packing import Packer
from worker.engine.options import EngineOptions
from worker.engine.quantized.blocks import Format
from worker.engine.quantized.layout import Packed, pack
from worker.engine.quantized.rounding import format_for, rounded
from worker.engine.quantized.weight import PackedWeight, TorchProducts

each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)


@pytest.fixture(scope="module", params=["auto", "avx2"])
def packer(request):
    return Packer(Kernels(torch.bfloat16, EngineOptions(simd=request.param)))


@each_format
@pytest.mark.parametrize("panel", [8, 16, 32])
def test_packing_changes_no_weight(form, panel):
    matrix = random_matrix(form, 70, 330, is_shuffled=True)
    assert pack(matrix, panel).floats().equal(matrix.floats())


@each_format
def test_products_are_right_and_do_not_depend_on_the_batch(packer, form):
    check_cpu_products(packer, form)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_row_and_no_other(packer, bad):
    kernel, x = packer.kernel_for(pack(random_matrix(FORMATS["Q4_K"], 32, 256), packer.panel)), torch.randn(3, 256)
    x[1, 100] = bad
    assert kernel.linear(x).isfinite().sum(dim=1).tolist() == [32, 0, 32]


@pytest.mark.parametrize(("quantize", "limit"), [("int8", 0.007), ("int4", 0.08)])
@pytest.mark.parametrize("depth", [256, 576, 100])
def test_rounding_stays_close_at_any_width_and_keeps_zeros(quantize, limit, depth):
    weight = torch.randn(40, depth, generator=torch.Generator().manual_seed(0)) / 50
    weight[7] = 0
    found = rounded(weight, format_for(quantize, depth)).floats()
    assert relative_error(found, weight) < limit
    assert not found[7].any()


def test_a_packed_weight_serves_torchs_own_modules():
    matrix = random_matrix(FORMATS["Q6_K"], 40, 256)
    weight, x = PackedWeight(pack(matrix, 16), TorchProducts(), torch.float32), torch.randn(2, 3, 256)
    ids, bias = torch.tensor([[39, 0, 17]]), torch.randn(40)
    assert relative_error(torch.nn.functional.linear(x, weight, bias), x @ matrix.floats().T + bias) < 1e-6
    assert torch.nn.functional.embedding(ids, weight).equal(matrix.floats()[ids])
    assert (weight * 2).equal(matrix.floats() * 2)
    assert (weight.T * 2).equal(matrix.floats().T * 2)


def test_a_product_that_is_written_with_an_operator_widens_nothing(packer, monkeypatch):
    matrix, x = random_matrix(FORMATS["Q6_K"], 40, 256), torch.randn(2, 3, 256)
    weight = PackedWeight(pack(matrix, packer.panel), packer, torch.float32)
    monkeypatch.delattr(Packed, "floats")
    for found in (x @ weight.T, torch.matmul(x, weight.T), (weight @ x.mT).mT):
        assert relative_error(found, x @ matrix.floats().T) < 0.015


@pytest.mark.parametrize(
    "fields", [(7,), (4, 48), (4, 512), (4, 32, 32), (4, 32, 0, 8, True), (8, 32, 0, 0, False, torch.uint8)]
)
def test_a_format_that_the_kernels_lack_is_refused(fields):
    with pytest.raises(ValueError, match="the kernels have no"):
        Format(*fields)
