"""An ending is true, and a stop loses nothing."""

import os
import signal
import textwrap

import psutil
import pytest

from support import forked
from support.user import SCRIPTS

thorough = pytest.mark.thorough
STOPS = SCRIPTS / "resume_cases/stops.py"


def stopped_once(folder, *args, faults="term@7", exactness="bitwise"):
    outcome = forked.run(folder / "stopped", STOPS, args, faults)
    assert outcome.digest and (outcome.attempts, outcome.exactness) == (2, exactness), outcome.log[-4000:]
    assert "resuming at step 7" in outcome.log
    return outcome.digest


IN_CI = {"flag": "lightning", "exit": "lightning", "asks": "plain", "compiled": "plain"}


@pytest.mark.parametrize(
    ("adapter", "habit"),
    [
        pytest.param(adapter, habit, marks=[] if IN_CI.get(habit) == adapter else thorough)
        for adapter in ("lightning", "plain")
        for habit in ("flag", "exit", "os_exit", "raises", "restores", "asks", "compiled", "sigwait")
    ],
)
def test_a_script_cannot_cut_its_fit_short_on_a_stop(tmp_path, adapter, habit):
    digest = stopped_once(tmp_path, adapter, habit)
    assert "'steps': 12" in digest
    assert habit != "flag" or digest == forked.run(tmp_path / "straight", STOPS, [adapter, habit]).digest


@pytest.mark.parametrize("adapter", [pytest.param("lightning", marks=thorough), "plain"])
def test_a_stop_completes_the_scripts_open_files(tmp_path, adapter):
    whole = ["rows.csv", "rows.gz", "rows.xz", "piped.gz", "zip", "tar", "db"]
    assert f"'whole': {whole}" in stopped_once(tmp_path, adapter, "files", exactness="unverified")


@pytest.mark.parametrize(
    "habit", ["daemon", *(pytest.param(each, marks=thorough) for each in ("thread", "executor", "process"))]
)
def test_a_stop_waits_for_the_scripts_background_save(tmp_path, habit):
    assert "'saved': True" in stopped_once(tmp_path, "plain", habit)


def test_a_stop_waits_for_lightnings_background_save(tmp_path):
    assert "'files': 3" in stopped_once(tmp_path, "lightning", "async_io")


def test_helpers_outlive_a_warning_and_can_still_be_terminated(tmp_path):
    assert "'ended': [True, True]" in stopped_once(tmp_path, "plain", "helpers", exactness="unverified")


def submit(user, source, *options):
    imports = "import ctypes, os, signal, subprocess, sys, threading, time\n"
    user.without_torch().write("job.py", imports + textwrap.dedent(source))
    return user.submit("job.py", *options)


HANDLERS = {
    "restores": "old = signal.signal(15, lambda *_: (signal.signal(15, old), warned.set()))",
    "os_exit": "signal.signal(15, lambda *_: os._exit(0))",
    "raises": "signal.signal(15, lambda *_: 1 / 0)",
    "sigwait": "signal.pthread_sigmask(signal.SIG_BLOCK, [15]); warned.wait = lambda: signal.sigwait([15])",
}


@pytest.mark.parametrize(
    ("handler", "whom"),
    [
        *[("restores", "getppid"), ("os_exit", "getpid"), ("raises", "getpid"), ("sigwait", "getppid")],
        *(pytest.param(*pair, marks=thorough) for pair in [("restores", "getpid"), ("raises", "getppid")]),
    ],
)
def test_a_script_with_no_adapter_that_a_stop_cuts_short_is_started_again(user, handler, whom):
    source = f"""
        warned = threading.Event()
        {HANDLERS[handler]}
        if os.environ["HPCJOBS_ATTEMPT"] == "1":
            os.kill(os.{whom}(), 15)
            warned.wait()
    """
    run = submit(user, source)
    run.wait()
    assert run.causes() == ["signalled", "finished"]


def test_a_script_that_ends_in_spite_of_a_stop_has_completed(user):
    run = submit(user, "os.kill(os.getpid(), 15)")
    assert run.wait()["attempts"] == 1


def test_a_command_that_the_warning_ends_has_not_completed_the_run(user):
    source = """
        if os.environ["HPCJOBS_ATTEMPT"] == "1":
            subprocess.run(f"trap 'exit 0' TERM; kill {os.getppid()} {os.getpid()} $$", shell=True)
    """
    run = submit(user, source)
    run.wait()
    assert run.causes() == ["signalled", "finished"]


def test_training_in_a_thread_has_not_ended_with_the_scripts_last_line(user):
    source = """
        def train():
            threading.main_thread().join()
            if os.environ["HPCJOBS_ATTEMPT"] == "1":
                os.kill(os.getpid(), 9)
        threading.Thread(target=train).start()
    """
    run = submit(user, source)
    run.wait()
    assert run.causes() == ["rank_killed", "finished"]


@thorough
def test_training_in_a_child_process_has_not_ended_with_the_scripts_last_line(user):
    run = submit(
        user, "import multiprocessing\nmultiprocessing.Process(target=time.sleep, args=[600]).start()\nprint('up')"
    )
    run.until(lambda: "up" in run.logs(), "the script")
    user.run("cancel", run.id)
    run.wait("cancelled")


@pytest.mark.parametrize("body", ["threading.Event().wait()", pytest.param("while 1: time.sleep(1)", marks=thorough)])
def test_a_thread_that_never_ends_is_named_and_left(user, body):
    source = f"""
        import atexit
        def listen():
            {body}
        threading.Thread(target=listen, name="listener").start()
        atexit.register(print, "exit handlers ran")
    """
    run = submit(user, source)
    [notice] = run.wait(timeout=200)["notices"]
    assert "listener" in notice and "exit handlers ran" in run.logs()


STAGED = """
    os.makedirs(folder := os.environ["HPCJOBS_LOCAL_DIR"] + "/samples", exist_ok=True)
    (file := open(f"{folder}/first", "w")).write("hours of work")
    %s
    print("up in", folder)
    time.sleep(600)
"""


def test_results_are_flushed_and_staged_out_when_the_job_is_ended(user):
    run = submit(user, STAGED % "", "--set", "stage_out=samples")
    folder = run.until(lambda: run.logs().partition("up in ")[2].strip(), "the script")
    run.supervisor().terminate()
    run.wait("cancelled", timeout=100)
    assert (run.folder / "outputs/samples/first").read_text() == "hours of work" and not os.path.exists(folder)


def test_results_are_staged_out_on_the_warning_while_a_handler_takes_its_time(user):
    source = STAGED % "signal.signal(15, lambda *_: file.flush())"
    run = submit(user, source, "--set", "stage_out=samples", "--set", f"local_dir={user.folder}")
    run.until(lambda: "up in" in run.logs(), "the script")
    [launcher] = psutil.Process(run.supervisor().pid).children()
    launcher.send_signal(signal.SIGTERM)
    run.until((run.folder / "outputs/samples/first").exists, "the copy")
    assert not run.causes()


@thorough
def test_wandb_gets_each_model_and_histogram_once(tmp_path):
    faults = "term@8,kill@11"
    script, settings = SCRIPTS / "resume_cases/wandb_extras.py", ["checkpoint_every=5steps"]
    straight, stopped = (forked.run(tmp_path / f"run{each}", script, [], each, settings) for each in ("", faults))
    assert "'histograms': 12" in straight.digest and "'models': 8" in straight.digest, straight.log
    assert stopped.digest == straight.digest, stopped.log


TWO_RANKS = ["resume_cases/two_ranks.py", "--gpus", 2, "--seed", 1]


@pytest.mark.parametrize("case", ["agreeing", pytest.param("agreeing_sized", marks=thorough)])
def test_uneven_ranks_may_agree_to_end_the_epoch(user, case):
    run = user.submit(*TWO_RANKS, args=[case], faults="term@5,term@7")
    assert run.wait()["exactness"] == "bitwise" and run.causes() == ["signalled", "signalled", "finished"]
    assert "'steps': 15" in (run.out / "digest-0.txt").read_text()


@thorough
def test_uneven_ranks_that_do_not_agree_are_refused(user):
    run = user.submit(*TWO_RANKS, "--set", "max_restarts=0", args=["not_agreeing"])
    assert "Rank 0 ran out of data after 5 batches" in run.wait("failed")["reason"]


@thorough
def test_why_names_an_error_behind_which_the_script_hangs(user):
    run = user.submit(*TWO_RANKS, "--hang-timeout", "12s", "--set", "max_restarts=0", args=["raising"])
    run.until(lambda: "rank 1 raised ValueError: a label" in run.why()["detail"], "why to name the error")
    assert "rank 1 on" in run.wait("failed", timeout=100)["reason"]
    why = run.why()
    assert (why["cause"], why["rank"], why["evidence"][-1]) == (
        "script_error",
        1,
        "ValueError: a label is out of range",
    )


@pytest.mark.parametrize("steps_in_except", [False, pytest.param(True, marks=thorough)])
def test_a_hang_is_blamed_on_an_error_only_if_training_has_not_gone_on(user, steps_in_except):
    source = f"""
        import hpcjobs
        def train(seconds):
            for _ in range(10 * seconds + 5):
                hpcjobs.context().should_stop, time.sleep(0.1)
        train(0)
        try:
            raise KeyError("label")
        except KeyError:
            {"train(3)" if steps_in_except else "pass"}
            threading.Event().wait()
    """
    run = submit(user, source, "--hang-timeout", "4s", "--set", "max_restarts=0")
    reason = run.wait("stopped" if steps_in_except else "failed")["reason"]
    assert ("raised KeyError: 'label', and then hung" in reason) != steps_in_except
