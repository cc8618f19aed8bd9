"""Packed weights on disk: packed once, shared, and never taken for another model's."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.worker.engine.quantized.support import FORMATS, random_matrix
from worker.engine.quantized.store import Store

CPU = torch.device("cpu")


class Model:
    def __init__(self, folder, name="model"):
        self.cache, self.shard = folder / "cache", folder / name
        self.shard.write_bytes(b"weights")
        self.matrices = [random_matrix(FORMATS[kind], 70, 512) for kind in ("Q4_K", "F16", "Q8_0")]

    def load(self):
        """Whether it had to pack. Either way, the weights must be right."""
        steps = []
        self.store = Store(self.cache, [self.shard], "int4", 16, steps.append)
        for packed, matrix in zip(self.store.packed(self.matrices, CPU), self.matrices, strict=True):
            assert packed.floats().equal(matrix.floats())
        return any(step.startswith("packing") for step in steps)

    def files(self):
        return sorted(self.cache.glob("weights/*/*.v*"))


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


def test_workers_that_start_together_pack_once_and_a_later_one_not_at_all(model):
    with ThreadPoolExecutor(3) as threads:
        assert sorted(threads.map(lambda _: model.load(), range(3))) == [False, False, True]
    assert not model.load()
    [file] = model.files()
    assert 0 < model.store.mapped_bytes <= file.stat().st_size


def test_a_changed_checkpoint_is_packed_again_and_replaces_the_old_file(model):
    model.load()
    model.shard.write_bytes(b"new weights")
    assert model.load()
    assert len(model.files()) == 1


def test_other_weights_in_a_file_of_the_same_size_and_date_are_noticed(model):
    model.load()
    model.matrices[2] = random_matrix(FORMATS["Q8_0"], 70, 512, is_extreme=True)
    assert model.load()


def test_a_file_that_was_cut_short_is_packed_again(model):
    model.load()
    os.truncate(model.files()[0], 5000)
    assert model.load()


def test_the_packed_weights_of_a_deleted_model_are_removed(model, tmp_path):
    kept, new = Model(tmp_path, "kept"), Model(tmp_path, "new")
    assert all([model.load(), kept.load()])
    model.shard.unlink()
    new.load()
    assert len(model.files()) == 2
    assert not kept.load()


def test_a_full_disk_costs_only_the_sharing(model, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder, real=shutil.disk_usage: real(folder)._replace(free=100))
    assert model.load()
    assert "cannot be saved" in caplog.text
    assert (model.files(), model.store.mapped_bytes) == ([], 0)


def test_a_cache_folder_that_cannot_be_made_costs_only_the_sharing(model, caplog):
    model.cache.touch()
    assert model.load()
    assert "cannot be saved" in caplog.text
