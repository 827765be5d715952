import math
import statistics
from pathlib import Path

import pytest

from hpcjobs.control.plan import plan
from hpcjobs.errors import InputError
from hpcjobs.spec.sampling import draw

RATE = "lr=loguniform(1e-5,1e-2)"


def search(samples, *sweeps, job="", flags=None):
    Path("job.yaml").write_text(f"script: train.py\n{job}")
    return plan("job.yaml", flags or {}, [], [], local=True, sweeps=sweeps, samples=samples)


def points(*args, **kwargs):
    return [each.spec.swept for each in search(*args, **kwargs)]


@pytest.mark.parametrize(
    ("text", "low", "high", "scale"),
    [
        ("uniform(-1, 3)", -1, 3, float),
        ("uniform(0.99990,0.99999)", 0.9999, 0.99999, float),
        ("loguniform(1e-5,1e-2)", 1e-5, 1e-2, math.log),
    ],
)
def test_a_range_is_filled_evenly_with_values_that_differ(text, low, high, scale):
    values = [float(each["x"]) for each in draw({"x": [text]}, 1000, 0)]
    assert len(set(values)) == 1000 and low <= min(values) and max(values) <= high
    shares = [(scale(each) - scale(low)) / (scale(high) - scale(low)) for each in values]
    assert statistics.quantiles(shares) == pytest.approx([0.25, 0.5, 0.75], abs=0.05)


def test_the_draws_are_repeatable():
    first = points(5, RATE, "width=256,512")
    assert first == points(9, RATE, "width=256,512")[:5] != points(5, RATE, "width=256,512", flags={"seed": "1"})
    assert [each["lr"] for each in first] == [each["lr"] for each in points(5, RATE)]


def test_each_run_gets_the_values_of_its_label():
    job = "params: {decay: 0}\nargs: ['--decay={{ decay }}']"
    for each in search(6, RATE, "decay=uniform(0,1)", "nodes=1,2", job=job):
        swept = each.spec.swept
        assert each.spec.args == [f"--decay={swept['decay']}", "--lr", swept["lr"]]
        assert each.spec.nodes == int(swept["nodes"]) and each.label.startswith(f"lr={swept['lr']},")


def test_each_point_runs_with_every_seed():
    found = points(3, "seed=4,5", RATE)
    assert [each["seed"] for each in found] == ["4", "5"] * 3
    assert [each["lr"] for each in found[::2]] == [each["lr"] for each in found[1::2]]


def test_a_whole_grid_can_be_drawn_and_a_part_of_one_too_large_to_run():
    digits = list("0123456789")
    assert len({tuple(each.values()) for each in draw(dict.fromkeys("abc", digits), 1000, 0)}) == 1000
    assert len(points(3, *(f"{key}={','.join(digits)}" for key in "abcdefghi"))) == 3


def test_the_key_samples_stays_the_scripts():
    assert {tuple(each.spec.args) for each in search(2, "samples=100,200")} == {
        ("--samples", n) for n in ("100", "200")
    }


def test_without_samples_a_range_is_text():
    [only] = search(None, "init=uniform(0,1)")
    assert only.spec.args == ["--init", "uniform(0,1)"] and any("add --samples" in note for note in only.notes)


@pytest.mark.parametrize(
    ("samples", "sweeps", "message"),
    [
        (3, [], "add one"),
        (3, ["seed=0,1,2"], "add one"),
        (0, [RATE], "from 1"),
        (10**12, [RATE], "one submit takes 1000"),
        (501, [RATE, "seed=0,1"], "1002 runs"),
        (5, ["a=1,2", "b=1,2"], "has only 4"),
        (3, ["lr=log_uniform(1,2)"], "loguniform"),
        (3, ["lr=loguniform(0,1)"], "above 0"),
        (3, ["lr=uniform(2,1)"], "smaller first"),
        (3, ["lr=uniform(a,1)"], "two numbers"),
        (3, ["lr=uniform(0,inf)"], "two numbers"),
        (1, ["lr=uniform(1)"], "two numbers"),
        (1, ["lr=uniform(1,2,3)"], "two numbers"),
        (1, ["lr=uniform(1,2"], "two numbers"),
        (2, ["lr=0,uniform(0,1)"], "in a list"),
        (3, [RATE, "seed=uniform(0,9)"], "list the seeds"),
    ],
)
def test_a_search_that_cannot_be_drawn_is_refused(samples, sweeps, message):
    with pytest.raises(InputError, match=message):
        search(samples, *sweeps)
