"""The rules of a halving, and its record."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcjobs import files
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.halving import DIVERGED, GONE, SCANCELLED, Entrant, Ladder, LadderFile, default_rungs


def ladder_of(settings, seeds=1, is_max=False, rungs=None):
    entrants = {f"{n}-{seed}": Entrant(n) for n in range(settings) for seed in range(seeds)}
    return Ladder("m", is_max, entrants, [0] * settings, rungs)


def play(ladder, value_of, validations, draw, places):
    """Train some runs at a time, each at its own pace. Return the validations that each has made."""
    made, waiting, training = dict.fromkeys(ladder.entrants, 0), list(ladder.entrants), []
    while waiting or training:
        while waiting and len(training) < places:
            training.append(waiting.pop(0))
        made[run := draw.choice(training)] += 1
        if made[run] < validations:
            ladder.report(run, 10 * made[run], 10 * validations, value_of(run, made[run]))
        if made[run] == validations or ladder.must_pause(run):
            training.remove(run)
            ladder.note({run: (ladder.entrants[run].generation, "completed" if made[run] == validations else "paused")})
        for due in ladder.due:
            ladder.note({due: (ladder.entrants[due].generation + 1, None)})
            waiting.insert(0, due)
    return made


@settings(max_examples=150)
@given(st.integers(2, 40), st.integers(1, 3), st.integers(2, 30), st.integers(1, 50), st.booleans(), st.integers(0, 99))
def test_the_best_always_finishes_with_all_its_seeds_and_a_nan_never(count, seeds, length, places, is_max, seed):
    draw = random.Random(seed)
    quality = [None if number and draw.random() < 0.2 else draw.random() for number in range(count)]
    draw.shuffle(quality)
    ladder = ladder_of(count, seeds, is_max)
    made = play(ladder, lambda run, _: quality[ladder.entrants[run].setting], length, draw, places)
    finished = {setting for setting, runs in enumerate(ladder.runs_of) if made[runs[0]] == length}
    best = quality.index((max if is_max else min)(each for each in quality if each is not None))
    assert best in finished and all(quality[setting] is not None for setting in finished) and ladder.is_settled
    assert all(made[run] == length for setting in finished for run in ladder.runs_of[setting])
    assert all(" lost at " in ladder.verdict(run) for run in made if made[run] < length)


def test_the_best_of_three_goes_on_without_waiting_for_the_rest():
    ladder = ladder_of(9, rungs=[10])
    for number, value in enumerate([2, 1, 3]):
        ladder.report(f"{number}-0", 10, 100, value)
    assert [ladder.must_pause(f"{number}-0") for number in range(3)] == [True, False, True]


def test_a_leader_that_diverges_gives_its_place_to_the_next_unless_the_queue_is_being_emptied():
    ladder = ladder_of(4, rungs=[10])
    for number in range(4):
        ladder.report(f"{number}-0", 10, 100, number)
        ladder.note({f"{number}-0": (0, "paused" if number else None)})
    assert not ladder.due
    ladder.note({"0-0": (0, DIVERGED)})
    assert ladder.due == ["1-0"]
    ladder.note({"3-0": (1, SCANCELLED)})
    assert not ladder.due


@pytest.mark.parametrize(
    ("validations", "count", "expected"),
    [(27, 81, [1, 3, 9]), (81, 81, [1, 3, 9, 27]), (100, 9, [11, 33]), (10, 500, [1, 3]), (2, 50, [1]), (30, 2, [10])],
)
def test_rungs_are_at_validations(validations, count, expected):
    assert [share * validations for share in default_rungs(7, 7 * validations, count)] == pytest.approx(expected)


def test_runs_of_other_lengths_are_compared_at_the_same_share_and_without_a_length_by_steps():
    ladder = ladder_of(9)
    for run, steps in {"0-0": 63, "1-0": 16}.items():
        for epoch in range(1, 10):
            ladder.report(run, steps * epoch, steps * 9, 0.0)
        assert [step for step, _ in ladder.entrants[run].results] == [steps, 3 * steps]
    assert default_rungs(50, None, 27) == [50, 150, 450]


def test_no_change_is_lost_among_many_writers_and_the_record_stays_small(tmp_path):
    file = LadderFile(RunFolder(files.make_folder(tmp_path / "runs" / "s-1")), "s")
    file.create(ladder_of(40, rungs=[10]))

    def report(number):
        file.change(lambda ladder: ladder.report(f"{number}-0", 10, 100, float(number)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(report, range(40)))
    ladder = file.read()
    assert [each.setting for each in ladder.standings(0)] == list(range(40)) and all(ladder.passed[:13])
    assert len(list((tmp_path / "sweeps/s/halving").iterdir())) <= 9


def test_a_run_that_is_gone_gives_up_its_place_and_is_not_waited_for():
    ladder = ladder_of(3, rungs=[10])
    for number in range(2):
        ladder.report(f"{number}-0", 10, 100, number)
    ladder.note({"0-0": (0, "paused"), "1-0": (0, "paused"), "2-0": (0, GONE)})
    assert ladder.due == ["0-0"]
    ladder.note({"0-0": (0, GONE)})
    assert ladder.due == ["1-0"]
