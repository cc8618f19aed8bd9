"""Embeddings and reranking, against sentence-transformers."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import torch

from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from bench.harness.workers import Quirks
from shared.jobs import EmbedJob
from tests.client import http, post
from tests.worker.support import job_of, load, run_jobs
from worker.loading.checkpoint import locate

TEXTS = [
    "cat",
    "The baton changed hands cleanly.",
    " Ünïcödé, 한국어 and 😀 ",
    "word " * 200,
    "",
    "query: How far is it?",
]
SOURCES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "ranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


def peer():
    """Its import takes seconds, which the processes that run other tests need not spend."""
    return import_module("sentence_transformers")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folders = {name: locate(source, print) for name, source in SOURCES.items()}
    with Stack(tmp_path_factory.mktemp("pooling")) as stack:
        stack.redis()
        for name, folder in folders.items():
            stack.worker(folder, name=name, dtype="auto", worker_ttl=10)
        stack.worker(folders["minilm"], name="cutting", dtype="auto", worker_ttl=10, truncate=True)
        stack.worker(folders["ranker"], name="easy", dtype="auto", worker_ttl=10, truncate=True, normalize_scores=True)
        gateway = stack.gateway()
        with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
            yield SimpleNamespace(gateway=gateway, client=client, folders=folders)


def embed(fleet, texts, model="minilm", **fields):
    reply = fleet.client.embeddings.create(model=model, input=texts, **fields)
    assert [one.index for one in reply.data] == list(range(len(reply.data)))
    return np.array([one.embedding for one in reply.data])


@pytest.mark.parametrize("name", ["minilm", "e5"])
def test_vectors_equal_sentence_transformers(fleet, name):
    vectors, expected = embed(fleet, TEXTS, name), peer().SentenceTransformer(str(fleet.folders[name])).encode(TEXTS)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert (vectors * expected).sum(axis=1).min() > 0.9999


@pytest.mark.parametrize("mode", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_the_models_own_pooling_dense_layer_and_prompt_are_used(minilm, tmp_path, mode):
    torch.manual_seed(0)
    modules = peer().sentence_transformer.modules
    stages = [modules.Transformer(str(minilm)), modules.Pooling(384, mode), modules.Dense(384, 24)]
    reference = peer().SentenceTransformer(modules=stages, prompts={"query": "Find: "}, default_prompt_name="query")
    reference.save(str(tmp_path), create_model_card=False)
    replies = run_jobs(load(tmp_path), *(job_of(prompts=[text]).recast(EmbedJob) for text in TEXTS[:3]))
    vectors = np.array([np.frombuffer(reply.vector, "<f4") for reply in replies])
    assert vectors == pytest.approx(reference.encode(TEXTS[:3]), abs=1e-4)


def test_an_older_pooling_file_that_says_cls_is_followed(minilm, tmp_path):
    shutil.copytree(minilm, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "1_Pooling" / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    )
    [reply] = run_jobs(load(tmp_path), job_of(prompts=TEXTS[1:2]).recast(EmbedJob))
    assert np.frombuffer(reply.vector, "<f4") @ peer().SentenceTransformer(str(tmp_path)).encode(TEXTS[1]) > 0.9999


def test_base64_is_the_float_reply_in_little_endian_float32(fleet):
    body = {"model": "minilm", "input": "cat"}
    floats, packed = (post(fleet.gateway, body | {"encoding_format": kind}).json() for kind in ("float", "base64"))
    raw = base64.b64decode(packed["data"][0]["embedding"])
    assert len(raw) == 1536
    assert np.frombuffer(raw, "<f4").tolist() == floats["data"][0]["embedding"]
    assert floats["usage"] == {"prompt_tokens": 3, "total_tokens": 3}


def test_fewer_dimensions_are_the_first_ones_at_unit_length(fleet):
    [whole], [short] = embed(fleet, "cat"), embed(fleet, "cat", dimensions=64)
    assert short == pytest.approx(whole[:64] / np.linalg.norm(whole[:64]), abs=1e-6)


def test_a_vector_does_not_depend_on_its_neighbours(fleet):
    [alone] = embed(fleet, "cat")
    with ThreadPoolExecutor(8) as pool:
        for texts, vectors in zip(
            lists := [TEXTS, TEXTS[::-1]] * 4, pool.map(lambda t: embed(fleet, t), lists), strict=True
        ):
            assert vectors[texts.index("cat")] == pytest.approx(alone, abs=1e-5)


def test_a_long_text_is_refused_unless_the_client_asks_to_have_it_cut(fleet):
    assert post(fleet.gateway, {"model": "minilm", "input": "a " * 254}).json()["usage"]["prompt_tokens"] == 256
    reference = peer().SentenceTransformer(str(fleet.folders["minilm"]))
    for words in (255, 511, 3000, 10**6):
        body = {"model": "minilm", "input": ["cat", "a " * words]}
        error = post(fleet.gateway, body).json()["error"]
        assert (error["code"], error["param"], "takes 256 tokens" in error["message"]) == (
            "context_length_exceeded",
            "input[1]",
            True,
        )
        cut = post(fleet.gateway, body | {"truncate": True}).json()
        assert cut["usage"]["prompt_tokens"] == 3 + 256
        assert cut["data"][1]["embedding"] @ reference.encode("a " * 300) > 0.9999


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": [9906, 1917]}, "check_embedding_ctx_length=False"),
        ({"input": [[9906], [60000]]}, "check_embedding_ctx_length=False"),
        ({"input": []}, "at least 1"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": "a", "dimensions": 385}, "have 384"),
        ({"input": "a", "stream": True}, "stream"),
        ({"input": "a " * 300}, "--truncate"),
        ({"input": "a " * 10**5}, "--truncate"),
        ({"input": "a " * 300, "model": "cutting", "truncate": False}, "takes 256 tokens"),
        ({"input": "a", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        ({"input": "a", "truncation_side": "left"}, "truncation_side"),
        ({"input": "a", "add_special_tokens": False}, "add_special_tokens"),
        ({"prompt": "a"}, "/v1/embeddings"),
        ({"query": "a", "documents": ["b"]}, "/v1/embeddings"),
        ({"query": "a", "documents": [{"title": "b"}], "model": "ranker"}, "documents[0]"),
        ({"query": "a", "documents": ["b " * 600], "model": "ranker"}, "604 tokens with the query"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400(fleet, body, words):
    response = post(fleet.gateway, {"model": "minilm"} | body)
    assert (response.status_code, words in response.json()["error"]["message"]) == (400, True), response.text


def test_rerank_scores_equal_sentence_transformers(fleet):
    query, documents = "What is passed in a relay?", [*TEXTS, "Runners pass a baton in a relay race."]
    expected = peer().CrossEncoder(str(fleet.folders["ranker"])).predict([(query, text) for text in documents])
    body = {"model": "ranker", "query": query, "documents": documents}
    results = post(fleet.gateway, body).json()["results"]
    assert [one["index"] for one in results] == np.argsort(-expected).tolist()
    assert [one["relevance_score"] for one in results] == pytest.approx(sorted(expected, reverse=True), abs=1e-3)
    assert results[0]["document"] == {"text": documents[-1]}
    brief = body | {"documents": [{"text": text} for text in documents], "top_n": 1, "return_documents": False}
    url = post(fleet.gateway, brief, {"prefer": "respond-async"}).json()["url"]
    result = wait_until(lambda: http.get(fleet.gateway.url + url).json()["result"])
    assert result["results"] == [{"index": 6, "relevance_score": pytest.approx(expected[6], abs=1e-3)}]


@pytest.mark.parametrize("words", [300, 10**5])
def test_a_models_setting_cuts_a_long_text_for_every_client(fleet, words):
    asked = embed(fleet, "a " * words, extra_body={"truncate": True})
    assert embed(fleet, "a " * words, "cutting") == pytest.approx(asked, abs=1e-6)


def scores(fleet, documents, model="ranker", **fields):
    results = post(fleet.gateway, {"model": model, "query": "baton", "documents": documents} | fields).json()["results"]
    return np.array([one["relevance_score"] for one in results])


def test_a_request_can_say_how_many_tokens_to_keep(fleet):
    text = "one two three four five six "
    cut = embed(fleet, text, extra_body={"truncate_prompt_tokens": 5})
    assert cut == pytest.approx(embed(fleet, "one two three"), abs=1e-6)
    assert post(fleet.gateway, {"model": "minilm", "input": "a " * 999, "truncate_prompt_tokens": -1}).is_success
    assert scores(fleet, [text * 999], max_tokens_per_doc=2) == pytest.approx(scores(fleet, ["one two"]), abs=1e-4)
    assert scores(fleet, [text], truncate_prompt_tokens=7) == pytest.approx(scores(fleet, ["one two three"]), abs=1e-4)


def test_scores_can_be_had_from_0_to_1(fleet):
    logits = scores(fleet, TEXTS)
    assert logits.min() < 0
    for asked in ({"normalize": True}, {"use_activation": True}, {"raw_scores": False}, {"model": "easy"}):
        assert scores(fleet, TEXTS, **asked) == pytest.approx(1 / (1 + np.exp(-logits)), abs=1e-5)
    assert scores(fleet, TEXTS, "easy", normalize=False) == pytest.approx(logits, abs=1e-4)


def test_open_webuis_request_gets_a_score_for_each_of_its_long_chunks(fleet):
    chunks = ["Bread rises because of yeast. " * 200, "Paris is the capital of France. " * 200]
    body = {"model": "easy", "query": "What is the capital of France?", "documents": chunks, "top_n": len(chunks)}
    results = post(fleet.gateway, body, {"authorization": "Bearer none"}).json()["results"]
    bread, paris = (one["relevance_score"] for one in sorted(results, key=lambda one: one["index"]))
    assert 0 <= bread < 0.5 < paris <= 1


def test_a_large_request_goes_on_from_where_its_worker_died(stack, minilm):
    redis, body = stack.redis(), {"model": "tiny", "input": [f"Text number {n}" for n in range(1000)]}
    first, gateway = stack.worker(minilm, Quirks(0.2), max_step_tokens=256), stack.gateway()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, gateway, body)
        wait_until(lambda: any(redis.client.xlen(log) > 3 for log in redis.client.keys("*:log:*")))
        first.kill()
        second = stack.worker(minilm)
        survived, undisturbed = reply.result().json(), post(gateway, body).json()
    assert "taking over after chunk" in second.log
    assert survived["usage"] == undisturbed["usage"]
    vectors = [np.array([one["embedding"] for one in reply["data"]]) for reply in (survived, undisturbed)]
    assert vectors[0].shape == (1000, 384)
    assert np.abs(vectors[0] - vectors[1]).max() < 1e-5
