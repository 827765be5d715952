"""`submit --from`: repeating a run, and continuing it."""

import json
from pathlib import Path

import pytest

from hpcjobs.spec.arguments import with_more
from support import forked
from support.user import SCRIPTS, Run

EXTENDED = SCRIPTS / "resume_cases/extended.py"


def noted(out, name):
    return [json.loads(line) for line in (out / f"{name}-0.txt").read_text().splitlines()]


def in_two_parts(folder, kind, flag, first, total, faults=""):
    forked.run(folder / "first", EXTENDED, [kind, flag, str(first)])
    rest = forked.run(folder / "rest", EXTENDED, [flag, str(total)], faults, continues=folder / "first")
    assert rest.digest, rest.log
    return rest, forked.run(folder / "whole", EXTENDED, [kind, flag, str(total)])


@pytest.mark.parametrize(
    ("flag", "first", "total", "faults"), [("--epochs", 2, 4, "kill@9,term@11"), ("--steps", 6, 13, "")]
)
def test_a_continued_run_equals_one_longer_run(tmp_path, flag, first, total, faults):
    rest, whole = in_two_parts(tmp_path, "Plain", flag, first, total, faults)
    assert (rest.digest, rest.exactness) == (whole.digest, "unverified"), rest.notices
    batches = {name: noted(tmp_path / name / "out", "batches") for name in ("first", "rest", "whole")}
    assert batches["first"] + batches["rest"][bool(faults) :] == batches["whole"]


@pytest.mark.parametrize("kind", ["Cosine", "OneCycle", "Linear", "Closure"])
def test_a_schedule_that_spans_the_run_is_named_and_follows_the_new_length(tmp_path, kind):
    rest, whole = in_two_parts(tmp_path, kind, "--epochs", 2, 4)
    assert rest.digest != whole.digest and rest.exactness == "inexact"
    assert "The learning-rate schedule has changed" in rest.notices[-1]
    assert noted(tmp_path / "rest/out", "rates") == noted(tmp_path / "whole/out", "rates")[8:]


def test_a_schedule_in_the_training_step_is_named(tmp_path):
    rest, whole = in_two_parts(tmp_path, "ByHand", "--epochs", 2, 4)
    assert rest.digest != whole.digest and rest.exactness == "unverified"
    assert "model.hparams.epochs was 2 and is 4" in rest.notices[-1]


def test_a_resume_does_not_log_an_epochs_metrics_again(tmp_path):
    def steps_of_epoch_metrics(name, faults):
        forked.run(tmp_path / name, EXTENDED, ["Plain", "--epochs", "3"], faults)
        paths = sorted((tmp_path / name).glob("runs/*/metrics/*"))
        rows = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
        return {name: [row["step"] for row in rows if name in row["metrics"]] for name in ("loss", "val_loss")}

    assert steps_of_epoch_metrics("cut", "term@6") == {"loss": [4, 8, 12], "val_loss": [4, 8, 12]}


def test_more_overrides_join_hydras_row():
    args, more = ["lr=1", "--config-name", "a"], ["--config-dir", "b", "lr=2"]
    assert with_more(args, more, ["@hydra.main()"]) == ["lr=1", "lr=2", "--config-name", "a", "--config-dir", "b"]
    assert with_more(args, more, ["import argparse"]) == [*args, *more]


def submit_from(earlier, *options, args=()):
    out = earlier.user.folder / f"out-of-{len(list(earlier.user.home.glob('runs/*')))}"
    command = ["submit", "--from", earlier.id, "--json", *options, "--", *args]
    [run] = json.loads(earlier.user.run(*command, env={"OUT": str(out)}).stdout)
    return Run(earlier.user, run["id"], Path(run["dir"]), out, {})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.thorough
def test_two_ranks_continue_a_cleaned_run_and_leave_it_as_it_is(user):
    options = ["resume_cases/extended.py", "--gpus", 2, "--seed", 3, "--checkpoint-every", "1steps"]
    first = user.submit(*options, args=["Plain", "--checkpoints", "shared", "--epochs", 2])
    whole = user.submit(*options, args=["Plain", "--epochs", 4])
    first.wait()
    user.run("clean", first.id, "--yes")
    before = contents(first.folder) | contents(user.project / "shared")
    user.write("resume_cases/extended.py", "raise SystemExit('the new code')")

    rest = submit_from(first, "--continue", args=["--epochs", 4])
    status, _ = rest.wait(), whole.wait()
    assert (status["exactness"], status["step"], status["steps_redone"]) == ("unverified", 8, 0)
    assert status["notices"][0] == f"It continues {first.id} from step 4, with `--epochs 4`."
    for rank in (0, 1):
        assert (rest.out / f"digest-{rank}.txt").read_text() == (whole.out / f"digest-{rank}.txt").read_text()
    assert noted(rest.out, "batches") == noted(whole.out, "batches")[4:]
    assert {path: path.read_bytes() for path in before} == before


ECHO = """import os, random, sys
print('old', sys.argv[1:], os.environ['MODE'], os.environ['WORLD_SIZE'], random.random())
"""


def test_a_rerun_has_the_code_settings_seed_and_arguments(user):
    user.without_torch().write("echo.py", ECHO)
    user.write("job.yaml", 'script: echo.py\nparams: {lr: 1}\nargs: ["{{ run_dir }}/out"]\nenv: {MODE: a}\ngpus: 2\n')
    first = user.submit("job.yaml", args=["{{ text }} $HOME/x"])
    first.wait()
    [said] = [line for line in first.logs().splitlines() if line.startswith("old")]
    user.write("echo.py", ECHO.replace("old", "new"))

    again = submit_from(first)
    changed = submit_from(first, "--current-code", "--gpus", 1, "--set", "env.MODE=b", "--name", "b", args=["--x", "-"])
    again.wait(), changed.wait()
    assert said.replace(first.id, again.id) in again.logs()
    arguments = [f"{changed.folder}/out", "{{ text }} $HOME/x", "--x", "-"]
    assert f"new {arguments} b 1 {said.split()[-1]}" in changed.logs()
    assert changed.id.startswith("b-")

    for options, fix in (
        (["--continue"], "Leave out --continue"),
        (["--continue", "--seed", 1], "leave out the seed"),
        (["--set", "lr=2"], "after `--`"),
        (["echo.py"], "takes the script from RUN"),
    ):
        assert fix in user.run("submit", "--from", first.id, *options, status=2).stderr
    assert "need --from RUN" in user.run("submit", "echo.py", "--continue", status=2).stderr
    assert len(user.json("status")) == 3


@pytest.mark.thorough
def test_a_checkpoint_that_a_waiting_run_names_is_kept_until_that_run_has_ended(user):
    user.write("reads.py", "import sys, zipfile\nprint('whole:', zipfile.is_zipfile(sys.argv[1].partition('=')[2]))\n")
    options = ["--checkpoint-every", "2steps", "--set", "max_restarts=0"]
    training = user.submit("steady.py", *options, args=[30], faults="raise@batch:5")
    training.wait("failed")
    needed, other = sorted(training.folder.glob("checkpoints/*"))
    reader = user.submit("reads.py", "--after", training.id, args=[f"ckpt={needed}"])
    user.run("cancel", user.submit("reads.py", "--after", training.id, args=[f"ckpt={other}"]).id)
    training.resume()
    reader.wait()
    assert "whole: True" in reader.logs() and not other.exists()
    refusal = user.run("submit", "reads.py", "--local", "--", f"ckpt={other}", status=2).stderr
    assert f"does not have {other.name} any more" in refusal
