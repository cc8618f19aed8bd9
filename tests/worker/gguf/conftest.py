import pytest

from shared.settings import cache_dir


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Where the tokenisers and packed weights of this test go."""
    folder = tmp_path / "cache"
    folder.mkdir()
    (kernels := cache_dir() / "kernels").mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(kernels)  # They take long to compile.
    monkeypatch.setattr("worker.backends.source.cache_dir", lambda: folder)
    return folder
