"""Random matrices in every format, and what any device's products must do with them."""

import copy

import torch
from transformers import AutoModelForCausalLM

from tests.worker.engine.support import random_prompts, run
from worker.engine.protocol import Request
from worker.engine.quantized.blocks import MXFP4, Blocks, Format, LazyMatrix
from worker.engine.quantized.layout import pack
from worker.engine.quantized.modules import slots_to_round
from worker.engine.quantized.rounding import format_for, rounded

FORMATS = {
    "Q4_0": Format(4, zero=8),
    "Q4_1": Format(4, has_offsets=True),
    "Q5_0": Format(5, zero=16),
    "Q5_1": Format(5, has_offsets=True),
    "Q8_0": Format(8, zero=128),
    "Q2_K": Format(2, 256, 16, has_offsets=True),
    "Q3_K": Format(3, 256, 16, zero=4),
    "Q4_K": Format(4, 256, 32, has_offsets=True),
    "Q5_K": Format(5, 256, 32, has_offsets=True),
    "Q6_K": Format(6, 256, 16, zero=32),
    "gptq": Format(4, 128, has_offsets=True, scale_type=torch.float32),
    "int4": Format(4, 192, 32, has_offsets=True),
    "int4's vocabulary": Format(6, 64, 32, zero=32),
    "8-bit gptq": Format(8, 128, has_offsets=True, scale_type=torch.float32),
    "MXFP4": MXFP4,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
}


def random_matrix(form, rows, depth, *, is_shuffled=False, is_extreme=False):
    """`is_extreme` gives every code and multiplier its largest size, which is where narrow sums would overflow."""
    torch.manual_seed(rows * depth)
    if not isinstance(form, Format):
        return LazyMatrix.of_floats(torch.randn(rows, depth).to(form))
    padded = form.padded(depth)

    def floats():
        if form.is_mxfp4:
            return torch.randint(118, 124, (rows, padded // form.group), dtype=torch.uint8)
        return (torch.randn(rows, padded // form.group) / 64).to(form.scale_type)

    def multipliers():
        values = torch.randint(-128, 128, (rows, padded // form.block), dtype=torch.int8)
        return values.fill_(-128) if is_extreme else values

    codes = torch.randint(2**form.bits, (rows, padded), dtype=torch.uint8)
    blocks = Blocks(
        codes.fill_(7 if form.is_mxfp4 else 2**form.bits - 1) if is_extreme else codes,
        floats(),
        floats() if form.has_offsets else None,
        multipliers() if form.block else None,
        multipliers() if form.block and form.has_offsets else None,
    )
    order = torch.randperm(depth).int() if is_shuffled else None
    return LazyMatrix(
        form, (rows, depth), lambda at: Blocks(*(one if one is None else one[at] for one in blocks)), order
    )


def relative_error(found, expected):
    return float((found.float().cpu() - expected).norm() / expected.norm())


def rounded_twin(folder, quantize, auto_class=AutoModelForCausalLM):
    """Each row is rounded alone, so the twin's experts are rounded where transformers has them."""
    ways = {"attn_implementation": "eager", "experts_implementation": "eager"}  # Grouped products take few widths.
    twin = auto_class.from_pretrained(folder, dtype=torch.float32, **ways).eval().requires_grad_(False)
    probe = copy.deepcopy(twin)
    names = {module: name for name, module in probe.named_modules()}
    for slot in slots_to_round(probe, quantize):
        if slot.modules[0] in names:
            twin.get_submodule(names[slot.modules[0]]).weight.copy_(slot.matrix.floats())
    for experts in (module for module in twin.modules() if hasattr(module, "has_gate")):
        for weight in (*experts.gate_up_proj, *experts.down_proj):
            rows = weight.T if experts.is_transposed else weight
            rows.copy_(rounded(rows, format_for(quantize, rows.shape[1])).floats())
    return twin


def score_errors(engine, twin):
    """For each token of a prompt, how far its log-probability is from the twin's."""
    [prompt] = random_prompts(60)
    [[output]] = run(engine, [Request(0, prompt, logprobs=0, score_prompt=True)], 1)
    logprobs = twin(torch.tensor([prompt]), use_cache=False).logits[0, :-1].log_softmax(-1).detach()
    expected = logprobs[range(len(logprobs)), prompt[1:]]
    return (torch.tensor([score.logprob for score in output.prompt_scores]) - expected).abs()


def check_fused(engine, stock, twin):
    """The kernels round the activations, which moves a random model's scores by a few hundredths, and now and then
    sends a token to another expert. transformers' own layers on the same kernels show how much that comes to."""
    assert (engine.info.name, engine.info.fallback) == ("fused", "")
    ours, unavoidable = (score_errors(one, twin).median() for one in (engine, stock))
    assert ours < 1.5 * unavoidable < 0.1


def check_cpu_products(packer, form):
    """Whole activations that just reach the limit lose nothing in int8, so only float32's rounding is left."""
    for rows, depth, options in ((70, 512, {}), (33, 330, {"is_shuffled": True}), (32, 256, {"is_extreme": True})):
        matrix = random_matrix(form, rows, depth, **options)
        kernel, weights = packer.kernel_for(pack(matrix, packer.panel)), matrix.floats()
        assert relative_error(kernel.embed(torch.arange(rows)), weights) < 1e-6

        x = torch.randn(75, depth).bfloat16().float()
        together = kernel.linear(x)
        assert relative_error(together, x @ weights.T) < (0.015 if isinstance(form, Format) else 1e-5)
        for count in (1, 2, 3, 4, 5, 7, 16, 31):
            assert kernel.linear(x[9 : 9 + count]).equal(together[9 : 9 + count])

        if depth % 32 == 0:
            most = [32, 32, 32, 32, 31, 31, 31, 31] if getattr(form, "bits", 0) == 8 else [64, 63] * 4
            limit = 126 if most[0] == 32 else 127
            whole = torch.stack([torch.randint(-31, 32, (depth,)), torch.tensor(most).repeat(depth // 8)]).float()
            whole[0].view(-1, 32)[:, :8] = torch.tensor([limit, 0, 0, 0, 0, 0, 0, 0])
            whole = torch.cat([whole, -whole])
            assert relative_error(kernel.linear(whole), (whole.double() @ weights.double().T).float()) < 1e-5
