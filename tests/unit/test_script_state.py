"""The walk by itself: two copies of one script's objects stand for two attempts."""

import gc
import importlib
import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hpcjobs.training.script_state.kinds import is_scripts_module
from hpcjobs.training.script_state.packing import key_by_content, pack, unpack
from hpcjobs.training.script_state.script_state import ScriptState
from hpcjobs.training.script_state.walk import Area, Root


def attempt(area=Area.MODEL, **held):
    script = SimpleNamespace(**held)
    state = ScriptState(lambda: [Root("script", script, area)])
    state.note_built(with_globals=False)
    return script, state


def resume(earlier, later):
    later.load(snapshot := pickle.loads(pickle.dumps(earlier.capture())))
    return later.differences(snapshot)


LARGE = {
    "list": lambda: [0] * 3_000_000,
    "dict": lambda: dict.fromkeys(range(50_000), 0),
    "array": lambda: np.zeros(10_000_000, np.int32),
    "column": lambda: torch.zeros(3_000_000, 2)[:, 0],
}


@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
def test_large_data_is_saved_only_once_one_item_has_changed(make):
    (before, earlier), (after, later) = (attempt(Area.DATA, data=make()) for _ in range(2))
    assert len(pickle.dumps(earlier.capture())) < 1000
    before.data[12_345] = 7
    data = after.data
    assert resume(earlier, later) == [] and after.data is data and data[12_345] == 7


def test_a_swap_of_neighbours_in_a_large_array_is_saved():
    (before, earlier), (after, later) = (attempt(Area.DATA, order=np.arange(1_000_000)) for _ in range(2))
    before.order[[12_345, 12_346]] = 12_346, 12_345
    assert resume(earlier, later) == [] and after.order[12_345] == 12_346


def test_what_is_only_sampled_is_named():
    _, state = attempt(Area.DATA, images=np.zeros(1 << 30, np.uint8), labels=np.zeros(1000))
    assert state.seen_in_part() == ["script.images"]


def test_objects_that_change_places_are_not_copied():
    (before, earlier), (after, later) = (attempt(one=np.zeros(99_999), other=np.ones(99_999)) for _ in range(2))
    before.one, before.other = before.other, before.one
    ones = after.other
    assert len(pickle.dumps(earlier.capture())) < 2000
    assert resume(earlier, later) == [] and after.one is ones


def test_an_old_object_that_only_a_new_one_leads_to():
    (before, earlier), (after, later) = (attempt(stage=[1]) for _ in range(2))
    inner = after.stage
    before.stage = SimpleNamespace(inner=before.stage)
    before.stage.inner.append(2)
    assert resume(earlier, later) == [] and after.stage.inner is inner and inner == [1, 2]


def test_deletions_and_what_only_the_new_attempt_has_changed():
    (before, earlier), (after, later) = (attempt(gone=1, first_epoch=0, seen=[]) for _ in range(2))
    del before.gone
    after.first_epoch, after.resumed = 3, True
    after.seen.append(1)
    assert resume(earlier, later) == [] and vars(after) == {"first_epoch": 0, "seen": []}


def test_a_restore_that_is_disturbed_shows():
    (before, earlier), (after, later) = (attempt(sums=torch.zeros(3), table=torch.ones(3)) for _ in range(2))
    before.sums += 1
    later.load(snapshot := earlier.capture())
    after.sums[0] = after.table[0] = 5
    assert sorted(later.differences(snapshot)) == [("script.sums", "restored"), ("script.table", "built")]


def test_a_stream_that_this_attempts_loader_does_not_have_shows():
    (_, earlier), (_, later) = attempt(), attempt()
    loaders = SimpleNamespace(stream=SimpleNamespace(passes=0)), SimpleNamespace(other=SimpleNamespace(passes=0))
    for state, loader in zip((earlier, later), loaders, strict=True):
        state._modules = [Root("loader", loader, Area.ORDER)]
        state.note_made("train loader", state._modules)
    loaders[0].stream.passes = 1
    assert ("loader.stream.passes", "absent") in resume(earlier, later)


def test_what_the_script_drops_is_not_kept_alive():
    script, state = attempt(shadow={"weight": torch.ones(3)})
    dropped, script.shadow = weakref.ref(script.shadow["weight"]), None
    state.release()
    gc.collect()
    assert dropped() is None


def test_equal_large_tensors_are_stored_once_and_come_back_apart():
    large = {}
    packed = pack([torch.ones(99_999), torch.ones(99_999), torch.zeros(99_999)], {}, large, key_by_content)
    one, other, zeros = unpack(packed, {}, torch.device("cpu"), large)
    assert len(large) == 2 and one.data_ptr() != other.data_ptr() and one.all() and not zeros.any()


def test_a_library_in_a_folder_of_its_own_is_not_the_scripts_code(tmp_path, monkeypatch):
    for name in ("put_there_by_pip/__init__.py", "put_there_by_pip/part.py", "written_here.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "library-1.dist-info").mkdir()
    (tmp_path / "library-1.dist-info/RECORD").write_text("put_there_by_pip/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = ("put_there_by_pip", "put_there_by_pip.part", "written_here")
    assert [is_scripts_module(importlib.import_module(name).__name__) for name in names] == [False, False, True]
