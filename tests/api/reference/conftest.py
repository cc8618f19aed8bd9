from types import SimpleNamespace

import pytest

from bench.harness.checkpoints import byte_tokenizer, write_tiny
from bench.harness.pipelines import write_tiny_pipeline
from bench.harness.stack import Stack
from tests.media.test_speech_models import write_vits
from tests.team import Team
from worker.loading.checkpoint import locate


def write_coder(folder):
    """A chat model that can fill in the middle too."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], special_tokens=True)
    write_tiny(folder, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def fleet(tmp_path_factory, minilm, tiny_llava):
    """A model of each kind, behind a gateway with --auth. Every name begins with `private-`."""
    root = tmp_path_factory.mktemp("reference")
    folders = {
        "private-whisper": locate("openai/whisper-tiny", print),
        "private-painter": write_tiny_pipeline(root / "painter"),
        "private-embedder": minilm,
        "private-ranker": locate("cross-encoder/ms-marco-MiniLM-L6-v2", print),
        "private-voice": write_vits(tmp_path_factory.mktemp("voice")),
        "private-coder": write_coder(root / "coder"),
        "private-llava": tiny_llava,
    }
    with Stack(root) as stack:
        team = Team(stack, None)
        usual = {"redis_url": stack.redis_url, "device": "cpu", "threads": 1, "worker_ttl": 60}
        workers = {name: stack.baton("worker", str(folder), name=name, **usual) for name, folder in folders.items()}
        gateway = stack.gateway(auth=True)
        key = team.key("root", gateway, admin=True)
        for name, worker in workers.items():
            stack.wait_until_ready(worker, name)
        yield SimpleNamespace(team=team, url=gateway.url, gateway=gateway, key=key)
