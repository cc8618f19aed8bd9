"""The llama-server that Baton fetches uses the processor, or else still runs and says why it is slow."""

import os
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from shared.settings import cache_dir
from shared.system import programs
from tests.worker.engine.external.gguf_files import finish, language_model
from tests.worker.support import job_of, load, run_jobs
from worker.engine.external import llama_build
from worker.engine.external.llama_build import find_build

pytestmark = pytest.mark.skipif("avx2" not in llama_build._processor_features(), reason="the kernels are for x86")


@pytest.fixture(autouse=True)
def fetched(monkeypatch):
    """The build of a machine that has no llama-server on PATH."""
    folders = [folder for folder in os.get_exec_path() if not shutil.which("llama-server", path=folder)]
    monkeypatch.setenv("PATH", ":".join(folders))
    return find_build(print)


@pytest.fixture(scope="module")
def file(smol, tmp_path_factory):
    finish(language_model(path := tmp_path_factory.mktemp("gguf") / "smol.gguf", smol, "Q5_0"))
    return path


@contextmanager
def serving(file, **settings):
    """The model, and its server's process."""
    others = set(psutil.Process().children())
    model = load(file, engine="llama.cpp", max_model_len=248, kv_cache_tokens=256, **settings)
    with closing(model.engine):
        [server] = set(psutil.Process().children()) - others
        yield model, server


def count(file):
    """The reply, the seconds of processor time that it took the server, and what `baton status` would say."""
    with serving(file) as (model, server):
        before = sum(server.cpu_times()[:2])
        [reply] = run_jobs(model, job_of(prompts=["1, 2, 3, 4, 5, 6,"], max_tokens=30))
        return reply.text, sum(server.cpu_times()[:2]) - before, model.engine.info.fallback


def assert_plain(build, cause):
    assert build.environment == {}
    assert "does not use the processor's AVX2" in build.fallback
    assert cause in build.fallback


def test_the_fetched_build_gives_the_plain_ones_reply_in_under_half_its_time(fetched, file, monkeypatch, caplog):
    text, seconds, fallback = count(file)
    monkeypatch.setenv("PATH", str(fetched.program.parent), prepend=":")  # One on PATH is run as it is.
    plain_text, plain_seconds, plain_fallback = count(file)
    assert text == plain_text
    assert text.startswith(" 7, 8, 9, 10,")
    assert seconds < plain_seconds / 2
    assert fallback == ""
    assert "does not use the processor's AVX2" in plain_fallback
    assert "take it off PATH" in plain_fallback
    assert caplog.text.count(plain_fallback) == 1


@pytest.mark.parametrize(("arguments", "is_off"), [("", True), ("--cache-type-v q8_0", False)])
def test_flash_attention_is_off_unless_the_cache_needs_it(file, arguments, is_off):
    with serving(file, llama_arguments=arguments) as (_, server):
        assert ("--flash-attn off" in " ".join(server.cmdline())) == is_off


def test_kernels_whose_sums_differ_from_the_servers_are_not_used(fetched, tmp_path, monkeypatch):
    real, folder = Path(fetched.environment["GGML_VARIANTS_FOLDER"]), tmp_path / "lib" / "ollama"
    folder.mkdir(parents=True)
    (folder / "libggml-base.so.0").symlink_to(real / "libggml-base.so.0")
    # A real variant, but for one function.
    wrong = "int ggml_backend_score() { return 1; } void ggml_vec_dot_q6_K_q8_K(int n, float* sum) { *sum = 1; }"
    linked = ["-Wl,--no-as-needed", real / "libggml-cpu-x64.so", f"-Wl,-rpath,{real}"]
    command = ["g++", "-shared", "-fPIC", *linked, "-o", folder / "libggml-cpu-wrong.so", "-x", "c", "-"]
    subprocess.run(command, input=wrong, text=True, check=True)
    monkeypatch.setattr(llama_build, "fetch", lambda *_: tmp_path)
    assert_plain(find_build(print), "ggml_vec_dot_q6_K_q8_K differs from the server's own")


def test_kernels_that_cannot_be_loaded_are_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(llama_build, "fetch", lambda *_: tmp_path)
    assert_plain(find_build(print), "cannot load")


def test_without_a_compiler_the_plain_build_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(llama_build, "cache_dir", lambda: tmp_path)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_plain(find_build(print), "there is no C++ compiler")


def test_a_network_that_never_answers_leaves_the_plain_build(tmp_path, monkeypatch):
    (tmp_path / "programs").mkdir()
    (tmp_path / "programs" / "llama.cpp").symlink_to(cache_dir() / "programs" / "llama.cpp")
    monkeypatch.setattr(programs, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(llama_build, "_KERNELS_PATIENCE", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name in ("https_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{silent.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert_plain(find_build(print), "fetching ggml-kernels timed out")
    assert not (tmp_path / "programs" / "ggml-kernels" / ".complete").exists(), "the next start must try again"


def test_a_fetched_build_that_does_not_list_its_instructions_still_gets_the_kernels(fetched, monkeypatch):
    start = llama_build._start_empty
    monkeypatch.setattr(
        llama_build, "_start_empty", lambda *given: [line for line in start(*given) if "system_info" not in line]
    )
    assert find_build(print).environment == fetched.environment != {}
