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
    return sorted(text_of(path) for path in found if path.suffix not in (".csv", ".db"))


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
        until(
            lambda: any(run.events("attempt_ended") or "waited" in str(run.events("notice")) for run in runs[1:]),
            "another run",
        )
    let_go(writer, 1)
    for run in runs:
        run.wait()
    for value, run in enumerate(runs, 1):
        alone = sorted([f"{value} own/last", *(f"{value} {place}/{name}" for _, place, name in files_written)])
        assert results(run) == alone, writes
        assert (writer.project / f"by-value/{value}/last").exists()
    for _, place, name in (each for each in writes if each[1] == "table"):
        assert rows(writer, name) == [f"{value} {place}/{name}" for value in range(1, len(runs) + 1)]
        assert len(list(writer.folder.rglob(name))) == 1


def test_a_repeat_gets_its_own_folder_at_submit_and_nothing_moves(writer):
    plan(writer, ["w", "argument", "model"], ["rename", "default", "scores"])
    first = writer.submit("writes.py", "--restart-args={{ run_dir }}/x", args=["--out", "results", "--value", 1])
    first.wait()
    second = repeat(first, "--value", 2)
    status = second.wait()
    assert status["attempts"] == 1 and status["outputs"] == [
        f"{second.folder}/outputs/{n}" for n in ("results", "saved")
    ]
    assert first.status()["outputs"] == [f"{writer.project}/{name}" for name in ("results", "saved")]
    assert results(first) == ["1 argument/model", "1 default/scores"]
    assert json.loads((second.folder / "spec.json").read_text())["restart_args"] == [f"{second.folder}/x"]


def test_a_placeholder_after_the_dashes_gives_each_run_a_folder(writer):
    plan(writer, ["w", "argument", "model"])
    runs = writer.submit_group("writes.py", "--sweep", "value=1,2", args=["--out", "{{ run_dir }}/outputs"])
    runs += [runs[0].wait() and repeat(runs[0], "--value", 3, "--out={{run_dir}}/outputs/b")]
    assert [run.wait()["attempts"] for run in runs] == [1, 1, 1]
    assert [path.read_text()[0] for run in runs for path in run.folder.glob("outputs/**/model")] == ["1", "2", "3"]


def test_the_users_file_is_set_aside_and_a_plain_submit_goes_on_from_an_ended_runs(writer):
    writer.write("fixed/state", "by hand").chmod(0o600)
    writer.write("out/old/notes", "also by hand")
    plan(writer, ["resume", "fixed", "state"], ["clear", "argument", "model"])
    first = writer.submit("writes.py", args=["--value", 1])
    assert f"kept in {first.folder}/set-aside" in " ".join(first.wait()["notices"])
    assert (first.folder / "set-aside/fixed/state").read_text() == "by hand"
    assert (first.folder / "set-aside/out/old/notes").read_text() == "also by hand"
    second = writer.submit("writes.py", args=["--value", 2])
    assert f"which run {first.id} wrote" in " ".join(second.wait()["notices"])
    assert (state := writer.project / "fixed/state").read_text() == "2 fixed/state after 1 fixed/state after by hand"
    assert state.stat().st_mode & 0o777 == 0o600
    assert results(first) == ["1 argument/model", "1 fixed/state after by hand"]
    assert second.id in " ".join(first.status()["notices"])
    shown = writer.run("clean", first.id, "--runs", "--dry-run").stdout
    assert "only copy" in shown and "outputs" in shown and "set-aside" in shown


def test_a_run_waits_in_the_queue_for_a_live_one_and_a_stopped_runs_file_returns(writer):
    plan(writer, ["resume", "fixed", "state"], ["w", "own", "last"], gated="1")
    let_go(writer, 2)
    first = writer.submit("writes.py", args=["--value", 1])
    until_at_the_gate(writer, 1)
    second = repeat(first, "--value", 2)
    until(lambda: f"waiting for {first.id} to end" in second.status()["reason"], "the second run to be held")
    assert (writer.project / "fixed/state").read_text() == "1 fixed/state"
    writer.run("cancel", first.id)
    second.wait()
    let_go(writer, 1)
    first.resume()
    first.wait()
    assert results(first) == ["1 fixed/state after 1 fixed/state", "1 own/last"]
    assert results(second) == ["2 fixed/state", "2 own/last"]


TRAINED = """\
import os, pathlib, sys, time
torch = __import__("torch")
value, names, gate = sys.argv[1], sys.argv[2:], pathlib.Path(os.environ["GATE"])
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
optimizer.step()
print("trained")
pathlib.Path(names[0]).write_text(value)
(gate / f"{value}-waits").mkdir()
while not (gate / value).exists():
    time.sleep(0.02)
for name in names[1:]:
    pathlib.Path(name).write_text(value)
"""


@pytest.mark.thorough
def test_runs_that_have_trained_wait_at_the_write_and_the_older_of_two_that_wait_for_each_other_goes_on(writer):
    writer.write("trained.py", TRAINED)
    runs = [writer.submit("trained.py", args=args) for args in ([1, "a", "b"], [2, "b", "a"])]
    until_at_the_gate(writer, 1), until_at_the_gate(writer, 2)
    let_go(writer, 1, 2)
    assert [run.wait()["attempts"] for run in runs] == [1, 1]
    assert [results(run) for run in runs] == [["1", "1"], ["2", "2"]]


SHARES = """\
import fcntl, json, os, pathlib, sys, time
gate = pathlib.Path(os.environ["GATE"])
with open("table.lock", "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    rows = json.load(open("table.json")) if os.path.exists("table.json") else []
    pathlib.Path("table.json").write_text(json.dumps([*rows, sys.argv[-1]]))
pathlib.Path(os.environ["MY_CACHE"], "entry").write_text("the same for all")
(gate / f"{sys.argv[-1]}-waits").mkdir()
while not (gate / "all").exists():
    time.sleep(0.02)
"""


def test_a_lock_a_table_under_it_and_a_cache_are_no_collision(writer):
    writer.write("shares.py", SHARES)
    (cache := writer.folder / "cached").mkdir()
    runs = writer.submit_group("shares.py", "--sweep", "value=1,2,3", my_cache=cache)
    for value in (1, 2, 3):
        until_at_the_gate(writer, value)
    let_go(writer, "all")
    for run in runs:
        run.wait()
    assert sorted(json.loads((writer.project / "table.json").read_text())) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("folder", "check"),
    [
        ("sys.argv[2]", "os.makedirs(out)"),
        ("sys.argv[2]", "assert not (os.path.isdir(out) and os.listdir(out))"),
        ("'fixed'", "os.path.exists(f'{out}/model') and sys.exit()"),
    ],
    ids=["new", "empty", "skips"],
)
def test_a_script_that_looks_whether_its_results_exist(writer, folder, check):
    saves = "os.makedirs(out, exist_ok=True)\nopen(f'{out}/model', 'w').write(sys.argv[-1])\n"
    writer.write("new.py", f"import os, sys\nout = {folder}\n{check}\n{saves}")
    runs = writer.submit_group("new.py", "--sweep", "value=1,2", "--at-once", 1, args=["--out", "results"])
    runs[1].wait()
    assert [results(run) for run in runs] == [["1"], ["2"]]


def test_each_run_of_a_sweep_starts_from_the_users_file_that_it_replaces(writer):
    writer.write("out/state", "by hand")
    plan(writer, ["resume", "argument", "state"])
    runs = writer.submit_group("writes.py", "--sweep", "value=1,2,3", "--at-once", 1)
    runs[-1].wait()
    assert [results(run) for run in runs] == [[f"{value} argument/state after by hand"] for value in (1, 2, 3)]


def test_an_argument_that_also_names_the_inputs_is_not_changed(writer):
    text = "import sys\ndata = open(f'{sys.argv[2]}/in.bin').read()\n"
    writer.write("root.py", text + "open(f'{sys.argv[2]}/model', 'w').write(data + sys.argv[-1])\n")
    writer.write("work/in.bin", "data ")
    runs = writer.submit_group("root.py", "--sweep", "value=1,2", "--at-once", 1, args=["--root", "work"])
    runs[1].wait()
    assert (runs[0].folder / "outputs/work/model").read_text() == "data 1"
    assert (writer.project / "work/model").read_text() == "data 2"


def test_each_stage_of_a_swept_pipeline_reads_what_its_own_earlier_stage_wrote(writer):
    writer.write("a.py", "import os, sys\nos.makedirs('mid', exist_ok=True)\nopen('mid/x', 'w').write(sys.argv[1])\n")
    writer.write("b.py", "print('got', open('mid/x').read())\n")
    stages = "stages:\n  a: {script: a.py, args: ['{{ v }}']}\n  b: {script: b.py}\n"
    writer.write("job.yaml", f"params: {{v: 0}}\n{stages}")
    runs = writer.submit_group("job.yaml", "--sweep", "v=1,2,3")
    for value, run in enumerate(runs[1::2], 1):
        run.wait()
        assert f"got {value}" in run.logs()


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_rehearsal_leaves_every_file_as_it_found_it(writer):
    kinds = [[way, place, f"{way}-result"] for place in ("argument", "fixed") for way in ("clear", "rename", "folder")]
    plan(writer, *kinds, ["w", "own", "new"], ["append", "table", "all.csv"], ["sqlite", "table", "all.db"])
    first = writer.submit("writes.py", args=["--value", 1])
    first.wait()
    writer.write("fixed/notes", "by hand")
    before, had = tree(writer.project), results(first)
    assert "cannot tell" in writer.run("rehearse", "writes.py", "--local", "--", "--value", 2, status=1).stdout
    assert tree(writer.project) == before and results(first) == had


def exported(user, *arguments):
    import torch

    user.run("export", *arguments, "--best", "--out", out := user.folder / "exported.pt")
    return torch.load(out)["weight"].item()


@pytest.fixture
def trainer(writer):
    shutil.copy(SCRIPTS / "fits_and_saves.py", writer.project)
    return writer


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [([], 1), pytest.param(["--fixed"], 2, marks=pytest.mark.thorough)],
    ids=["argument", "fixed"],
)
def test_fits_that_overlap_each_keep_their_best_checkpoint(trainer, arguments, ranks):
    trainer.env["GATED"] = "6"
    let_go(trainer, 2)
    first = trainer.submit("fits_and_saves.py", "--gpus", ranks, args=[*arguments, "--lr", 1])
    until_at_the_gate(trainer, 1)
    # With the record hidden, as if the first run had yet to save when this one was submitted.
    (records := first.folder / "files").rename(hidden := first.folder / "hidden")
    second = repeat(first, "--lr", 2)
    hidden.rename(records)
    second.until(lambda: second.causes()[:1] == ["collided"], "a collision")
    let_go(trainer, 1)
    for lr, run in enumerate([first, second], 1):
        status = run.wait()
        assert (status["exactness"], status["steps_redone"]) == ("bitwise", 0), status["notices"]
        assert exported(trainer, run.id) == 12 * lr
    assert exported(trainer, first.id) == 12
    models = [
        path for run in (first, second) for each in run.status()["outputs"] for path in Path(each).glob("model.pt")
    ]
    assert list(map(text_of, models)) == [12, 24]

    (first.folder / "best.ckpt").resolve().write_bytes((second.folder / "best.ckpt").read_bytes())
    if not arguments:
        assert "was replaced" in trainer.run("export", first.id, "--best", "--out", "x.pt", status=1).stderr


def test_a_restart_does_not_finish_with_an_earlier_runs_checkpoint(user):
    shutil.copy(SCRIPTS / "own_loop.py", user.without_torch().project)
    earlier = user.submit("own_loop.py", args=["folder"])
    earlier.wait()
    user.env["OUT"] = str(earlier.out)
    command = ["submit", "own_loop.py", "--local", "--json", "--restart-args=--resume", "--", "folder"]
    [submitted] = json.loads(user.run(*command, env={"FAULTS": "3"}).stdout)
    run = Run(user, submitted["id"], Path(submitted["dir"]), earlier.out, {})
    run.wait()
    assert "starts at 60" not in run.logs()
    assert "of attempt 1" not in (earlier.out / "checkpoint-60/model.safetensors").read_text()
    assert "step 60 of attempt 1" in results(earlier)


ROTATES = """\
import glob, os, sys
value = sys.argv[-1]
os.makedirs("out", exist_ok=True)
for epoch in range(int(value)):
    open(f"out/epoch{epoch:02}", "w").write(f"{value} {epoch}")
    for old in sorted(glob.glob("out/epoch*"))[:-2]:
        os.remove(old)
"""


def test_a_script_that_keeps_its_last_checkpoints_does_not_count_a_siblings(writer):
    writer.write("rotates.py", ROTATES)
    runs = writer.submit_group("rotates.py", "--sweep", "value=10,5", "--at-once", 1)
    runs[1].wait()
    assert [results(run) for run in runs] == [["10 8", "10 9"], ["5 3", "5 4"]]


def test_a_start_that_is_given_up_loses_none_of_the_users_files(writer):
    lines = [
        "import os, sys",
        "name = 'm' + sys.argv[-1]",
        "os.replace(name, name + '.bak')",
        "open(name, 'w').close()",
    ]
    writer.write("backs_up.py", "\n".join([*lines, "open(sys.argv[2] + '/x', 'w').write('x')"]))
    for name in ("m1", "m2", "m2.bak", "out/.keep"):
        writer.write(name, f"the user's {name}")
    runs = writer.submit_group("backs_up.py", "--sweep", "value=1,2", "--at-once", 1, args=["--out", "out"])
    assert runs[1].wait()["attempts"] == 2
    assert (writer.project / "m2.bak").read_text() == "the user's m2"
    assert (runs[1].folder / "set-aside/m2.bak").read_text() == "the user's m2.bak"


@pytest.mark.parametrize("folder", ["sys.argv[2]", "'fixed'"])
def test_a_repeat_gets_the_earlier_runs_file_if_its_new_arguments_load_it(writer, folder):
    loads = f"import os, sys\nout = {folder}\nbefore = open(out + '/model').read() if '--resume' in sys.argv else ''\n"
    writer.write("loads.py", loads + "os.makedirs(out, exist_ok=True)\nopen(out + '/model', 'w').write(before + 'x')\n")
    first = writer.submit("loads.py", args=["--out", "out"])
    first.wait()
    (second := repeat(first, "--resume")).wait()
    assert (results(first), results(second)) == (["x"], ["xx"])


def test_a_second_sweep_reads_the_models_of_the_first(writer):
    text = "import sys\npath = 'fold' + sys.argv[-1]\n"
    writer.write("folds.py", text + "print(open(path).read()) if 'test' in sys.argv else open(path, 'w').write(path)\n")
    for mode in ("train", "test"):
        runs = writer.submit_group("folds.py", "--sweep", "value=1,2", args=[mode])
        assert [run.wait()["attempts"] for run in runs] == [1, 1]
    assert "fold2" in runs[1].logs() and (writer.project / "fold1").exists()
