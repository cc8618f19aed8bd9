"""Packed weights on the Triton kernels."""

import pytest
import torch

from tests.worker.engine.cuda.hazards import as_strict_as_a_gpu  # noqa: F401
from tests.worker.engine.cuda.support import DEVICE
from tests.worker.engine.quantized.support import FORMATS, random_matrix, relative_error
from worker.engine.cuda.products import TritonMatrix, TritonProducts, merged
from worker.engine.quantized.blocks import Format
from worker.engine.quantized.layout import pack
from worker.engine.quantized.weight import PackedWeight

QUANTISED = {name: form for name, form in FORMATS.items() if isinstance(form, Format)}
QUANTISED["a zero off the middle"] = Format(4, 96, zero=7)


def kernel_for(matrix):
    return TritonProducts().kernel_for(pack(matrix, TritonProducts.panel, torch.device(DEVICE)))


@pytest.mark.parametrize("form", QUANTISED.values(), ids=QUANTISED)
def test_every_format_is_multiplied_and_looked_up_exactly_with_shuffled_inputs_and_ragged_edges(form):
    matrix = random_matrix(form, 70, 266, is_shuffled=True)
    kernel, weights, x, ids = kernel_for(matrix), matrix.floats(), torch.randn(3, 266), torch.randperm(70).view(2, 35)
    assert relative_error(kernel.linear(x.to(DEVICE)), x @ weights.T) < 1e-5
    assert relative_error(kernel.embed(ids.to(DEVICE)), weights[ids]) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", QUANTISED.values(), ids=QUANTISED)
def test_in_16_bits_every_format_loses_no_more_than_two_roundings(form, dtype):
    matrix = random_matrix(form, 64, 256)
    weights, x = matrix.floats(), torch.eye(256, dtype=dtype)[::5]
    errors = kernel_for(matrix).linear(x.to(DEVICE)).cpu() - weights.T[::5]
    largest = weights.abs().view(64, -1, 32).amax(dim=2).repeat_interleave(32, dim=1).T[::5]
    assert (errors.abs() <= 1.5 * torch.finfo(dtype).eps * largest + 2**-20).all()


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 1e-2)])
def test_a_tokens_product_is_the_same_to_the_bit_whether_its_inputs_are_split_among_programs_or_not(dtype, limit):
    matrix = random_matrix(FORMATS["Q4_0"], 40, 1536)
    kernel, x, bias = kernel_for(matrix), torch.randn(130, 1536).to(dtype), torch.randn(40).to(dtype)
    if DEVICE == "cpu":  # The interpreter's own dot adds in an order that depends on its shape, so it gets one term.
        x *= torch.arange(1536) % 128 == torch.arange(130)[:, None] % 128

    def product(rows):
        wider = torch.zeros(len(rows), 50, device=DEVICE)
        kernel.fill(wider[:, 4:44], rows.to(DEVICE), bias.to(DEVICE))
        assert not wider[:, :4].any()
        assert not wider[:, 44:].any()
        return wider[:, 4:44]

    together = product(x)
    assert relative_error(together, x.float() @ matrix.floats().T + bias) < limit
    for count in (1, 40):
        assert product(x[-count:]).equal(together[-count:])


def test_only_neighbours_that_are_packed_alike_are_merged_and_they_keep_no_second_copy():
    kinds = [("Q4_K", 64, False), ("Q4_K", 70, False), ("Q4_K", 128, False), ("Q6_K", 64, False)]
    kinds += [("Q6_K", 64, True), ("Q6_K", 64, True), ("Q6_K", 128, True)]
    matrices = [random_matrix(FORMATS[name], rows, 256, is_shuffled=shuffled) for name, rows, shuffled in kinds]
    weights = [PackedWeight(kernel_for(matrix).packed, TritonProducts(), torch.float32) for matrix in matrices]
    parts = merged(weights)
    assert [part.packed.shape[0] for part in parts] == [134, 128, 64, 128, 128]
    assert torch.cat([part.packed.floats().cpu() for part in parts]).allclose(
        torch.cat([one.floats() for one in matrices])
    )
    storages = [
        {one.packed.data.untyped_storage().data_ptr() for one in some}
        for some in (parts, weights, [one.kernel for one in weights])
    ]
    assert storages[0] == storages[1] == storages[2]
    assert weights[1].packed.floats().cpu().allclose(matrices[1].floats())


def test_a_matrix_that_was_packed_for_another_device_is_refused():
    with pytest.raises(ValueError, match="panels of 64"):
        TritonMatrix(pack(random_matrix(FORMATS["Q4_0"], 64, 64), 32)).linear(torch.ones(1, 64))
