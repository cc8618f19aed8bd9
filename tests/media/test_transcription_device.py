"""Whisper's device, on a machine that has a GPU."""

import ctypes
import subprocess

import ctranslate2
import pytest

from shared.errors import FatalError
from worker.engine.fallbacks import Fallbacks
from worker.media.transcription import device
from worker.media.transcription.device import choose_device


@pytest.fixture(autouse=True)
def _gpu(monkeypatch, tmp_path):
    """With a library of this test's own name, since one that a process has opened stays open."""
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 2)
    monkeypatch.setattr(device, "_CUBLAS", f"lib{tmp_path.name}.so.12")


def test_without_cublas_whisper_takes_the_cpu_and_says_what_to_install_unless_a_gpu_was_asked_for():
    assert choose_device("cpu", Fallbacks("eager")) == ("cpu", 0)
    fallbacks = Fallbacks("auto")
    assert choose_device("auto", fallbacks) == ("cpu", 0)
    assert "pip install nvidia-cublas-cu12" in str(fallbacks)
    with pytest.raises(FatalError, match=r"--device is cuda:1, but .* pip install nvidia-cublas-cu12"):
        choose_device("cuda:1", fallbacks)


def test_the_cublas_that_pip_installed_is_opened_so_that_ctranslate2_finds_it_by_name(tmp_path, monkeypatch):
    name, record = device._CUBLAS, tmp_path / "nvidia_cublas_cu12-12.9.dist-info" / "RECORD"
    subprocess.run(["cc", "-shared", "-xc", "/dev/null", f"-Wl,-soname,{name}", "-o", tmp_path / name], check=True)
    record.parent.mkdir()
    record.write_text(f"{name},,")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(OSError, match="cannot open"):
        ctypes.CDLL(name)
    assert [choose_device(asked, Fallbacks("auto")) for asked in ("auto", "cuda:1")] == [("cuda", 0), ("cuda", 1)]
    assert ctypes.CDLL(name)
