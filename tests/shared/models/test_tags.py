"""Names as Ollama's clients write them."""

import pytest

from shared.models.tags import match_name, with_tag

SERVED = ["Qwen", "qwen", "llama:8b", "Org/Model-GGUF:Q4_K_M", "Org/Model", "a", "a:latest", "old:latest"]


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ("qwen:latest", "qwen"),
        ("Qwen:latest", "Qwen"),
        ("LLAMA:8B", "llama:8b"),
        ("library/llama:8b", "llama:8b"),
        ("registry.ollama.ai/library/llama:8b", "llama:8b"),
        ("registry.ollama.ai/org/model", "Org/Model"),
        ("hf.co/org/model:latest", "Org/Model"),
        ("huggingface.co/Org/Model-GGUF:q4_k_m", "Org/Model-GGUF:Q4_K_M"),
        ("a:latest", "a:latest"),
        ("old", "old:latest"),
        ("llama", None),
        ("qwen:8b", None),
        ("model", None),
        ("example.test/org/model", None),
    ],
)
def test_a_name_stands_for_the_served_one_that_is_spelled_most_like_it(asked, meant):
    assert match_name(asked, SERVED) == meant


def test_a_hosts_port_is_not_a_tag():
    assert list(map(with_tag, ["a", "a:b", "host:5000/a/b"])) == ["a:latest", "a:b", "host:5000/a/b:latest"]
