"""GGUF files on our own engines, against their dequantised twins in transformers."""

import json

import gguf
import jsonschema
import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shared.jobs import Constraint, EmbedJob, RerankJob, Sampling
from tests.client import post
from tests.worker.engine.support import run, tokens_of
from tests.worker.gguf.files import CORPUS, QUANTIZED, blocks_of, byte_level, write_file, write_model
from tests.worker.support import assert_same_reply, job_of, load, prompt_of, run_jobs
from worker.engine import protocol
from worker.engine.quantized.blocks import LazyMatrix
from worker.engine.quantized.layout import Packed
from worker.gguf.header import read_header
from worker.gguf.tensors import lazy_matrix

MIXED = (*QUANTIZED, "F16", "BF16")
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = [1.0 + number for number in range(6)]
WIDE_HEADS = {"attention.key_length": 32, "attention.value_length": 32}


def vector(values):
    return np.array(values, np.float32), "F32"


def llama3_divisors():
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig(head_dim=16, rope_parameters=dict(LLAMA3)))
    return vector((5e4 ** -(torch.arange(8) / 8) / scaled).tolist())


PHI3 = {
    "settings": {"rope.dimension_count": 12, "rope.scaling.original_context_length": 32}
    | {"rope.scaling.attn_factor": 1.3, "attention.sliding_window": 0},
    "tensors": {"rope_factors_long.weight": vector(LONG), "rope_factors_short.weight": vector([1.5] * 6)},
    "config": {
        "original_max_position_embeddings": 32,
        "rope_parameters": {"rope_type": "longrope", "long_factor": LONG, "short_factor": [1.5] * 6}
        | {"attention_factor": 1.3, "partial_rotary_factor": 0.75, "factor": 16.0},
    },
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN_SETTINGS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
ARCHITECTURES = {
    "llama with biases": {"config": {"attention_bias": True}},
    "llama 3": {
        "config": {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
        "settings": {"rope.freq_base": 5e4},
        "tensors": {"rope_freqs.weight": llama3_divisors()},
    },
    "llama, as mistral is": {"config": {"model_type": "mistral", "head_dim": 32}, "settings": WIDE_HEADS},
    "qwen2 with yarn": {"config": {"rope_parameters": YARN}, "settings": YARN_SETTINGS},
    "qwen2 with yarn and a scale of its own": {
        "config": {"rope_parameters": YARN | {"attention_factor": 1.5}},
        "settings": YARN_SETTINGS | {"rope.scaling.yarn_attn_factor": 1.5},
    },
    "qwen2 with yarn and the attn_factor of DeepSeek-R1-0528-Qwen3-8B": {
        "config": {"rope_parameters": YARN | {"attn_factor": 0.878}},
        "settings": YARN_SETTINGS | {"rope.scaling.yarn_attn_factor": 0.878},
    },
    "qwen3": {"config": {"head_dim": 32}, "settings": WIDE_HEADS},
    "granite": {
        "config": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}
        | {"attention_multiplier": 0.4, "logits_scaling": 2.0},
        "settings": {"embedding_scale": 3.0, "residual_scale": 0.5, "attention.scale": 0.4, "logit_scale": 2.0},
    },
    "phi3": PHI3,
    "gemma": {"config": {"head_dim": 32}, "settings": WIDE_HEADS},
    "gemma2": {
        "config": {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 9}
        | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
        "settings": {"attention.sliding_window": 9, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    },
    "gemma3": {
        "config": {"model_type": "gemma3_text", "num_hidden_layers": 6, "head_dim": 16, "query_pre_attn_scalar": 16}
        | {"sliding_window": 9, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "settings": {"attention.sliding_window": 9, "rope.freq_base": 1e6}
        | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    },
}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("gguf") / "mixed.gguf", kinds=MIXED)


def assert_same_as_twin(model, twin, prompt=CORPUS[1]):
    job = job_of(prompts=[prompt], logprobs=0, max_tokens=6)
    assert_same_reply(run_jobs(model, job)[0], twin, {"input_ids": torch.tensor([prompt_of(model, job)])})


def assert_close_to_twin(model, twin):
    """The kernels round the activations."""
    job = job_of(prompts=[CORPUS[0]], logprobs=0, max_tokens=16)
    [reply], prompt = run_jobs(model, job), prompt_of(model, job)
    expected = twin(torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    found = torch.tensor([score.token.logprob for score in reply.scores])
    assert (found - expected[range(16), reply.ids]).abs().max() < 0.06


def pooled(model, kind, texts, **fields):
    jobs = [kind(model="m", dialect="test", created=0, seed=0, prompts=[text], **fields) for text in texts]
    return torch.tensor(np.array([np.frombuffer(reply.vector, "<f4") for reply in run_jobs(model, *jobs)]))


@pytest.mark.parametrize("kind", [*MIXED, "F32", "MXFP4"])
def test_every_weight_keeps_its_exact_value(tmp_path, kind):
    data = blocks_of(np.random.default_rng(0).normal(size=(37, 512)).astype(np.float32), kind)
    stored = read_header([write_file(tmp_path / "one.gguf", "llama", {}, {"w": (data, kind)})]).tensors["w"]
    expected = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
    assert lazy_matrix(stored).floats().equal(expected)
    rows = np.random.default_rng(1).permutation(37)
    assert lazy_matrix(stored, rows).floats(slice(5, 20)).equal(expected[rows[5:20]])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_replies_as_its_twin(tmp_path, name):
    path, twin = write_model(tmp_path / "m.gguf", name.split()[0].rstrip(","), **ARCHITECTURES[name])
    model = load(path)
    assert (model.engine.info.kind, model.engine.info.fallback) == ("batching", "")
    assert_same_as_twin(model, twin)


def test_phi3_takes_its_short_rope_factors_for_a_short_context(tmp_path):
    path, twin = write_model(tmp_path / "m.gguf", "phi3", **PHI3)
    assert_same_as_twin(load(path, max_model_len=32), twin, "The quick brown fox")


@pytest.mark.parametrize("engine", ["batching", "stock"])
def test_a_file_of_mixed_types_is_not_rounded_again(mixed, engine):
    """Without the kernels the activations stay in float32, so only a change in the weights could show."""
    assert_same_as_twin(load(mixed.path, engine=engine, compile=False), mixed.twin)


@pytest.mark.parametrize("path", ["fused", "packed", "eager"])
def test_the_kernels_give_the_twins_log_probabilities_and_no_matrix_is_widened(mixed, monkeypatch, path):
    def few_rows(matrix, rows=slice(None), floats=LazyMatrix.floats):
        assert len(range(*rows.indices(matrix.shape[0]))) < 128
        return floats(matrix, rows)

    monkeypatch.setattr(LazyMatrix, "floats", few_rows)
    monkeypatch.delattr(Packed, "floats")
    assert_close_to_twin(load(mixed.path, path=path), mixed.twin)


@pytest.mark.parametrize("kinds", [("Q4_0", "Q4_1"), ("Q4_1", "Q4_0"), ("Q5_0", "Q5_1"), ("Q5_1", "Q5_0")])
def test_neighbouring_matrices_of_one_width_may_differ_in_their_offsets(tmp_path, kinds):
    path, twin = write_model(tmp_path / "m.gguf", kinds=kinds)
    assert_close_to_twin(load(path, path="fused"), twin)


def test_a_split_file_replies_as_a_whole_one(tmp_path):
    path, twin = write_model(tmp_path / "m.gguf", split_max_tensors=8, small_first_shard=True)
    assert path.name == "m-00001-of-00004.gguf"
    assert_same_as_twin(load(path), twin)


def test_a_prefix_is_cached_and_neither_that_nor_the_batch_changes_a_score(mixed):
    model, job = load(mixed.path, dtype="auto"), job_of(prompts=[" ".join(CORPUS)], logprobs=3)
    [alone] = run_jobs(model, job)
    again, *_ = run_jobs(model, job, *(job_of(prompts=[text]) for text in CORPUS[1:]))
    assert (alone.cached_tokens, again.cached_tokens >= 64) == (0, True)
    assert (again.ids, again.scores) == (alone.ids, alone.scores)


def test_a_reply_follows_a_schema(mixed):
    schema = {"type": "object", "properties": {"legs": {"enum": [2, 4]}, "wild": {"type": "boolean"}}}
    schema |= {"required": ["legs", "wild"], "additionalProperties": False}
    fields = {"constraint": Constraint("response_format", "json", schema), "sampling": Sampling(temperature=1)}
    job = job_of(messages=[{"role": "user", "content": "A fox?"}], max_tokens=200, ignore_eos=False, **fields)
    jsonschema.validate(json.loads(run_jobs(load(mixed.path), job)[0].text), schema)


def test_speculation_saves_steps_and_changes_nothing(mixed):
    few = protocol.Sampling(temperature=0, logit_bias={40: 20, 41: 20})  # So that a random model repeats itself.
    [plain], [speculative] = (
        run(load(mixed.path, speculate=speculate).engine, [protocol.Request(0, [40] * 9, sampling=few)], 64)
        for speculate in (False, True)
    )
    assert tokens_of(plain)[:64] == tokens_of(speculative)[:64]
    assert len(speculative) < 0.9 * len(plain)


def test_an_adapter_of_the_original_checkpoint_fits_the_file(tmp_path):
    from peft import LoraConfig, get_peft_model  # Its import takes seconds.

    path, twin = write_model(tmp_path / "m.gguf")
    adapted = get_peft_model(twin, LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    adapted.requires_grad_(False).save_pretrained(tmp_path / "adapter")
    model = load(path, lora=[f"own={tmp_path / 'adapter'}"])
    job = job_of(prompts=CORPUS[:1], logprobs=0, adapter="own")
    assert_same_reply(run_jobs(model, job)[0], adapted, {"input_ids": torch.tensor([prompt_of(model, job)])})


def test_a_second_start_builds_and_packs_nothing(mixed, monkeypatch):
    job = job_of(prompts=CORPUS[:1], logprobs=0)
    [first] = run_jobs(load(mixed.path), job)
    monkeypatch.setattr("worker.gguf.checkpoint.build_tokenizer", None)
    monkeypatch.setattr("worker.engine.quantized.store.pack_in_pieces", None)
    assert run_jobs(load(mixed.path), job)[0].scores == first.scores


def test_a_file_is_served_though_the_cache_cannot_be_written(tmp_path, cache):
    for name in ("gguf", "weights"):
        (cache / name).touch()
    path, twin = write_model(tmp_path / "m.gguf")
    assert_same_as_twin(load(path), twin)


def test_a_worker_serves_a_file_over_http(stack, mixed):
    stack.redis()
    stack.worker(mixed.path, name="m")
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "ignore_eos": True, "logprobs": True}
    reply = post(stack.gateway(), body | {"model": "m"}).json()
    assert len(reply["choices"][0]["logprobs"]["content"]) == 4


@pytest.mark.parametrize(
    ("architecture", "pooling", "written"),
    [
        ("bert", 1, {"tokenizer": "bert", "kinds": ["F16"]}),
        ("bert", 2, {"tokenizer": "bert", "kinds": ["Q8_0", "Q5_1"]}),
        ("nomic-bert", 1, {"tokenizer": "bert", "config": {"model_type": "nomic_bert"}}),
        ("qwen3", 3, {"config": {"head_dim": 16}, "metadata": {"tokenizer.ggml.add_eos_token": True}}),
    ],
)
def test_embeddings_are_pooled_as_the_file_says(tmp_path, architecture, pooling, written):
    settings = {"pooling_type": pooling, "rope.freq_base": 1000.0 if architecture == "nomic-bert" else None}
    path, twin = write_model(tmp_path / "m.gguf", architecture, auto_class="AutoModel", settings=settings, **written)
    model = load(path)
    for text, found in zip(CORPUS, pooled(model, EmbedJob, CORPUS), strict=True):
        states = twin(torch.tensor([model.text.vocabulary.encode(text, add_special_tokens=True)])).last_hidden_state[0]
        expected = {1: states.mean(dim=0), 2: states[0], 3: states[-1]}[pooling]
        assert (found - expected / expected.norm()).norm() < (0.03 if "Q8_0" in written.get("kinds", ()) else 1e-4)


@pytest.mark.parametrize("model_type", ["xlm-roberta", "bert"])
def test_an_encoder_reranks_as_its_twin(tmp_path, model_type, caplog):
    is_bert = model_type == "bert"
    config = {"model_type": model_type, "num_labels": 1}
    # XLM-RoBERTa counts positions from after its padding token's id.
    config |= {} if is_bert else {"max_position_embeddings": 516, "pad_token_id": 3, "type_vocab_size": 1}
    written = {"auto_class": "AutoModelForSequenceClassification", "tokenizer": "bert" if is_bert else "t5"}
    path, twin = write_model(tmp_path / "m.gguf", "bert", config=config, **written)
    model, texts = load(path), ["the fox", "a relay team"]
    pairs = model.text.vocabulary.encode_all(texts, "who", None)
    for (ids, types), found in zip(pairs, pooled(model, RerankJob, texts, query="who"), strict=True):
        inputs = {"input_ids": torch.tensor([ids]), "token_type_ids": torch.tensor([types])}
        if is_bert:  # The converter leaves BERT's pooler out.
            logits = twin.classifier(twin.bert(**inputs).last_hidden_state[:, 0])
        else:
            logits = twin(**inputs, position_ids=torch.arange(4, 4 + len(ids))[None]).logits
        assert float(found) == pytest.approx(float(logits.sigmoid()), abs=1e-4)
    assert ("without the model's pooling layer" in caplog.text) == is_bert


def test_qwen3_reranks_by_the_odds_of_yes_after_its_own_prompt(tmp_path):
    prompt, head = "<s>Judge: {query}\nThe document: {document}<|im_end|>yes or no?", torch.randn(2, 64) / 8
    path, twin = write_model(
        tmp_path / "m.gguf",
        "qwen3",
        auto_class="AutoModel",
        config={"head_dim": 16},
        settings={"pooling_type": 4},
        metadata={"tokenizer.chat_template.rerank": prompt},
        tensors={"cls.output.weight": vector(head.tolist())},
    )
    texts = ["the lazy dog", "a relay team passes the baton"]
    for text, found in zip(texts, pooled(load(path), RerankJob, texts, query="the fox?"), strict=True):
        ids = byte_level().encode(prompt.format(query="the fox?", document=text)).ids
        expected = (head @ twin(torch.tensor([ids])).last_hidden_state[0, -1]).softmax(dim=0)[0]
        assert float(found) == pytest.approx(float(expected), abs=1e-4)
