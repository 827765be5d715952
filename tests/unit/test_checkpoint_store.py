"""The store and the single-file backend, on real files."""

import dataclasses
import errno
import os
import threading

import pytest
import torch

from hpcjobs import files
from hpcjobs.control.plan import plan
from hpcjobs.errors import InputError
from hpcjobs.launcher.node_memory import NodeMemory
from hpcjobs.node.memory_slots import Slot
from hpcjobs.node.protocol import FaultKind
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint, list_checkpoints
from hpcjobs.runs.checkpointing.pins import pin_checkpoints
from hpcjobs.runs.event_types import Ended
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.history import History
from hpcjobs.training.checkpoints import formats, memory
from hpcjobs.training.checkpoints.backend import Save
from hpcjobs.training.checkpoints.integrity import is_intact
from hpcjobs.training.checkpoints.memory import RankMemory
from hpcjobs.training.checkpoints.single_file import SingleFile
from hpcjobs.training.checkpoints.store import CheckpointStore
from hpcjobs.training.rank.cpu_group import CpuGroup
from support.rank import make_rank


@pytest.fixture
def rank(monkeypatch):
    return make_rank(monkeypatch, "keep_checkpoints=2")


@pytest.fixture
def store(rank):
    return CheckpointStore(rank, lambda stall, seconds: None)


@pytest.fixture
def backend(rank, store):
    return new_backend(rank, store)


def new_backend(rank, store):
    return SingleFile(rank, store, CpuGroup(), RankMemory(rank, CpuGroup()), list)


def content_of(**parts):
    return {**parts, formats.KEY: {"ranks": []}}


def save(backend, *checkpoints):
    for checkpoint in checkpoints:
        backend.save(checkpoint, {"weights": torch.full([4096], float(checkpoint.step))}, 0, Save.IN_FOREGROUND)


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
    newest = [store.newest_intact(fit, CpuGroup()) for fit in range(3)]
    assert newest == [Checkpoint(0, 2, True), Checkpoint(1, 5), None]


def test_a_save_in_the_background_holds_the_values_of_its_moment(rank, backend):
    weights = torch.zeros(1 << 20)
    backend.save(Checkpoint(0, 1), content_of(weights=weights, tied=weights.detach()), 0, Save.IN_BACKGROUND)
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
    assert store.newest_intact(0, CpuGroup()) == Checkpoint(0, 1)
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


def test_a_copy_loads_as_torch_would_have_saved_it_from_memory_and_from_the_disk(rank, store, backend):
    pytest.importorskip("torch", minversion="2.5", reason="older torch cannot load all of these")
    base = torch.arange(24.0)
    tensors = {
        "view": base[3:9:2],
        "base": base,
        "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "empty": torch.empty(0, 3),
        "odd": torch.tensor([True, False, True]),
        "bfloat16": torch.rand(7).bfloat16(),
        "float8": torch.rand(5).to(torch.float8_e4m3fn),
        "parameter": torch.nn.Parameter(torch.rand(3).double()),
        "sparse": torch.eye(3).to_sparse(),
    }
    backend.save(Checkpoint(0, 1), content_of(**tensors), 0, Save.IN_BACKGROUND)
    backend.wait()
    path, later = Checkpoint(0, 1).path(rank.run), new_backend(rank, store)
    assert is_intact(path) and later.find_in_memory(0, Checkpoint(0, 1)) is None
    mapped = torch.load(path, weights_only=True, mmap=True)
    assert all(mapped[name].data_ptr() % 64 == 0 for name in ("base", "bfloat16", "parameter"))
    path.unlink()
    assert later.find_in_memory(1, None) is None and later.find_in_memory(0, None) == Checkpoint(0, 1)
    for loaded in (mapped, later.load(path)):
        for name, tensor in tensors.items():
            other = loaded[name]
            assert (type(other), other.dtype, other.stride()) == (type(tensor), tensor.dtype, tensor.stride())
            assert torch.equal(other.to_dense().double(), tensor.to_dense().double()), name
        assert loaded["view"].data_ptr() == loaded["base"][3:].data_ptr()


def test_copies_to_memory_leave_alone_the_one_that_is_being_written(rank, store, backend, monkeypatch):
    may_write, make_folder = threading.Event(), files.make_folder
    monkeypatch.setattr(files, "make_folder", lambda path: may_write.wait() and make_folder(path))
    for step, how in enumerate([Save.TO_MEMORY, Save.IN_BACKGROUND, Save.TO_MEMORY, Save.TO_MEMORY, Save.TO_MEMORY]):
        backend.save(Checkpoint(0, step), content_of(weights=torch.full([9], step)), 0, how)
    may_write.set()
    backend.wait()
    assert backend.load(Checkpoint(0, 1).path(rank.run))["weights"].tolist() == [1] * 9
    assert sorted(Slot(each).whole.step for each in rank.config.memory_slots) == [1, 4]


@pytest.mark.parametrize(("free", "copies"), [(17 << 20, 2), (15 << 20, 1), (4 << 20, 0)])
def test_short_memory_is_said_and_the_disk_still_gets_its_checkpoints(rank, backend, monkeypatch, free, copies):
    slots = [Slot(each) for each in rank.config.memory_slots]
    monkeypatch.setattr(memory, "available_bytes", lambda: free - sum(slot.size for slot in slots))
    for step in (1, 2):
        backend.save(Checkpoint(0, step), content_of(weights=torch.full([1 << 20], 0.5 * step)), 0, Save.IN_BACKGROUND)
        backend.wait()
        assert backend.load(Checkpoint(0, step).path(rank.run))["weights"].mean() == 0.5 * step
    assert sum(slot.size > 1 << 20 for slot in slots) == copies
    notices = History.of(rank.run).notices
    assert len(notices) == (copies < 2) and all("Memory checkpoints are off, as two copies" in each for each in notices)


def test_memory_that_runs_out_beside_large_copies_is_not_blamed_on_the_script(rank, monkeypatch):
    node, fault = NodeMemory(rank.run, 1, lambda: None), {"kind": "fault", "fault": FaultKind.MEMORY, "detail": "x"}
    monkeypatch.setattr("hpcjobs.launcher.node_memory.available_bytes", lambda: 100 << 20)
    assert node.judge(fault) == fault and not node.ran_out
    os.ftruncate(node.descriptors[0][0], 2 << 20)
    assert node.judge(fault)["fault"] == FaultKind.KILLED and node.ran_out
    node.release()
    assert Slot(node.descriptors[0]).size == 0 and node.judge(fault) == fault
    rank.config = dataclasses.replace(rank.config, memory_ran_out=True)
    assert not RankMemory(rank, CpuGroup()).keeps and "a node ran out of memory" in History.of(rank.run).notices[0]


def test_workers_that_are_forked_during_a_save_do_not_hold_it_up(rank, backend):
    may_leave, release = os.pipe()
    workers = []
    for step in range(10):
        backend.save(Checkpoint(0, step), content_of(weights=torch.ones(9)), 0, Save.IN_BACKGROUND)
        for _ in range(3):
            if (pid := os.fork()) == 0:
                os.close(release)
                os._exit(len(os.read(may_leave, 1)))
            workers.append(pid)
        backend.wait()
    os.close(release)
    assert all(os.waitpid(pid, 0)[1] == 0 for pid in workers) and list_checkpoints(rank.run)[-1].step == 9
