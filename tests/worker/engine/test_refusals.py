"""A --path that cannot be taken is refused with its reason, before any time is spent on the weights."""

import sys

import pytest

from shared.errors import FatalError
from tests.worker.engine.support import engine_for
from worker.engine.cuda.kernels import launch
from worker.loading.weights import Weights

TRITON_PATHS = ["triton", "triton-attention"]


@pytest.fixture(autouse=True)
def unreadable_weights(monkeypatch):
    monkeypatch.setattr(Weights, "read", lambda *_, **__: pytest.fail("The weights were read."))


@pytest.mark.parametrize(("task", "path"), [("generate", "fused"), ("generate", "packed"), ("embed", "packed")])
def test_a_path_that_no_compile_rules_out_is_refused_with_that_flag_as_the_reason(tiny, task, path):
    with pytest.raises(FatalError, match=f"--path is {path}, but .* which --no-compile turns off"):
        engine_for(tiny, task=task, path=path, compile=False)


@pytest.mark.parametrize("path", ["fused", *TRITON_PATHS])
@pytest.mark.parametrize(("task", "kind"), [("embed", "an embedding model"), ("rerank", "a reranking model")])
def test_a_path_that_only_generates_is_refused_with_the_kind_of_model_as_the_reason(tiny, task, kind, path):
    with pytest.raises(FatalError, match=f"--path is {path}, but this is {kind}, .*; try --path auto"):
        engine_for(tiny, task=task, path=path)


@pytest.mark.parametrize("path", TRITON_PATHS)
def test_a_cpu_without_the_interpreter_refuses_triton_before_reading_the_weights(tiny, path, monkeypatch):
    monkeypatch.setattr(launch, "IS_INTERPRETED", False)
    with pytest.raises(FatalError, match=f"The {path} path cannot run this llama model: .* TRITON_INTERPRET=1"):
        engine_for(tiny, path=path)


@pytest.mark.parametrize("path", TRITON_PATHS)
def test_a_missing_triton_is_refused_before_reading_the_weights(tiny, path, monkeypatch):
    monkeypatch.setattr("worker.loading.placement.find_spec", lambda _: None)
    with pytest.raises(FatalError, match=r"Triton is not installed \(install it with: .*triton"):
        engine_for(tiny, path=path)


def test_a_triton_that_cannot_be_imported_is_refused_before_reading_the_weights(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, launch.__name__, None)
    with pytest.raises(FatalError, match="Triton cannot be imported"):
        engine_for(tiny, path="triton")
