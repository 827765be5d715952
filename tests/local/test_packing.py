"""Runs that share a job, on this machine."""

import json
import os
import signal
import subprocess

import pytest

from support.trials import most_at_once, notes, sweep, training, weights
from support.user import until

thorough = pytest.mark.thorough


def states(user):
    return [each["state"] for each in user.json("status", "last")]


def test_each_run_ends_as_it_would_alone_whatever_its_neighbours_do(user):
    (out := user.folder / "out-1").mkdir()
    (out / "crash-1-0").touch(), (out / "hang-2-0").touch()
    runs = sweep(user, range(5), "--pack", 4, "--at-once", 3, "--hang-timeout", "4s")
    user.run("wait", "last", status=1)
    assert states(user) == ["completed", "failed", "completed", "completed", "completed"]
    assert [run.causes() for run in runs[:3]] == [["finished"], ["script_error"] * 2, ["hung", "finished"]]
    assert most_at_once(runs) == 3 and len({run.job_id for run in runs}) == 1
    assert "as asked" in runs[1].logs() and "as asked" not in runs[0].logs()

    (out / "crash-1-0").unlink()
    runs[1].resume("--wait")
    alone = sweep(user, [1, 2])
    user.run("wait", "last")
    assert list(map(weights, runs[1:3])) == list(map(weights, alone))
    assert {run.status()["exactness"] for run in runs} == {"bitwise"}
    until(lambda: not user.processes(), "the job to leave")
    assert [each.stat().st_mode & 0o007 for each in user.home.glob("sweeps/*")] == [0], "as closed as its runs"
    user.run("clean", "--runs", "--yes")
    assert not list(user.home.glob("sweeps/*"))


def test_one_run_is_cancelled_and_the_job_is_killed_and_nothing_is_lost(user):
    (out := user.folder / "out-1").mkdir()
    (out / "slow").touch()
    runs = first, second, third, fourth = sweep(user, range(4), "--pack", 2)
    training(runs, 2)
    assert fourth.status()["reason"] == "waiting for a place in its sweep's jobs" == fourth.why()["detail"]
    user.run("cancel", first.id, fourth.id)
    assert states(user)[::3] == ["cancelled"] * 2 and second.causes() == [] and not notes(fourth, "began")
    training([third], 1)
    os.kill(int(second.job_id), signal.SIGKILL)
    until(lambda: not user.processes(), "the job's processes to die with it")
    (out / "slow").unlink()
    user.run("resume", "last", "--wait", env=first.env)
    assert "has the environment of a later command" in second.status()["notices"][0]
    assert [len(notes(run, "ended")) for run in runs] == [1] * 4
    assert first.status()["steps_redone"] == 0 and second.causes() == ["node_lost", "finished"]


def test_each_run_has_its_own_variables_seed_and_code(user):
    """A project's own copy of a framework must come from each run's snapshot, not from a process that all share."""
    user.without_torch().write("src/lightning/__init__.py", "")
    user.write("job.yaml", "script: show.py\nenv: {PYTHONPATH: src, BOTH: $A-x}\n")
    user.write(
        "show.py",
        "import json, os, sys, lightning\n"
        "print(json.dumps([os.environ['BOTH'], os.environ['B'], hash('a'), lightning.__file__, sys.argv[1:]]))\n",
    )
    options = ["job.yaml", "--sweep", "env.B=1,2", "--sweep", "seed=3,4", "--sweep", "pack=5,6"]

    def seen(*more):
        runs = user.submit_group(*options, *more, a="a")
        user.run("wait", "last")
        lines = ((run, line) for run in runs for line in run.logs().splitlines() if line.startswith("["))
        return [json.loads(line.replace(run.id, "RUN")) for run, line in lines]

    packed = seen("--pack", 2)
    assert packed == seen() and len({str(each) for each in packed}) == 8
    assert packed[-1][:2] == ["a-x", "2"] and packed[-1][4] == ["--pack", "6"] and "/RUN/code/" in packed[-1][3]


def test_runs_that_write_one_file_take_turns(user):
    user.without_torch().write(
        "save.py",
        "import sys, time\nwith open('result.txt', 'w') as file:\n"
        "    time.sleep(1)\n    file.write(sys.argv[2])\nprint('read', open('result.txt').read())\n",
    )
    runs = user.submit_group("save.py", "--sweep", "n=0,1,2", "--pack", 3)
    user.run("wait", "last")
    assert all(f"read {n}" in run.logs() for n, run in enumerate(runs))


@thorough
def test_a_pack_waits_for_an_earlier_run_and_a_later_one_for_it(user):
    user.without_torch().write("gate.py", "import os, time\nwhile os.access('hold', os.F_OK):\n    time.sleep(0.05)\n")
    user.write("say.py", "import sys\nprint(sys.argv)\n")
    hold, before = user.write("hold", ""), user.submit("gate.py")
    runs = user.submit_group("say.py", "--sweep", "n=0,1", "--pack", 2, "--after", before.id)
    after = user.submit("say.py", "--after", "say")
    assert runs[0].status()["reason"] == f"waiting for {before.id} to complete"
    hold.unlink()
    until(lambda: after.events("ended"), "the last run, with no command to help")
    assert before.events("ended")[0]["time"] < runs[0].events("attempt_started")[0]["time"]


def test_a_set_up_that_fails_ends_every_run_and_says_why(user):
    user.without_torch().write("job.yaml", "script: say.py\nsetup: test -e ready\n")
    user.write("say.py", "import sys\nprint(sys.argv)\n")
    runs = user.submit_group("job.yaml", "--sweep", "n=0,1,2", "--pack", 2)
    user.run("wait", "last", status=1)
    assert states(user) == ["failed"] * 3 and runs[2].why()["cause"] == "setup_failed"
    user.write("ready", "")
    user.run("resume", "last", "--wait")


def test_a_shell_script_is_packed_too(user):
    user.without_torch().write("say.py", "import sys\nprint('got', sys.argv[1])\n")
    user.write("array.sh", "#!/bin/bash\n#SBATCH --array=1-3\npython say.py $SLURM_ARRAY_TASK_ID\n")
    runs = user.submit_group("array.sh", "--pack", 2)
    user.run("wait", "last")
    assert all(f"got {n}" in run.logs() for n, run in enumerate(runs, 1)) and len({run.job_id for run in runs}) == 1


@thorough
def test_a_job_outlasts_a_full_disk(user):
    user.home.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "small", user.home]).returncode:
        pytest.skip("a small disk needs root")
    try:
        user.without_torch().write(
            "gate.py", "import os, sys, time\nwhile os.access('hold', os.F_OK):\n    time.sleep(0.05)\nsys.argv\n"
        )
        hold, runs = user.write("hold", ""), user.submit_group("gate.py", "--sweep", "n=0,1,2", "--pack", 1)
        until(lambda: list(runs[0].folder.glob("attempts/*/vitals.json")), "the first run")
        subprocess.run(["dd", "if=/dev/zero", f"of={user.home / 'filler'}"], capture_output=True)
        hold.unlink()
        until(lambda: runs[0].events("ended"), "its end")
        (user.home / "filler").unlink()
        until(lambda: all(run.events("ended") for run in runs), "the other runs")
        assert len({event["job_id"] for run in runs for event in run.events("ended")}) == 1
    finally:
        user.end_everything()
        subprocess.run(["umount", "--lazy", user.home])
