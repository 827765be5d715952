"""No run harms another: each has its own outputs, however the script names them."""

import json
import pickle
import random
import shutil
import sqlite3
import zipfile
from pathlib import Path

import pytest

from support.user import SCRIPTS, Run, until


@pytest.fixture
def writer(user):
    user.without_torch()
    shutil.copy(SCRIPTS / "writes.py", user.project)
    (gate := user.folder / "gate").mkdir()
    user.env |= {"ELSEWHERE": str(user.folder / "elsewhere"), "GATE": str(gate)}
    return user


def plan(user, *writes, gated=""):
    user.env |= {"PLAN": json.dumps(writes), "GATED": gated}


def let_go(user, *values):
    for value in values:
        Path(user.env["GATE"], str(value)).touch()


def until_at_the_gate(user, value):
    until(Path(user.env["GATE"], f"{value}-waits").exists, f"run {value} to reach its gate")


def repeat(earlier, *args):
    [run] = json.loads(earlier.user.run("submit", "--from", earlier.id, "--json", "--", *args).stdout)
    return Run(earlier.user, run["id"], Path(run["dir"]), earlier.out, {})


def text_of(path):
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return pickle.loads(archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl"))))
    return path.read_text()


def results(run):
    """Return what the files hold that `status` lists as the run's, less the tables that runs share."""
    listed = map(Path, run.status()["outputs"])
    found = [each for path in listed for each in (path, *path.rglob("*")) if each.is_file()]
    return sorted(text_of(path) for path in found if path.suffix not in (".csv", ".db") and path.parent.name != "gate")


def rows(user, name):
    found = list(user.folder.rglob(name))
    if name.endswith(".db"):
        return sorted(row for path in found for (row,) in sqlite3.connect(path).execute("select * from rows"))
    return sorted(row for path in found for row in path.read_text().splitlines())


def composed(seed):
    chance, writes = random.Random(seed), []
    for place in chance.sample(["argument", "default", "fixed", "absolute", "own"], chance.randint(1, 3)):
        ways = chance.sample(["w", "rename", "folder", "resume", *["torch"] * (seed % 5 == 4)], chance.randint(1, 2))
        ways = ["clear"] * (chance.random() < 0.3) + ways
        writes += [[way, place, f"{way}-result"] for way in ways]
    tables = [["append", "table", "all.csv"], ["sqlite", "table", "all.db"]]
    return writes + chance.sample(tables, chance.randint(0, 2)), chance


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.thorough] * (n >= 6)) for n in range(60)])
def test_each_runs_results_equal_those_of_that_run_alone(writer, seed):
    writes, chance = composed(seed)
    how = ["sweep", "overlapping sweep", "from", "overlapping from", "sweep in turn", "overlapping submits"][seed % 6]
    if "submits" in how:  # a plain submit goes on from an ended run's files
        writes = [["w" if way == "resume" else way, *rest] for way, *rest in writes]
    arguments = chance.choice([[], ["--out", "results"], [f"--out={writer.folder}/far/"]])
    files_written = [each for each in writes if each[1] != "table"]
    # The first run then stands still with some of its files written, while the others come.
    plan(writer, *writes, ["w", "own", "last"], gated=str(chance.randint(1, len(writes))) * ("overlapping" in how))
    let_go(writer, 2, 3)
    if "sweep" in how:
        options = ["--sweep", "value=1,2,3", *["--at-once", 1] * ("in turn" in how)]
        runs = writer.submit_group("writes.py", *options, args=arguments)
    else:
        runs = [writer.submit("writes.py", args=[*arguments, "--value", 1])]
        until_at_the_gate(writer, 1) if "overlapping" in how else runs[0].wait()
        if "from" in how:
            runs += [repeat(runs[0], "--value", value) for value in (2, 3)]
        else:
            runs += [writer.submit("writes.py", args=[*arguments, "--value", 2])]
    if "overlapping" in how:
        until(lambda: any(run.events("attempt_ended") for run in runs[1:]), "another run to end or to collide")
    let_go(writer, 1)
    for run in runs:
        run.wait()
    for value, run in enumerate(runs, 1):
        alone = sorted([f"{value} own/last", *(f"{value} {place}/{name}" for _, place, name in files_written)])
        assert [text for text in results(run) if "from" in how or "sweep" in how or "resume" not in text] == alone, (
            writes
        )
        assert (writer.project / f"by-value/{value}/last").exists()
    for _, place, name in (each for each in writes if each[1] == "table"):
        assert rows(writer, name) == [f"{value} {place}/{name}" for value in range(1, len(runs) + 1)]
        assert len(list(writer.folder.rglob(name))) == 1
