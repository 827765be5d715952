"""Scripts drawn at random from places for state, hooks, loaders and interruptions. None may differ in silence.

What they are compared with is the same script under plain Python.
"""

import collections
import functools
import json
import random
import subprocess
import sys

import pytest

from support import forked
from support.user import SCRIPTS

SCRIPT = SCRIPTS / "resume_cases/composed.py"
WORDS = ["cache", "ready", "start", "time", "init", "dataset", "loaded", "mem", "x", "", "collate_fn", "logger"]


@functools.cache
def choices():
    lists = "c.PLACES, c.HOLDERS, c.HOOKS, c.LOADERS, c.TRAITS, c.writing.WAYS, c.UNREACHABLE"
    code = f"import json, composed as c; print(json.dumps(list(map(list, [{lists}]))))"
    command = [sys.executable, "-B", "-c", f"import os; os.environ['OUT'] = '.'; {code}"]
    return json.loads(subprocess.run(command, cwd=SCRIPT.parent, capture_output=True, check=True).stdout)


def draw_case(seed):
    draw, (places, holders, hooks, loaders, traits, ways, _) = random.Random(seed), choices()
    case = {"loader": draw.choice(loaders), "traits": draw.sample(traits, draw.randint(0, 3)), "state": []}
    case |= {"files": draw.sample(ways, draw.randint(0, 3)), "size": int(10 ** draw.uniform(1, 5))}
    case["names"] = ["_".join([*draw.sample(WORDS, 2), str(number)]) for number in range(2)]
    has_workers = {"workers", "persistent"} & set(case["traits"])
    while len(case["state"]) < 1 + seed % 2:
        holder, place, hook = draw.choice(holders), draw.choice(places), draw.choice(hooks)
        # Lightning itself could not save the first, and the second is a race even without interruptions.
        is_unfit = holder == "hparams" and place not in ("number", "text", "list", "nested", "tensor", "namespace")
        if not (is_unfit or (holder == "dataset" and place in ("shared_memory", "new_map") and has_workers)):
            case["state"].append([holder, place, hook])
    steps = 12 if "accumulate" in case["traits"] and "manual" not in case["traits"] else 24
    stops = sorted(draw.sample(range(1, steps + 1), draw.randint(1, 3)))
    return case, ",".join(f"{draw.choice(['term', 'term', 'kill'])}@{step}" for step in stops)


def verdict(folder, seed, in_memory):
    case, faults = draw_case(seed)
    settings = ["checkpoint_every=1h", "memory_checkpoints=3steps"] if in_memory else ["checkpoint_every=3steps"]
    plain = forked.plain(folder / f"{seed}-plain", SCRIPT, [json.dumps(case)])
    cut = forked.run(folder / f"{seed}-cut", SCRIPT, [json.dumps(case)], faults, settings)
    about = f"seed {seed}: {faults} {json.dumps(case)} {cut.notices}"
    if not cut.digest or cut.attempts < 2:
        return "broken", f"{about}\n{cut.log[-2000:]}"
    if cut.exactness == "bitwise":
        return "exact" if cut.digest == plain else "silent", f"{about}\n{plain}\n{cut.digest}"
    if any(place in choices()[-1] for _, place, _ in case["state"]):
        return "out of reach, and says so", about
    return "inexact" if cut.digest != plain else "doubted", about


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("seeds", "in_memory"),
    [
        (range(12), range(4, 12)),
        pytest.param(range(400), (), marks=pytest.mark.thorough),
        pytest.param(range(400, 500), range(400, 500), marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_none_is_silent_and_nearly_all_are_exact(tmp_path, seeds, in_memory):
    found = collections.defaultdict(list)
    for seed in seeds:
        name, about = verdict(tmp_path, seed, seed in in_memory)
        found[name].append(about)
    print({name: len(each) for name, each in found.items()})
    assert not found["silent"] + found["broken"]
    assert len(found["exact"]) >= int(0.97 * (len(seeds) - len(found["out of reach, and says so"]))), (
        found["inexact"] + found["doubted"]
    )


def test_a_loader_that_is_made_again_from_a_class_that_was_imported_late(tmp_path):
    case = [json.dumps({"loader": "torchdata", "traits": ["reload"], "state": []})]
    straight, cut = (forked.run(tmp_path / str(n), SCRIPT, case, each) for n, each in enumerate(("", "term@18")))
    assert (cut.attempts, cut.exactness, cut.digest) == (2, "bitwise", straight.digest)


@pytest.mark.parametrize(
    "traits",
    [
        ["persistent"],
        *(pytest.param(each, marks=pytest.mark.thorough) for each in ([], ["workers"], ["persistent", "reload"])),
    ],
    ids=str,
)
def test_each_loader_goes_on_from_the_end_of_an_epoch(tmp_path, traits):
    """No next batch is there to check, and no step is redone."""
    for loader in choices()[3] if traits != ["persistent"] else ("endless_sampler", "in_place", "cursor"):
        case = [json.dumps({"loader": loader, "traits": traits, "state": []})]
        cut = forked.run(tmp_path / loader, SCRIPT, case, "term@6,term@12")
        assert (cut.digest, cut.exactness) == (forked.plain(tmp_path / f"{loader}-plain", SCRIPT, case), "bitwise"), (
            loader
        )
