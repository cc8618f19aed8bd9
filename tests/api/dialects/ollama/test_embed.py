"""`/api/embed` and `/api/embeddings`."""

import json
import math
import shutil

import pytest

from tests.api.dialects.ollama.support import whole


def test_embed_gives_the_vectors_of_openais_route_and_an_empty_request_gives_none(fleet):
    theirs = fleet.openai.embeddings.create(model="minilm", input=["one", "two"])
    reply = whole(fleet.gateway, "embed", model="MiniLM:latest", input=["one", "two"])
    assert reply["embeddings"] == [pytest.approx(one.embedding, abs=1e-5) for one in theirs.data]
    assert (reply["model"], reply["prompt_eval_count"]) == ("MiniLM:latest", theirs.usage.prompt_tokens)
    assert reply["total_duration"] > reply["load_duration"] > 0
    assert len(whole(fleet.gateway, "embed", model="minilm", input=["a"] * 60)["embeddings"]) == 60
    for nothing in ("", [], None):
        assert whole(fleet.gateway, "embed", model="minilm", input=nothing) == {"model": "minilm", "embeddings": []}
    assert whole(fleet.gateway, "embeddings", model="minilm") == {"embedding": []}


def test_more_dimensions_than_the_model_has_give_its_whole_vector(fleet):
    [vector] = whole(fleet.gateway, "embed", model="minilm", input="one", dimensions=1536)["embeddings"]
    assert len(vector) == 384


def test_only_the_newer_route_brings_vectors_to_unit_length_and_again_after_cutting(stack, minilm, tmp_path):
    folder = shutil.copytree(minilm, tmp_path / "unscaled")
    modules = [one for one in json.loads((folder / "modules.json").read_text()) if "Normalize" not in one["type"]]
    (folder / "modules.json").chmod(0o644)
    (folder / "modules.json").write_text(json.dumps(modules))
    stack.redis()
    stack.worker(folder, worker_ttl=20)
    gateway = stack.gateway()
    own = whole(gateway, "embeddings", model="tiny", prompt="one")["embedding"]
    assert math.hypot(*own) > 2
    for size in (384, 8):
        [unit] = whole(gateway, "embed", model="tiny", input="one", dimensions=size)["embeddings"]
        assert unit == pytest.approx([one / math.hypot(*own[:size]) for one in own[:size]], abs=1e-5)
