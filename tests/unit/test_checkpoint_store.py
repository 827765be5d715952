"""The store and the single-file backend, on real files."""

import errno
import os

import pytest
import torch

from hpcjobs.control.plan import plan
from hpcjobs.errors import InputError
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint, list_checkpoints
from hpcjobs.runs.checkpointing.pins import pin_checkpoints
from hpcjobs.runs.event_types import Ended
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.history import History
from hpcjobs.training.checkpoint import formats
from hpcjobs.training.checkpoint.single_file import SingleFile
from hpcjobs.training.checkpoint.store import CheckpointStore
from support.rank import make_rank


@pytest.fixture
def rank(monkeypatch):
    return make_rank(monkeypatch, "keep_checkpoints=2")


@pytest.fixture
def store(rank):
    return CheckpointStore(rank, lambda stall, seconds: None)


@pytest.fixture
def backend(rank, store):
    return SingleFile(rank, store)


def save(backend, *checkpoints):
    for checkpoint in checkpoints:
        backend.save(checkpoint, {"weights": torch.full([4096], float(checkpoint.step))}, 0, background=False)


def test_a_checkpoint_stays_until_the_run_that_names_it_has_completed(rank, backend):
    save(backend, Checkpoint(0, 1), Checkpoint(0, 2))
    arguments = [f"ckpt_path='{Checkpoint(0, 1).path(rank.run)}'"]
    [reader] = plan("train.py", {}, [], arguments, local=True)
    reader.run.write_spec(reader.spec)
    pin_checkpoints(reader.run, reader.spec)
    save(backend, Checkpoint(0, 3), Checkpoint(0, 4))
    assert [each.step for each in list_checkpoints(rank.run)] == [1, 3, 4]

    EventWriter(reader.run, "supervisor", generation=0).write(Ended, state="completed", reason="")
    save(backend, Checkpoint(0, 5))
    assert [each.step for each in list_checkpoints(rank.run)] == [4, 5]
    with pytest.raises(InputError, match=r"Its newest is .*step000000005"):
        pin_checkpoints(reader.run, reader.spec)


def test_the_newest_few_are_kept_and_each_finished_fits(rank, store, backend):
    save(backend, Checkpoint(0, 1), Checkpoint(0, 2, True), Checkpoint(1, 3), Checkpoint(1, 4), Checkpoint(1, 5))
    assert list_checkpoints(rank.run) == [Checkpoint(0, 2, True), Checkpoint(1, 4), Checkpoint(1, 5)]
    newest = [store.newest_intact(fit, backend.verify) for fit in range(3)]
    assert newest == [Checkpoint(0, 2, True), Checkpoint(1, 5), None]


def test_a_save_in_the_background_holds_the_values_of_its_moment(rank, backend):
    weights = torch.zeros(1 << 20)
    backend.save(Checkpoint(0, 1), {"weights": weights, "tied": weights.detach()}, 0, background=True)
    weights += 1
    backend.wait()
    loaded = backend.load(Checkpoint(0, 1).path(rank.run))
    assert not loaded["weights"].any() and loaded["weights"].data_ptr() == loaded["tied"].data_ptr()
    assert not rank.record.saving


@pytest.mark.parametrize("damage", [lambda data: data[:-50], lambda data: data[:8000] + b"?" + data[8001:]])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(rank, store, backend, damage):
    save(backend, Checkpoint(0, 1), Checkpoint(0, 2))
    path = Checkpoint(0, 2).path(rank.run)
    path.write_bytes(damage(path.read_bytes()))
    assert store.newest_intact(0, backend.verify) == Checkpoint(0, 1)
    assert path.with_suffix(".damaged").exists() and not path.exists()
    assert History.of(rank.run).notices == ["The checkpoint of step 2 is damaged; going back to step 1."]


@pytest.mark.parametrize("final", [False, True])
def test_a_failed_save_costs_no_earlier_one(rank, store, backend, monkeypatch, final):
    def full(descriptor):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    save(backend, Checkpoint(0, 1), Checkpoint(0, 2))
    monkeypatch.setattr(os, "fsync", full)
    save(backend, Checkpoint(0, 3, final))
    assert sorted(rank.run.checkpoints.iterdir()) == [Checkpoint(0, step).path(rank.run) for step in (1, 2)]
    assert store.published == Checkpoint(0, 2) and "quota is full" in History.of(rank.run).notices[0]
    assert bool(rank.record.not_saved) == final


def test_a_checkpoint_from_a_newer_version_is_refused(tmp_path):
    with pytest.raises(Exception, match="saved by a newer hpcjobs"):
        formats.check_readable({formats.KEY: {"format": formats.FORMAT + 1}}, tmp_path)


def test_a_folder_that_cannot_be_made_is_the_reason_given(rank, backend):
    rank.run.checkpoints.touch()
    save(backend, Checkpoint(0, 1, True))
    assert rank.record.not_saved == b"could not write the final checkpoint: File exists"
