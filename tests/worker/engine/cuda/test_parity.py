"""The Triton paths give what transformers' own `generate` gives."""

import pytest
import torch

from bench.harness.checkpoints import write_tiny
from tests.worker.engine import support
from tests.worker.engine.cuda.support import DEVICE, engine_for
from tests.worker.engine.support import FAMILIES, MIXTURES, generate, random_prompts, reference_model, run, tokens_of
from worker.engine.batching.scheduler import Scheduler
from worker.engine.protocol import Request, Sampling

LENGTH = 24 if DEVICE == "cuda" else 6
PROMPTS = random_prompts(45, 1, 14)
BRIDGED = {"gpt2": {"tie_word_embeddings": False, "num_attention_heads": 2}, "gpt_oss": MIXTURES["gpt_oss"]}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.mark.parametrize("family", FAMILIES | BRIDGED)
def test_greedy_output_of_each_family_equals_transformers(tmp_path, family, monkeypatch):
    folder, path = write_tiny(tmp_path, family, **(FAMILIES | BRIDGED)[family]), "triton"
    path += "-attention" if family in BRIDGED else ""
    engine, model = engine_for(folder, path=path, kv_cache_tokens=80), reference_model(folder)
    expected = [support.reference_tokens(model, prompt, LENGTH) for prompt in PROMPTS]
    assert len({token for tokens in expected for token in tokens}) > 6, "the model must not just repeat itself"
    assert generate(engine, PROMPTS[:1], LENGTH) == expected[:1], "alone"

    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, seq: (preempted.append(seq), preempt(self, seq)))
    outputs = run(engine, [Request(number, prompt) for number, prompt in enumerate(PROMPTS)], LENGTH)
    assert [tokens_of(own)[:LENGTH] for own in outputs] == expected, "in a mixed batch"
    assert outputs[0][0].cached_tokens == 32, "with a prefix hit"
    assert any(len(sequence.tokens) > len(sequence.request.prompt) for sequence in preempted), "and a preemption"

    [rest] = run(engine, [Request(0, PROMPTS[0], expected[0][:-2], salt="no cache")], 2)
    assert tokens_of(rest)[:2] == expected[0][-2:], "after a takeover"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("family", "path"), [("gemma3_text", "triton"), ("gpt2", "triton-attention")])
def test_narrow_types_score_a_prompt_and_a_reply_close_to_float32(tmp_path, family, path, dtype):
    folder, [prompt] = write_tiny(tmp_path, family, **(FAMILIES | BRIDGED)[family]), random_prompts(60)
    [outputs] = run(engine_for(folder, path=path, dtype=dtype), [Request(0, prompt, logprobs=0, score_prompt=True)], 4)
    tokens = prompt + tokens_of(outputs)
    logprobs = reference_model(folder)(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).detach()
    expected = logprobs.gather(1, torch.tensor(tokens[1:])[:, None]).flatten()
    scores = [score.logprob for output in outputs for score in output.prompt_scores + output.scores]
    assert (torch.tensor(scores) - expected).abs().mean() < (0.06 if dtype == "bfloat16" else 0.01) * expected.std()


class EvenAfterOdd:
    """A grammar, which its caller keeps in step: after an odd token must come an even one."""

    def __init__(self):
        self.last = 0

    def allowed_bits(self, after):
        return bytes([0x55 if [self.last, *after][-1] % 2 else 0xFF]) * 36

    def draft(self, otherwise):
        return []


@pytest.mark.parametrize("speculate", [False, True])
def test_sampled_penalised_and_constrained_replies_equal_a_cpus(tiny, speculate):
    prompt = random_prompts(5)[0] * 3

    def replies(engine):
        grammar, tokens = EvenAfterOdd(), {name: [] for name in ("penalised", "biased", "constrained")}
        penalties = Sampling(0.9, 0.9, 30, repetition_penalty=1.5, frequency_penalty=0.4, presence_penalty=0.2)
        engine.add(Request("penalised", prompt, sampling=penalties, seed=(1, 0)))
        engine.add(Request("biased", prompt, sampling=Sampling(0, frequency_penalty=2, logit_bias={7: 15})))
        engine.add(Request("constrained", prompt, sampling=Sampling(), seed=(2, 0), constraint=grammar))
        while min(map(len, tokens.values())) < 12:
            for output in engine.step():
                tokens[output.id] += output.tokens
                grammar.last = (tokens["constrained"] or [0])[-1]
        return {name: own[:12] for name, own in tokens.items()}

    expected = replies(engine_for(tiny, device="cpu", path="eager"))
    assert 4 < expected["biased"].count(7) < 12
    assert replies(engine_for(tiny, speculate=speculate)) == expected
