"""Successive halving, with real runs on this machine. unit/test_ladder.py has its rules."""

import pytest

from support.trials import notes, sweep, training, weights
from support.user import until

thorough = pytest.mark.thorough
HALVING = ("--halving", "val/loss:min")


@pytest.mark.parametrize(
    "how", [("--pack", 3), pytest.param(("--at-once", 2), marks=thorough)], ids=["packed", "apart"]
)
def test_losers_are_paused_and_end_as_they_would_alone_once_resumed(user, how):
    numbers = [4, 7, 1, 8, 0, 3, 6, 2, 5]
    runs = dict(zip(numbers, sweep(user, numbers, *HALVING, *how, args=["--nan", 0]), strict=True))
    after = user.submit("trial.py", "--after", "last", "--name", "after")
    until(lambda: after.events("ended"), "the run behind the sweep, with no command to help")
    assert "has paused 8 runs" in user.run("wait", "trial").stdout
    seen = {
        n: (status["state"], status["step"]) for n, status in zip(numbers, user.json("status", "trial"), strict=True)
    }
    assert [seen[n] for n in (0, 1, 2, 3, 8)] == [
        ("paused", 4),
        ("completed", 36),
        *[("paused", 12)] * 2,
        ("paused", 4),
    ]
    assert "lost at step 12 (rung 2 of 2) with val/loss 2.333, place 2 of" in runs[2].why()["summary"]
    assert f"to {runs[1].id} (1.333)" in runs[2].why()["summary"] and "not finite" in runs[0].why()["summary"]
    shown = user.run("status", "trial", "--watch").stdout
    assert "rung 1, at 11%: 9 runs" in shown and f"leading: {runs[1].id}" in shown
    assert "name it" in user.run("resume", "trial", status=2).stderr

    report = user.run("report", "trial", "--html", "page.html").stdout
    assert f"Winner: {runs[1].id}" in report and "Halving has paused 8 runs" in report
    assert (user.project / "page.html").read_text().count('class="pause"') >= 7

    runs[8].resume()
    user.without_torch().write("next.py", "")
    user.submit("next.py", "--after", "trial").wait()
    alone = sweep(user, [1, 8], "--pack", 2)
    user.run("wait", "last")
    assert [weights(runs[1]), weights(runs[8])] == list(map(weights, alone))
    assert runs[8].status()["exactness"] == "bitwise" and not runs[8].status()["steps_redone"]


def test_seeds_are_judged_together(user):
    """Seed 1 is far worse, so by themselves the three runs with seed 0 would be best."""
    runs = sweep(user, [2, 0, 1], "--sweep", "seed=0,1", *HALVING, "--rungs", 8, "--pack", 2)
    user.run("wait", "last")
    assert [run.label for run in runs if notes(run, "ended")] == ["n=0,seed=0", "n=0,seed=1"]
    assert "lost at step 8 (rung 1 of 1) with mean val/loss 7.5" in runs[0].why()["summary"]


def test_a_cancel_promotes_nothing_and_a_resume_goes_on(user):
    (out := user.folder / "out-1").mkdir()
    (out / "slow-0-0").touch()
    runs = sweep(user, [1, 2, 0], *HALVING, "--pack", 3, "--rungs", "90%", args=["--epochs", 20])
    until(lambda: all(run.events("ended") for run in runs[:2]) and training(runs, 3), "two runs to pause")
    assert "waits for more runs" in runs[0].status()["reason"]
    user.run("wait", runs[0].id, "--timeout", 0, status=1)
    user.run("cancel", "last")
    assert {each["state"] for each in user.json("status", "last")} == {"cancelled"}
    (out / "slow-0-0").unlink()
    user.run("resume", "last", "--wait", env=runs[0].env)
    assert [each["state"] for each in user.json("status", "last")] == ["paused", "paused", "completed"]
    assert [len(notes(run, "began")) for run in runs[:2]] == [1, 1]


def test_a_metric_that_never_comes_is_said_early(user):
    (out := user.folder / "out-1").mkdir()
    (out / "slow").touch()
    runs = sweep(user, [0, 1], "--halving", "val/los:min", "--pack", 2, args=["--epochs", 100])
    [notice] = until(lambda: runs[0].status()["notices"], "the notice")
    assert "no metric 'val/los'. Did you mean 'val/loss'? It has logged loss, val/loss" in notice
    assert runs[0].step < 40 and "no metric 'val/los'" in " ".join(user.run("status", "last").stdout.split())


def test_a_run_that_cannot_be_resumed_is_never_paused(user):
    runs = sweep(user, [0, 1, 2], *HALVING, "--pack", 3, "--set", "find_loops=false")
    user.run("wait", "last")
    assert all(notes(run, "ended") for run in runs)
    assert "never pauses this run, as hpcjobs cannot resume it" in " ".join(user.run("status", "last").stdout.split())


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=thorough)])
def test_lightning_and_a_loss_that_diverges(user, ranks):
    how = ["--pack", 3] if ranks == 1 else ["--gpus", 2]
    options = ["mnist", "--seed", 1, "--cpus", 1, "--set", "epochs=3"]
    options += ["--set", "batch_size=500", "--set", "profile_steps=0"]
    poor, _, diverged = user.submit_group(*options, "--sweep", "lr=1e-6,1e-2,1e30", *HALVING, *how)
    user.run("wait", "last")
    assert [each["state"] for each in user.json("status", "last")] == ["paused", "completed", "paused"]
    assert poor.status()["step"] in (9, 8 + ranks) and "not finite" in diverged.why()["summary"]
    poor.resume("--wait")
    [alone] = user.submit_group(*options, "--set", "lr=1e-6", *(how if ranks > 1 else []))
    alone.wait()
    assert poor.status()["metrics"]["val/loss"] == alone.status()["metrics"]["val/loss"]


def test_a_metric_that_stays_the_same_counts_and_a_removed_or_moved_run_holds_nothing_up(user):
    """Two runs fail, and are resumed in another job. Their results promote a run that is gone, and so the next."""
    user.without_torch().write(
        "same.py",
        "import os, sys, hpcjobs, torch\nn = int(sys.argv[2])\nassert n < 6 or os.access('mended', os.F_OK)\n"
        "loop = hpcjobs.context().loop(model=torch.nn.Linear(1, 1))\nfor _ in loop.epochs(9):\n    loop.log(bad=n)\n",
    )
    runs = user.submit_group("same.py", "--sweep", "n=1,2,3,4,5,6,7", "--halving", "bad:min", "--rungs", 4, "--pack", 2)
    user.run("wait", "last", status=1)
    assert [each["state"] for each in user.json("status", "last")] == ["completed", *["paused"] * 4, "failed", "failed"]
    user.run("clean", runs[1].id, "--runs", "--yes")
    until(lambda: not user.processes(), "the job to leave")
    user.write("mended", "")
    user.run("resume", "last", "--time", "2h")
    until(lambda: runs[2].events("promoted") and not user.processes(), "the jobs to leave")
    assert runs[2].events("ended")[-1]["state"] == "completed"
    user.run("wait", "last", "--timeout", 0)
