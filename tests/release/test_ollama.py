"""Ollama's routes, which the release lacks, work with the release's workers."""

from tests.api.dialects.ollama.support import DURATIONS, JOBS, by_name, send, whole


def test_a_released_worker_serves_ollamas_routes_though_its_card_has_no_facts(release, stack, tiny, minilm):
    stack.redis()
    models = {"tiny": tiny, "minilm": minilm}
    workers = {name: release.worker(stack, folder, name=name, worker_ttl=30) for name, folder in models.items()}
    gateway = stack.gateway(queue_timeout=5)
    for name, worker in workers.items():
        stack.wait_until_ready(worker, name)

    for route in ("tags", "ps"):
        digests = {name: model["digest"] for name, model in by_name(gateway, route).items()}
        assert (set(digests), len(set(digests.values()))) == ({"tiny:latest", "minilm:latest"}, 2)
    shown = whole(gateway, "show", model="tiny:latest")
    info = shown["model_info"]
    assert info[f"{info['general.architecture']}.context_length"] == 2048
    assert shown["capabilities"] == ["completion", "tools"]

    options = {"num_predict": 3, "num_ctx": 8192, "repeat_penalty": 1.1, "temperature": 0}
    for route, fields in (("chat", {}), ("generate", {}), ("generate", {"raw": True})):
        reply = whole(gateway, route, **JOBS[route] | fields | {"options": options})
        assert (reply["eval_count"], all(map(reply.get, DURATIONS))) == (3, True)
    # It would pass over a `num_ctx` that is a limit, so that job is left for a newer worker.
    limited = send(gateway, "chat", JOBS["chat"] | {"options": options | {"num_ctx": 300}})
    assert "Every worker for tiny was busy" in limited.json()["error"]
    assert whole(gateway, "chat", model="tiny")["done_reason"] == "load"
    long = whole(gateway, "embed", model="minilm", input="word " * 1000, options=options)
    assert len(long["embeddings"][0]) == 384
