"""Routing and the experts' products, against plain torch in float32."""

import math

import pytest
import torch
from torch.nn.functional import gelu, silu

from tests.worker.engine.cuda.hazards import as_strict_as_a_gpu  # noqa: F401
from tests.worker.engine.cuda.support import DEVICE
from tests.worker.engine.quantized.support import FORMATS, random_matrix, relative_error
from worker.engine.cuda.kernels.experts import Stack, multiply_experts
from worker.engine.cuda.kernels.routing import Shared, combine, route
from worker.engine.cuda.products import TritonProducts
from worker.engine.decoder.source import ExpertMatrices
from worker.engine.decoder.spec import Clamp, Experts
from worker.engine.quantized.layout import pack
from worker.engine.quantized.weight import PackedWeight

COUNT, ACTIVE, UNUSED = 5, 2, 3
ACTIVATIONS = {
    "silu": lambda gate, up: silu(gate) * up,
    "gelu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
    Clamp(0.5, 1.7): lambda gate, up: (
        (gate := gate.clamp(max=0.5)) * (1.7 * gate).sigmoid() * (up.clamp(-0.5, 0.5) + 1)
    ),
}


def projection(form, outputs, depth, dtype):
    """Its weights and biases in float32, and the same for the kernel, where the unused expert's are NaN."""
    matrix = random_matrix(FORMATS.get(form, dtype), COUNT * outputs, depth)
    floats, bias = matrix.floats().view(COUNT, outputs, depth), torch.randn(COUNT, outputs).to(dtype)
    if form in FORMATS:
        weight = PackedWeight(pack(matrix, TritonProducts.panel, torch.device(DEVICE)), TritonProducts(), dtype)
        if outputs % TritonProducts.panel == 0:
            weight.packed.data.view(COUNT, -1)[UNUSED] = 255
    else:
        weight = floats.to(DEVICE, dtype, copy=True)
        weight[UNUSED] = math.nan
        if form == "interleaved":  # As gpt-oss has them.
            weight = weight.mT.repeat_interleave(2, dim=2).contiguous().mT[:, 1::2]
    return floats, bias.float(), Stack.of(ExpertMatrices(weight, bias.to(DEVICE)), COUNT)


def mix(x, scores, stacks, activation, padding=0):
    spans = torch.tensor([0] * (len(x) - padding) + [-1] * padding, dtype=torch.int32, device=DEVICE)
    routes = route(Experts("", COUNT, ACTIVE, activation, None), scores.to(DEVICE), spans, None)
    gate, up, down = stacks
    results = multiply_experts(multiply_experts(x.to(DEVICE), routes, up, gate, activation), routes, down)
    return combine(results, routes, None, Shared(), 0.0).cpu(), routes


@pytest.mark.parametrize(
    ("forms", "inner", "activation", "dtype", "tokens"),
    [
        (["plain"] * 3, 70, "silu", torch.float32, 90),
        (["interleaved"] * 3, 64, Clamp(0.5, 1.7), torch.bfloat16, 19),
        (["Q4_K", "Q5_0", "Q6_K"], 64, "gelu_tanh", torch.float32, 19),
        (["plain", "Q4_K", "plain"], 64, "silu", torch.float32, 19),
        (["MXFP4", "Q8_0", "MXFP4"], 96, Clamp(0.5, 1.7), torch.float32, 90),
    ],
)
def test_a_mixture_equals_torchs_and_neither_padding_nor_an_unused_expert_is_read(
    forms, inner, activation, dtype, tokens
):
    sizes = [(inner, 64), (inner, 64), (64, inner)]
    weights, biases, stacks = zip(
        *(projection(*one, dtype) for one in zip(forms, *zip(*sizes, strict=True), strict=True)), strict=True
    )
    x, scores = (torch.randn(tokens, 64) / weights[0].std() / 16).to(dtype), torch.randn(tokens, COUNT)
    scores[:, 1] += 3  # It gets more tokens than one tile has.
    scores[:-2, UNUSED], scores[-2:, UNUSED] = -9, 9
    found, routes = mix(x, scores, stacks, activation, padding=2)

    def project(index, given):
        return (weights[index][chosen] @ given[..., None])[..., 0] + biases[index][chosen]

    best, chosen = scores[:-2].topk(ACTIVE)
    results = project(2, ACTIVATIONS[activation](*(project(index, x[:-2, None].float()) for index in (0, 1))))
    expected = (results * best.softmax(-1)[..., None]).sum(1)
    assert relative_error(found[:-2], expected) < (1e-5 if dtype == torch.float32 else 0.02)
    assert not found[-2:].any()
    assert routes.counts.tolist() == chosen.flatten().bincount(minlength=COUNT).tolist()


def test_a_tokens_result_is_the_same_to_the_bit_in_any_batch_even_beside_nan():
    stacks = [projection("plain", 64, 64, torch.bfloat16)[2]] * 3
    if DEVICE == "cpu":  # The interpreter's own dot adds in an order that depends on its shape, so it gets one term.
        stacks[0].data.mul_(torch.eye(64))
    x, scores = torch.randn(40, 64).bfloat16(), torch.randn(40, COUNT)
    scores[:, UNUSED], scores[0], scores[1, 1:], x[:2] = -9, math.nan, math.nan, math.nan
    together, _ = mix(x, scores, stacks, "silu")
    assert together[2:].abs().min() > 0
    for count in (1, 9):
        assert mix(x[-count:], scores[-count:], stacks, "silu")[0].equal(together[-count:])


def test_experts_in_act_order_are_refused():
    packed = pack(random_matrix(FORMATS["gptq"], 128, 128, is_shuffled=True), TritonProducts.panel)
    with pytest.raises(ValueError, match="act-order"):
        Stack.of(ExpertMatrices(PackedWeight(packed, TritonProducts(), torch.float32), None), 2)
