"""The CPU kernels in builds that this machine would not choose: with sanitizers, without AVX, and with more."""

import gc
import os
import platform
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from bench.harness.checkpoints import write_tiny
from tests.worker.engine.cpu.compiler import compiled, run_cached
from tests.worker.engine.quantized.support import FORMATS, check_cpu_products
from tests.worker.engine.support import FAMILIES, GEMMA4, HYBRIDS, engine_for, generate, reference_model
from tests.worker.engine.test_parity import MIXED, check_parity, expected_of
from worker.engine.cpu import attention, build, fused, library, packing
from worker.engine.options import EngineOptions
from worker.engine.protocol import Sampling

SANITIZED = "g++ -fsanitize=address,undefined -fno-sanitize-recover=all -g1"
PASSED = "Parity holds."


def check_both_paths(scratch, monkeypatch):
    """Gemma 2 has a window and a soft cap, and Qwen2 has biases and a tied embedding. The others have between them all
    the kinds of layer that there are."""
    for path, family in (("fused", "gemma2"), ("packed", "qwen2")):
        folder = write_tiny(scratch / family, family, **FAMILIES[family])
        settings = {"path": path, "cache_dir": scratch, "kv_cache_tokens": 176}
        engine = engine_for(folder, threads=2, **settings)
        with monkeypatch.context() as patches:
            check_parity(engine, MIXED, expected_of(reference_model(folder), MIXED), patches)
        # Narrow types give other tokens. Loading still compares their logits with transformers', and raises.
        for quantize in (None, "int8", "int4"):
            engine = engine_for(folder, dtype="bfloat16", quantize=quantize, **settings)
            generate(engine, MIXED, 4, sampling=Sampling(top_k=20, top_p=0.9, repetition_penalty=1.2))
    others = [(family, HYBRIDS[family]) for family in ("qwen3_5_moe_text", "lfm2")]
    for number, (family, config) in enumerate(others + [("gemma4_text", config) for config in GEMMA4.values()]):
        folder = write_tiny(scratch / str(number), family, **config)
        for numerics in ({}, {"dtype": "bfloat16", "quantize": "int8"}):
            generate(engine_for(folder, path="fused", cache_dir=scratch, threads=2, **numerics), MIXED, 4)
    packer = packing.Packer(library.Kernels(torch.bfloat16, EngineOptions(cache_dir=scratch)))
    for form in FORMATS.values():
        check_cpu_products(packer, form)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="here every other test runs the portable kernels")
def test_the_portable_kernels_equal_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "g++ -mno-avx")
    monkeypatch.setattr(build, "_run", run_cached)
    assert library.Kernels(torch.float32, EngineOptions(cache_dir=tmp_path)).lanes == 4
    check_both_paths(tmp_path, monkeypatch)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize("flag", ["", "-DVNNI"])
def test_the_avx512_products_are_right_on_emulated_vectors(tmp_path, monkeypatch, flag):
    monkeypatch.setenv("CXX", f"g++ -mno-avx -Wno-psabi {flag} -include {Path(__file__).with_name('wide_vectors.h')}")
    monkeypatch.setattr(build, "_FLAGS", [*build._FLAGS, "-O0"])
    monkeypatch.setattr(build, "_run", run_cached)
    kernels = library.Kernels(torch.bfloat16, EngineOptions(cache_dir=tmp_path))
    assert kernels.lanes == 16
    for form in FORMATS.values():
        check_cpu_products(packing.Packer(kernels), form)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize(
    ("processor", "instruction"),
    [("skylake-avx512", "vpmaddubsw.*zmm"), ("cooperlake", "vpdpbusd.*zmm"), ("alderlake", "vpdpbusd.*ymm")],
)
def test_the_kernels_compile_to_each_processors_own_byte_products(processor, instruction):
    flags = [*build._FLAGS, "-O0", f"-march={processor}", "-DSTORE_BF16=1", "-S"]
    assert re.search(instruction, compiled(["g++", *flags, str(build._SOURCES / "kernels.cpp")]).read_text())


def test_a_kept_build_is_made_again_when_its_header_changes_and_goes_after_a_week_unused(tmp_path, monkeypatch):
    def built(number):
        (tmp_path / "number.h").write_text(f"#define NUMBER {number}")
        return compiled(["g++", "-S", str(source)])

    monkeypatch.setattr("tests.worker.engine.cpu.compiler.cache_dir", lambda: tmp_path)
    (source := tmp_path / "one.cpp").write_text('#include "number.h"\nint one() { return NUMBER; }')
    unused, recent, used = built(1001), built(1002), built(1003)
    assert "1002" in recent.read_text()
    for file, days in ((unused, 8), (recent, 6), (used, 8)):
        os.utime(file, (time.time() - days * 86400,) * 2)
    assert built(1003) == used
    assert set(used.parent.iterdir()) == {recent, used}


def test_of_workers_that_start_together_one_compiles_and_none_waits_for_ever(tmp_path, monkeypatch):
    (source := tmp_path / "one.cpp").write_text("int one() { return 1; }")
    commands, run = [], build._run
    monkeypatch.setattr(build, "_run", lambda command: (commands.append(command), run(command)))
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: build.compile_once(source, ["-shared"], tmp_path / "a.so"), range(3)))
    assert len(commands) == 1

    monkeypatch.setattr(build, "_LONGEST_WAIT", 0.01)
    with FileLock(tmp_path / "b.lock"):
        build.compile_once(source, ["-shared"], tmp_path / "b.so")
    assert sorted(file.name for file in tmp_path.glob("*.so")) == ["a.so", "b.so"]


@pytest.mark.skipif(sys.platform != "linux", reason="the sanitizer is loaded by LD_PRELOAD")
def test_the_sanitizers_find_nothing_in_a_parity_run_but_do_find_a_planted_overrun(tmp_path):
    # ASan must be a process's first library, and it needs libstdc++ from the start in order to follow exceptions.
    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {"CXX": SANITIZED, "LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", __name__, tmp_path]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    before, passed, after = result.stderr.partition(PASSED)
    assert passed, before
    assert [b"__ubsan_handle" in file.read_bytes() for file in tmp_path.glob("kernels/*.so")] == [True, True]
    assert "AddressSanitizer: heap-buffer-overflow" in after
    assert "READ of size" in after
    assert "run_embedding" in after


def run_sanitized(scratch):
    gc.freeze()  # Or each model that is loaded would have the collector walk all that has been imported.
    patches = pytest.MonkeyPatch()
    patches.setattr(build, "_FLAGS", [*build._FLAGS, "-O0"])  # With sanitizers, optimising is slow.
    patches.setattr(build, "_run", run_cached)
    patches.delenv("LD_PRELOAD")  # Or the compiler would run on ASan's slow heap too.
    # ASan guards the ends of heap blocks only, so each matrix and each layer's pages get a block of their own.
    patches.setattr(packing, "_BLOCK_BYTES", 0)
    for module in (attention, fused, packing):
        patches.setattr(module, "reserve", lambda size, **_: torch.zeros(size, dtype=torch.uint8))
    check_both_paths(scratch, patches)
    print(PASSED, file=sys.stderr, flush=True)

    kernels = library.Kernels(torch.float32, EngineOptions(cache_dir=scratch))
    matrix = packing.Packer(kernels).pack(torch.ones(32, 8))
    matrix.struct.rows += 1
    kernels.embed(matrix.struct, torch.tensor([32]))


if __name__ == "__main__":
    run_sanitized(Path(sys.argv[1]))
