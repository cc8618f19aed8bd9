"""The routes that list and show models, and Ollama's names on the other routes."""

import json
import re
import signal
from datetime import UTC, datetime

import pytest
from safetensors.torch import load_file

from bench.harness.checkpoints import byte_tokenizer, write_tiny
from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from tests.api.dialects.ollama.support import by_name, get, refused, send, whole
from tests.api.dialects.samples import user
from tests.client import http
from tests.worker.engine.bridge.test_lora import CONFIGS, adapted


def test_the_root_tells_ollamas_clients_that_it_runs_and_gives_others_the_page(fleet):
    def root(**headers):
        return http.get(fleet.gateway.url, headers=headers).text

    assert http.head(fleet.gateway.url).status_code == 200
    assert root(accept="application/json") == root(**{"user-agent": "ollama/0.24.0"}) == "Ollama is running"
    assert "<title>Baton" in root() == root(accept="text/html,application/xhtml+xml,*/*;q=0.8")


def test_the_version_is_three_numbers_that_copilot_accepts(fleet):
    assert tuple(map(int, get(fleet.gateway, "version")["version"].split("."))) >= (0, 6, 4)


def test_tags_lists_every_name_with_its_tag_and_its_true_facts(fleet, tiny):
    models = by_name(fleet.gateway, "tags")
    assert {name: set(models[f"{name}:latest"]["capabilities"]) for name in ("tiny", "parrot", "llava", "minilm")} == {
        "tiny": {"completion", "tools"},
        "parrot": {"completion", "tools", "thinking"},
        "llava": {"completion", "tools", "vision"},
        "minilm": {"embedding"},
    }
    model, file = models["tiny:latest"], tiny / "model.safetensors"
    assert (model["name"], model["size"]) == ("tiny:latest", file.stat().st_size)
    assert model["details"] == {
        "parent_model": "",
        "format": "safetensors",
        "family": "llama",
        "families": ["llama"],
        "parameter_size": f"{sum(one.numel() for one in load_file(file).values()) / 1000:.1f}K",
        "quantization_level": "F32",
        "context_length": 2048,
        "embedding_length": 64,
    }
    assert models["minilm:latest"]["details"]["parameter_size"] == "22.7M"
    assert re.fullmatch("[0-9a-f]{64}", model["digest"])
    assert models["small:latest"]["digest"] == model["digest"] != models["parrot:latest"]["digest"]
    assert 0 <= (datetime.now(UTC) - datetime.fromisoformat(model["modified_at"])).total_seconds() < 3600
    assert http.head(f"{fleet.gateway.url}/api/tags").status_code == 200


def test_copilot_finds_each_listed_models_context_and_can_use_its_name_on_openais_routes(fleet):
    for name in by_name(fleet.gateway, "tags"):
        info = whole(fleet.gateway, "show", model=name)["model_info"]
        assert (
            info[f"{info['general.architecture']}.context_length"] == fleet.openai.models.retrieve(name).max_model_len
        )
    asked = {"messages": user("«hello»"), "max_tokens": 9}
    assert fleet.openai.chat.completions.create(model="parrot:latest", **asked).choices[0].message.content == "hello"
    assert fleet.anthropic.messages.create(model="library/PARROT", **asked).content[0].text == "hello"


def test_show_gives_a_model_files_defaults_and_shows_a_model_that_has_not_loaded(stack, tiny, tmp_path):
    (folder := tmp_path / "models").mkdir()
    spec = {"baton": 1, "source": str(tiny), "system_prompt": "Be brief"}
    spec["defaults"] = {"temperature": 0.5, "repetition_penalty": 1.1, "stop": ['a "b"', "c"]}
    (folder / "filed.yaml").write_text(json.dumps(spec | {"name": "Org/Filed:q4"}))
    stack.redis()
    gateway = stack.gateway(models_dir=folder)
    [listed] = get(gateway, "tags")["models"]
    assert (listed["name"], len(listed["digest"]), get(gateway, "ps")["models"]) == ("Org/Filed:q4", 64, [])
    assert whole(gateway, "show", model="Org/Filed:q4")["capabilities"] == []
    assert whole(gateway, "generate", model="Org/Filed:q4", keep_alive=0)["done_reason"] == "unload"

    worker = stack.baton("worker", str(folder / "filed.yaml"), redis_url=stack.redis_url, device="cpu", threads=1)
    assert whole(gateway, "generate", model="hf.co/org/filed:Q4")["done_reason"] == "load"
    shown = whole(gateway, "show", name="hf.co/org/filed:Q4")
    assert [line.split(maxsplit=1) for line in shown["parameters"].splitlines()] == [
        ["num_ctx", "2048"],
        ["temperature", "0.5"],
        ["repeat_penalty", "1.1"],
        ["stop", '"a \\"b\\""'],
        ["stop", '"c"'],
    ]
    assert (shown["system"], ".Suffix" in shown["template"]) == ("Be brief", False)

    [running] = get(gateway, "ps")["models"]
    assert (running["model"], running["context_length"], running["size_vram"]) == ("Org/Filed:q4", 2048, 0)
    assert datetime.fromisoformat(running["expires_at"]) > datetime.now(UTC)
    worker.signal(signal.SIGTERM)
    assert (worker.wait(), get(gateway, "ps")["models"], len(get(gateway, "tags")["models"])) == (0, [], 1)


def test_an_adapter_has_its_own_digest_and_runs_only_while_a_worker_has_it(team, tiny, tmp_path):
    adapted(tiny, tmp_path / "a", **CONFIGS["plain"])
    team.worker()
    owner, gateway = team.worker(lora=f"tuned={tmp_path / 'a'}"), team.stack.gateway()
    wait_until(lambda: "tuned:latest" in by_name(gateway, "ps"))
    assert len({model["digest"] for model in get(gateway, "tags")["models"]}) == 2
    owner.signal(signal.SIGTERM)
    assert (owner.wait(), list(by_name(gateway, "ps"))) == (0, ["tiny:latest"])


@pytest.mark.parametrize(
    ("method", "route", "status", "words"),
    [
        *(("POST", route, 400, "baton models add") for route in ("push", "create", "copy", "blobs/sha256:0")),
        ("GET", "chat", 405, "no route"),
        ("POST", "tags", 405, "no route"),
        ("POST", "me", 404, "no route"),
    ],
)
def test_any_other_route_of_ollamas_is_an_error_in_its_shape(fleet, method, route, status, words):
    response = http.request(method, f"{fleet.gateway.url}/api/{route}", json={"model": "tiny"})
    assert (response.status_code, words in response.json()["error"]) == (status, True)


def test_show_needs_a_model_and_fastchats_routes_under_api_keep_their_shape(fleet):
    assert refused(fleet.gateway, "show").startswith("model:")
    assert send(fleet.gateway, "v1/token_check", {}).json()["error"]["param"] == "prompts"


def test_a_model_that_can_fill_in_the_middle_says_so_as_continue_looks_for_it_and_does(stack, tmp_path):
    folder, tokenizer = write_tiny(tmp_path / "coder", vocab_size=261), byte_tokenizer()
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    stack.redis()
    stack.worker(folder, Quirks(is_parrot=True), worker_ttl=20)
    gateway = stack.gateway()
    shown = whole(gateway, "show", name="tiny")
    assert ("insert" in shown["capabilities"], ".Suffix" in shown["template"]) == (True, True)
    reply = whole(gateway, "generate", model="tiny", prompt="before ", suffix="«after»")
    assert (reply["response"], reply["prompt_eval_count"]) == ("after", len("before «after»".encode()) + 3)
