import pytest

from tests.models.vision_checkpoints import write_vision
from worker.checkpoint import locate


@pytest.fixture(scope="session")
def tiny_llava(tmp_path_factory):
    return write_vision(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture(scope="session")
def minilm():
    return locate("sentence-transformers/all-MiniLM-L6-v2", print)
