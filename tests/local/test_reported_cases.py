"""Scripts that recreate public bug reports, and the habits of jobs with several ranks.

A line of tests/reported/cases.txt has a script, its ranks, its faults and its arguments.
"""

import importlib.util
import shutil

import pytest

from support import forked
from support.user import ROOT, SCRIPTS, with_transformers

FOLDER = ROOT / "tests/reported"
LINES = (FOLDER / "cases.txt").read_text().splitlines()
IN_CI = ("loop_endless.py 1 term@19 cycle", "loop_endless.py 1 term@19 retry", "loop_relabel.py 1 term@70 best")
IN_CI += ("ds_clamp.py 2 term@7 3",)
# The first draws only while it fills a cache. The second's environments are in processes of their own.
NOT_EXACT = ("hf_cached.py 1 term@7", "loop_agent.py 1 term@25 gym async")
NEEDS = {"ds_": "deepspeed", " gym": "gymnasium"}


def cases(is_wanted):
    return [pytest.param(line, marks=[pytest.mark.thorough] * (line not in IN_CI)) for line in LINES if is_wanted(line)]


def is_a_plain_loop(line):
    return line.startswith("loop_") and line.split()[1] == "1" and line not in NOT_EXACT


@pytest.mark.parametrize("line", cases(is_a_plain_loop))
def test_a_loop_ends_as_under_plain_python(tmp_path, line):
    script, _, faults, *args = line.split()
    cut = forked.run(tmp_path / "cut", FOLDER / script, args, faults)
    assert (cut.attempts, cut.exactness) == (2, "bitwise"), (cut.notices, cut.log)
    assert cut.digest == forked.plain(tmp_path / "plain", FOLDER / script, args)


@pytest.mark.parametrize("line", cases(lambda line: not is_a_plain_loop(line)))
def test_a_job_ends_as_one_that_is_left_alone(user, line):
    for word, package in NEEDS.items():
        if word in line and not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    shutil.rmtree(user.project)
    shutil.copytree(FOLDER, user.project)
    shutil.copy(SCRIPTS / "resume_cases/rig.py", user.project)
    user.env |= with_transformers(5) if line.startswith("hf_") else {}
    script, ranks, faults, *args = line.split()
    runs = [user.submit(script, "--gpus", ranks, "--seed", 1, args=args, faults=each) for each in (faults, "")]
    status, _ = (run.wait() for run in runs)
    got, expected = ([path.read_text() for path in sorted(run.out.glob("digest-*"))] for run in runs)
    assert status["attempts"] > 1 and expected
    if line in NOT_EXACT:
        assert status["exactness"] in ("inexact", "unverified")
    else:
        assert (got, status["exactness"]) == (expected, "bitwise"), status["notices"]
