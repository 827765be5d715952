"""The walk by itself: two copies of one script's objects stand for two attempts."""

import contextlib
import functools
import gc
import importlib
import itertools
import pickle
import random
import socket
import threading
import time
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
    "records": lambda: [{"weight": 0} for _ in range(200_000)],
    "array": lambda: np.zeros(10_000_000, np.int32),
    "column": lambda: torch.zeros(3_000_000, 2)[:, 0],
}


@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
def test_large_data_is_saved_only_once_one_item_has_changed(make):
    (before, earlier), (after, later) = (attempt(Area.DATA, data=make()) for _ in range(2))
    assert len(pickle.dumps(earlier.capture())) < 2000
    before.data[12_345] = 7
    data = after.data
    assert resume(earlier, later) == [] and after.data is data and data[12_345] == 7


def test_a_swap_of_neighbours_in_a_large_array_is_saved():
    (before, earlier), (after, later) = (attempt(Area.DATA, order=np.arange(1_000_000)) for _ in range(2))
    before.order[[12_345, 12_346]] = 12_346, 12_345
    assert resume(earlier, later) == [] and after.order[12_345] == 12_346


def test_a_change_of_every_sign_in_a_large_array_is_saved():
    (before, earlier), (after, later) = (attempt(table=np.ones(1 << 20)) for _ in range(2))
    before.table[: 1 << 19] *= -1
    assert resume(earlier, later) == [] and after.table[0] == -1


@pytest.mark.parametrize("depth", [10, 15_000])
def test_the_end_of_a_chain_is_found_and_has_a_short_name(depth):
    def chain():
        return functools.reduce(lambda inner, _: SimpleNamespace(inner=inner), range(depth), end := []), end

    (one, end), (other, other_end) = chain(), chain()
    (_, earlier), (_, later) = attempt(chain=one), attempt(chain=other)
    end.append(1)
    assert resume(earlier, later) == [] and other_end == [1] and max(map(len, later.names())) < 400


@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize("typed", [False, True])
def test_a_functions_cache_comes_back(size, typed):
    def cached():
        return functools.lru_cache(size, typed)(lambda *args, **kwargs: [random.random()])

    (before, earlier), (after, later) = (attempt(call=cached()) for _ in range(2))
    calls = [((1,), {}), ((1.5, "a"), {}), ((2,), {"b": (3,)})]
    expected = [before.call(*args, **kwargs) for args, kwargs in calls]
    assert resume(earlier, later) == [] and [after.call(*args, **kwargs) for args, kwargs in calls] == expected


def shuffled_for_ever(items, draw):
    for epoch in itertools.count():
        with contextlib.nullcontext():
            for number, item in enumerate(draw.sample(items, len(items))):
                yield from ((epoch, number, item, part) for part in "ab")


@pytest.mark.parametrize("is_built", [True, False])
def test_a_generator_goes_on_without_being_run_to_its_place(is_built):
    def make():
        return shuffled_for_ever(list(range(9)), random.Random(1))

    (before, earlier), (after, later) = (attempt(items=make() if is_built else None) for _ in range(2))
    before.items = before.items or make()
    list(itertools.islice(before.items, 1001))
    steps, snapshot = itertools.count(), pickle.loads(pickle.dumps(earlier.capture()))
    later.advance_generators(snapshot, lambda: next(steps) < 5)
    later.load(snapshot)
    assert later.differences(snapshot) == []
    assert list(itertools.islice(after.items, 40)) == list(itertools.islice(before.items, 40))


def test_a_door_is_named_and_a_lock_is_not():
    with socket.socket() as connection:
        _, state = attempt(link=[connection], many=[connection.dup(), *range(99)], lock=threading.Lock())
        assert state.capture()["doors"] == {"script.link[0]": "a connection", "script.many": "a connection"}


@pytest.mark.parametrize(("then", "now"), [(3, 4), (0.5, 0.25), (True, False), ((1, 2), (1, 3)), ("relu", "tanh")])
def test_a_value_that_is_built_differently_shows_whatever_its_name(then, now):
    (_, earlier), (_, later) = attempt(start_time=then), attempt(start_time=now)
    assert resume(earlier, later) == [("script.start_time", "built_value")]


def test_a_clock_and_a_runs_name_do_not():
    (_, earlier), (_, later) = (attempt(a=time.time(), b=time.monotonic(), c=f"run-{each}") for each in range(2))
    assert resume(earlier, later) == []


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
