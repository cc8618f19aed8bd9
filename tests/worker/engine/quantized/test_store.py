"""Packed weights on disk: packed once, shared, and never taken for another model's."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.worker.engine.quantized.support import FORMATS, random_matrix
from worker.engine.quantized.store import Store

CPU = torch.device("cpu")


class Model:
    def __init__(self, folder, name="model"):
        self.cache, self.shard = folder / "cache", folder / name
        self.shard.write_text(name)
        self.matrices = [random_matrix(FORMATS[kind], 70, 512) for kind in ("Q4_K", "F16", "Q8_0")]

    def load(self):
        """Whether it had to pack. Either way, the weights must be right."""
        steps = []
        self.store = Store(self.cache, [self.shard], "int4", 16, steps.append)
        for packed, matrix in zip(self.store.packed(self.matrices, CPU), self.matrices, strict=True):
            assert packed.floats().equal(matrix.floats())
        return any(step.startswith("packing") for step in steps)

    def files(self):
        return sorted(self.cache.glob("weights/*.v*"))


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


def test_workers_that_start_together_pack_once_and_a_later_one_not_at_all(model):
    with ThreadPoolExecutor(3) as threads:
        assert sorted(threads.map(lambda _: model.load(), range(3))) == [False, False, True]
    assert not model.load()
    [file] = model.files()
    assert 0 < model.store.mapped_bytes <= file.stat().st_size


def test_a_changed_checkpoint_is_packed_again_even_if_it_has_the_same_size_and_date(model):
    model.load()
    before = model.shard.stat()
    model.shard.write_text("MODEL")
    os.utime(model.shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert model.load()


def test_a_copy_of_a_checkpoint_shares_its_packed_weights(model, tmp_path):
    model.load()
    model.shard = shutil.copyfile(model.shard, tmp_path / "copy")
    assert not model.load()


def test_saved_weights_are_mapped_by_a_worker_that_cannot_write_to_the_cache(model):
    model.load()
    (lock := model.cache / "weights" / "lock").unlink()
    lock.mkdir()  # Permissions would not stop root.
    assert not model.load()
    assert model.store.mapped_bytes


def test_shards_that_now_read_as_other_weights_are_packed_again(model):
    model.load()
    model.matrices[2] = random_matrix(FORMATS["Q8_0"], 70, 512, is_extreme=True)
    assert model.load()


def test_a_file_that_was_cut_short_is_packed_again(model):
    model.load()
    os.truncate(model.files()[0], 5000)
    assert model.load()


@pytest.mark.parametrize(("days", "free_files"), [(31, 100), (1, 3)])
def test_the_least_recently_used_go_after_a_month_or_when_the_disk_fills(model, monkeypatch, days, free_files):
    kept, new = (Model(model.cache.parent, name) for name in ("kept", "new"))
    assert all([kept.load(), model.load()])
    for file in model.files():
        os.utime(file, (0, time.time() - days * 24 * 3600))
    assert not kept.load()
    (model.cache / "weights" / "killed.v1.part").touch()
    usage = shutil.disk_usage(file)._replace(free=free_files * file.stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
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
