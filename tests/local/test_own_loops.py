"""Scripts that hpcjobs cannot resume: it says so, and a restart does them no harm."""

import pytest

from support.user import SCRIPTS


@pytest.fixture
def person(user):
    user.without_torch().write("own_loop.py", (SCRIPTS / "own_loop.py").read_text())
    return user


def kept(run):
    """Return the text of each copy of a model, by the copy's folder and the checkpoint's name."""
    found = (run.folder / "kept-checkpoints").rglob("model.safetensors")
    return {(path.relative_to(run.folder).parts[1], path.parent.name): path.read_text() for path in found}


def test_a_script_that_begins_again_loses_no_checkpoint_and_no_step_is_claimed(person):
    run = person.submit("own_loop.py", args=["folders"], faults="45,25")
    status = run.wait()
    assert kept(run) == {
        ("attempt-001", "checkpoint-30"): "step 30 of attempt 1",
        ("attempt-001", "checkpoint-40"): "step 40 of attempt 1",
        ("attempt-002", "checkpoint-10"): "step 10 of attempt 2",
        ("attempt-002", "checkpoint-20"): "step 20 of attempt 2",
    }
    assert len(list(run.folder.glob("kept-checkpoints/**/trainer_state.json"))) == 4
    assert [event["made_progress"] for event in run.events("attempt_ended")] == [True, False, False]
    assert (status["resumable"], status["steps_known"], status["step"], status["exactness"]) == (False, False, 0, None)
    for words in ("cannot resume", f"copied to {run.folder}/kept-checkpoints", "not seen to load"):
        assert sum(words in text for text in status["notices"]) == 1
    shown = {view: " ".join(person.run(view, run.id).stdout.split()) for view in ("status", "why", "report", "logs")}
    assert not [text for text in shown.values() if "step 0" in text or "0 redone" in text or "0 steps" in text]
    assert "redone steps" not in shown["report"]
    assert "cannot resume" in shown["logs"].partition("attempt 2")[0] and run.why()["step"] is None
    for words in ("command own_loop.py folders", f"outputs {run.out}", "kept kept-checkpoints/attempt-001: "):
        assert words in shown["status"]


def test_restart_args_are_given_once_there_is_a_checkpoint_and_its_progress_counts(person):
    options = ["--restart-args", "--resume 'a {{ name }}'", "--set", "max_restarts=2"]
    run = person.submit("own_loop.py", *options, args=["folders"], faults="5,,15,25,35,45")
    assert not any("not seen to load" in text for text in run.wait()["notices"])
    added = ["--resume", "a own_loop"]
    starts = [(1, 0, []), (3, 0, []), *((attempt, 10 * (attempt - 3), added) for attempt in range(4, 8))]
    expected = [f"attempt {attempt} starts at {step} with {args}" for attempt, step, args in starts]
    assert run.logs("--grep", "starts at").splitlines() == expected
    assert {copy for copy, _ in kept(run)} == {"attempt-005", "attempt-006"}


def test_without_restarts_a_torch_loop_stops_and_resume_adds_arguments(person):
    run = person.submit("own_loop.py", "--set", "restart=false", args=["file"], faults="25")
    status = run.wait("stopped")
    assert status["attempts"] == 1 and "restart is false" in status["reason"] and status["resumable"] is False
    before = (run.out / "net.pt").read_bytes()
    assert "go after `--`" in person.run("resume", run.id, "--resume", status=2).stderr
    run.resume("--", "--resume")
    run.wait()
    assert "attempt 2 starts at 20 with ['--resume']" in run.logs() and len(run.events("own_checkpoint_loaded")) == 1
    [copy] = run.folder.glob("kept-checkpoints/attempt-001/**/net.pt")
    assert copy.read_bytes() == before != (run.out / "net.pt").read_bytes()


def test_it_stops_where_no_copy_can_be_kept(person):
    person.write(
        "own_loop.py",
        "import os\nopen(os.environ['HPCJOBS_RUN_DIR'] + '/kept-checkpoints', 'w')\n"
        + (SCRIPTS / "own_loop.py").read_text(),
    )
    run = person.submit("own_loop.py", args=["folders"], faults="45")
    status = run.wait("stopped")
    assert status["attempts"] == 1 and "copy_checkpoints=false" in status["reason"]
    assert sorted(path.name for path in run.out.iterdir()) == ["checkpoint-30", "checkpoint-40"]
    run.resume("--set", "copy_checkpoints=false")
    run.wait()


HYDRA = """\
import os, hydra
def flaky():
    if os.environ["HPCJOBS_ATTEMPT"] == "1":
        raise OSError(116, "Stale file handle")
    raise KeyError("no such column")
@hydra.main(version_base=None)
def main(config):
    hydra.utils.instantiate({"_target_": "__main__.flaky"}) if config.target else flaky()
main()
"""


@pytest.mark.parametrize("target", ["false", pytest.param("true", marks=pytest.mark.thorough)])
def test_errors_that_hydra_wraps_are_healed_and_diagnosed(person, target):
    person.write("job.py", HYDRA)
    run = person.submit("job.py", args=[f"+target={target}"])
    assert "raised KeyError: 'no such column'" in run.wait("failed")["reason"]
    assert run.causes() == ["transient", "script_error"]
    assert 'raise KeyError("no such column")' in "".join(run.why()["evidence"])
    assert run.logs("--attempt", 2).count("Traceback") == 1
