"""A run's inputs are as they were at submit, or it says that they are not."""

import subprocess

import pytest

from support.user import stand_ins, until

READS = """\
import importlib.util, os, runpy, subprocess, sys
from pathlib import Path
for path in [*sys.argv[1:], "noise.txt", "settings/deep/net.lua", "gone.yaml", Path(__file__).with_name("NOTES")]:
    print("read", os.path.basename(path), open(path).read())
print("exists", os.path.exists(sys.argv[-1]), subprocess.check_output(["cat", sys.argv[1]], text=True))
spec = importlib.util.spec_from_file_location("c", "config/small.py")
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
sys.path.insert(0, os.getcwd() + "/lib")
import helper
print("python", module.lr, runpy.run_path("config/small.py")["lr"], helper.lr)
"""
WAITS = "import os, time\nwhile not os.path.exists(os.environ['GO']):\n    time.sleep(0.02)\n"


def test_configs_in_any_language_are_as_at_submit(user):
    names = ["config/small.py", "noise.txt", "settings/deep/net.lua", "gone.yaml", "NOTES", "lib/helper.py"]
    named = ["config/small.py", "secret_sharing.yaml", f"{user.folder}/outside.jsonnet", "removed.hocon"]
    user.without_torch().write("reads.py", READS)
    paths = [user.write(name, "lr = 1") for name in {*names, *named}]
    user.write("first.py", "")
    blocker = user.submit("first.py", "--set", "setup=false")
    blocker.wait("failed")
    run = user.submit("reads.py", "--after", blocker.id, args=named)
    for path in paths:
        path.unlink() if path.stem in ("gone", "removed") else path.write_text("lr = 7")
    blocker.resume("--set", "setup=")
    status = run.wait()
    lines = [line for line in run.logs().splitlines() if line.startswith(("read", "exists", "python"))]
    assert len(lines) == 10 and "7" not in " ".join(lines), lines
    assert lines[-2:] == ["exists True lr = 1", "python 1 1 1"]
    assert "noise.txt has changed since the submit" in " ".join(status["notices"])


WRITES = """\
import os, subprocess, sys
open("own.yaml", "w").write("new")
subprocess.run("echo new > of_a_child.txt", shell=True)
open(sys.argv[1], "w").write("new")
for name in ("own.yaml", "of_a_child.txt", "of_a_stage.json", "of_its_child.txt", "of_setup.txt"):
    print("read", name, open(name).read().strip())
"""


def test_what_a_run_or_an_earlier_stage_has_written_is_read_live(user):
    for name in ("own.yaml", "of_a_child.txt", "of_a_stage.json", "of_its_child.txt", "of_setup.txt", "result.json"):
        user.without_torch().write(name, "old")
    user.write(
        "a.py", "import os\nopen('of_a_stage.json', 'w').write('new')\nos.system('echo new > of_its_child.txt')\n"
    )
    user.write("b.py", WRITES)
    second = "{script: b.py, args: [result.json], setup: [echo new > of_setup.txt]}"
    user.write("job.yaml", f"stages:\n  a: {{script: a.py}}\n  b: {second}\n")
    run = user.submit_group("job.yaml")[-1]
    run.wait()
    assert [line.split()[-1] for line in run.logs().splitlines() if line.startswith("read")] == ["new"] * 5
    assert (user.project / "result.json").read_text() == "new"


def test_data_is_not_copied_and_a_sweep_shares_its_configs(user):
    user.without_torch().write(
        "echo.py", "import pathlib, sys\npathlib.Path(__file__).with_name('c.json').write_text(sys.argv[-1])"
    )
    user.write("c.json", "{}"), user.write("conf/a.yaml", "a: 1"), user.write("data/prepare.py", "")
    for number in range(300):
        user.write(f"data/{number}.json", "0" * 50_000), user.write(f"nested/{number}/sample.json", "0" * 50_000)
    runs = user.submit_group("echo.py", "--sweep", "value=1,2,3")
    assert [run.wait() and (run.folder / "code/c.json").read_text() for run in runs] == ["1", "2", "3"]
    stored = {path.lstat().st_ino: path.lstat().st_size for path in user.home.rglob("*") if not path.is_dir()}
    assert sum(stored.values()) - next(user.home.glob("packages/*/*")).stat().st_size < 5 << 20
    assert (runs[0].folder / "code/conf/a.yaml").samefile(runs[2].folder / "code/conf/a.yaml")


TRAINS = """\
import os, signal, sys, hpcjobs, torch
sys.path.append(os.environ["LIBRARIES"])
import plain_module, versioned
scale = float(open(os.environ["INPUT"]).read().strip("\\0"))
model = torch.nn.Linear(1, 1)
optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), model.bias.item()
for step in hpcjobs.context().loop(model=model, optimizer=optimizer).steps(range(6)):
    optimizer.zero_grad(), (scale * model.bias).sum().backward(), optimizer.step()
    if step == 2 and os.environ["HPCJOBS_ATTEMPT"] == "1":
        signal.raise_signal(signal.SIGTERM)
print("moved by", round(first - model.bias.item(), 3))
"""


@pytest.mark.parametrize(
    ("change", "exactness", "says"),
    [
        ("config", "bitwise", "has changed since the submit"),
        ("binary", "inexact", "has changed between attempts"),
        pytest.param("touch", "bitwise", "", marks=pytest.mark.thorough),
        ("upgrade", "unverified", "versioned was 1.0 and is 2.0"),
        pytest.param("module", "unverified", "plain_module was code", marks=pytest.mark.thorough),
    ],
)
def test_a_change_between_attempts(user, change, exactness, says):
    user.without_torch().write("trains.py", TRAINS)
    given = user.write("scale.txt", "1" if change == "config" else "1\0")
    libraries = user.folder / "site-packages"
    user.write(libraries / "versioned/__init__.py", ""), user.write(libraries / "versioned-1.0.dist-info/METADATA", "")
    user.write(libraries / "plain_module.py", "")
    run = user.submit("trains.py", "--set", "max_attempts=1", "--seed", 1, input=given, libraries=libraries)
    run.wait("stopped")
    if change == "upgrade":
        (libraries / "versioned-1.0.dist-info").rename(libraries / "versioned-2.0.dist-info")
    elif change == "module":
        user.write(libraries / "plain_module.py", "factor = 2")
    else:
        given.write_text({"config": "2", "binary": "2\0", "touch": "1\0"}[change])
    run.resume()
    status = run.wait()
    assert status["exactness"] == exactness and says in " ".join(status["notices"])
    assert ("moved by 0.6" in run.logs()) == (change != "binary")


BESIDE = """\
import os, pathlib
(folder := pathlib.Path(__file__).parent / "saved").mkdir(exist_ok=True)
state = folder / "state.json"
print("old code starts at", state.read_text() if state.exists() else 0)
state.write_text("20")
raise ValueError("a bug")
"""


def test_new_code_finds_what_the_script_saved_beside_itself_and_a_refused_resume_changes_no_code(user):
    user.without_torch().write("beside.py", BESIDE)
    run = user.submit("beside.py")
    run.wait("failed")
    user.write("beside.py", BESIDE.replace("old code", "new code").replace("raise ", ""))
    refused = subprocess.run(
        [*user.command, "resume", run.id, "--current-code"], env=user.env | stand_ins(user, bash="exit 1")
    )
    assert refused.returncode
    assert "old code" in (run.folder / "code/beside.py").read_text()
    run.resume("--current-code")
    assert run.wait()["outputs"] == [f"{run.folder}/code/saved"]
    assert "new code starts at 20" in run.logs()


@pytest.mark.parametrize("how", ["config", "link", "read"])
def test_clean_spares_what_a_live_run_needs(user, how):
    user.without_torch().write(
        "a.py", "import os, sys\nos.makedirs(sys.argv[1])\nopen(sys.argv[1] + '/w', 'w').write('x')"
    )
    first = user.submit("a.py", args=["{{ run_dir }}/outputs"])
    first.wait()
    model = first.folder / "outputs/w"
    if how == "config":
        user.write("deep/b.lua", f'init = "{model}"')
    elif how == "link":
        (user.project / "teacher").symlink_to(model)
    reads = "import os\nopen(os.environ['MODEL']).read()\n" if how == "read" else ""
    user.write("b.py", f"{reads}print('up')\n{WAITS}")
    second = user.submit("b.py", go=user.folder / "go", model=model)
    until(lambda: "up" in second.logs(), "the second run")
    user.run("clean", "--runs", "--yes")
    assert model.exists()
    (user.folder / "go").touch()
    second.wait()
    user.run("clean", "--runs", "--yes")
    assert not model.exists()


def test_an_edit_while_an_earlier_stage_runs_is_not_that_stages_work(user):
    user.without_torch().write("first.py", f"print('up')\n{WAITS}")
    user.write("second.py", "print('got', open('c.yaml').read())")
    config, first = user.write("c.yaml", "1"), user.submit("first.py", go=user.folder / "go")
    second = user.submit("second.py", "--after", first.id)
    until(lambda: "up" in first.logs(), "the first run")
    config.write_text("7")
    (user.folder / "go").touch()
    second.wait()
    assert "got 1" in second.logs()


def test_a_flag_that_the_user_removes_is_gone_for_the_script(user):
    script = "import os\nprint('flag', os.path.exists('empty'))\nwhile os.path.exists('lock'):\n    pass\n"
    user.without_torch().write("waits.py", WAITS + script)
    flags = [user.write("empty", ""), user.write("lock", "1234")]
    run = user.submit("waits.py", go=user.folder / "go")
    for flag in flags:
        flag.unlink()
    (user.folder / "go").touch()
    run.wait()
    assert "flag False" in run.logs()
