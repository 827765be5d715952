"""What follows each kind of failure, and what `why` says of it."""

import os
import re
from pathlib import Path

import pytest
import torch

from support.user import needs_a_scaler_for_cpus, until

FAILURES = {
    "missing_module": ("import not_installed_anywhere", "no module not_installed_anywhere"),
    "missing_file": ("open('data/train.csv')", "'data/train.csv'"),
    "disk_full": ("with open('/dev/full', 'w') as file:\n    file.write('x')", "hpcjobs clean"),
    "segmentation_fault": ("import ctypes; ctypes.string_at(0)", "compiled code crashed"),
    "host_memory": ("bytearray(1 << 50)", "hpcjobs resume .* --mem 4G"),
    "script_error": (
        "try:\n    1 / 0\nexcept ZeroDivisionError:\n    raise KeyError('k')  # CUDA out of memory",
        "an error of its own",
    ),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failure_before_the_first_step_is_named_and_not_retried(user, cause):
    source, words = FAILURES[cause]
    user.without_torch().write("job.py", f"print('No space left on device, said a warning')\n{source}\n")
    run = user.submit("job.py", "--mem", "2G")
    assert run.wait("failed")["attempts"] == 1
    why = run.why()
    assert (why["cause"], why["rank"]) == (cause, 0) and re.search(words, f"{why['summary']} {why['next_step']}")
    assert why["evidence"][0].startswith(("Traceback", "Fatal")) and 'job.py", line' in "".join(why["evidence"])
    assert "before its first step" in user.run("why", "last").stdout.replace("\n" + " " * 12, " ")


@pytest.mark.parametrize(
    ("printed", "cause"),
    [
        ("CUDA error: device-side assert triggered", "gpu_kernel"),
        ("CUDA error: an illegal memory access was encountered", "gpu_kernel"),
    ],
)
def test_an_abort_by_nccls_watchdog_for_the_scripts_own_error_is_not_blamed_on_the_node(user, printed, cause):
    watchdog = f"terminate called: Process group watchdog thread terminated with exception: {printed}"
    user.without_torch().write("job.py", f"import os\nprint({watchdog!r})\nos.abort()\n")
    run = user.submit("job.py")
    run.wait("failed")
    assert (run.causes(), run.why()["cause"]) == (["script_error"], cause)


def test_transient_errors_are_retried_after_a_pause(user):
    user.without_torch().write(
        "job.py", "import os\nif os.environ['HPCJOBS_ATTEMPT'] == '1':\n    raise OSError(116, 'Stale file handle')\n"
    )
    run = user.submit("job.py")
    run.wait()
    assert run.causes() == ["transient", "finished"]
    assert run.events("attempt_started")[1]["time"] - run.events("attempt_ended")[0]["time"] >= 5


@pytest.mark.parametrize("budget", ["max_total_time=2s", "max_gpu_hours=0.001"])
def test_a_budget_stops_the_run_and_tells_the_user(user, budget):
    user.without_torch().write(
        "job.py", "import hpcjobs, time\nwhile not hpcjobs.context().should_stop:\n    time.sleep(0.05)\n"
    )
    user.write("tell.sh", 'echo "$HPCJOBS_STATE $HPCJOBS_RUN_ID $1" >> told\n')
    run = user.submit("job.py", "--gpus", 2, "--set", budget, "--set", "on_end=sh tell.sh '{{ name }}'")
    assert budget.partition("=")[0] in run.wait("stopped")["reason"] and run.causes() == ["budget"]
    until(lambda: not user.processes(), "the job to leave")
    assert (user.project / "told").read_text() == f"stopped {run.id} job\n"


@pytest.fixture
def small_cgroup():
    """Return a set-up line that moves a job into a cgroup of 200 MB."""
    own = re.search(r":memory:(.*)", Path("/proc/self/cgroup").read_text())
    folder = Path(f"/sys/fs/cgroup{f'/memory{own[1]}' if own else ''}/hpcjobs-test-{os.getpid()}")
    try:
        folder.mkdir()
        (folder / ("memory.limit_in_bytes" if own else "memory.max")).write_text("200M")
    except OSError as error:
        pytest.skip(f"no memory cgroup can be made here: {error}")
    for swap, limit in (("memory.memsw.limit_in_bytes", "200M"), ("memory.swap.max", "0")):
        if (folder / swap).exists():
            (folder / swap).write_text(limit)
    yield f"echo $$ > {folder}/cgroup.procs"
    until(lambda: not (folder / "cgroup.procs").read_text(), "the job to leave")
    folder.rmdir()


def test_the_kernels_kill_for_memory_is_told_from_any_other(user, small_cgroup):
    user.without_torch().write("job.py", "hoard = b'x' * (400 << 20)\n")
    run = user.submit("job.py", "--mem", "200M", "--set", f"setup={small_cgroup}")
    assert "ran out of host memory" in run.wait("failed")["reason"]
    assert run.causes() == ["out_of_memory"] and f"hpcjobs resume {run.id} --mem 1G" in run.why()["next_step"]


def test_a_loss_that_is_not_finite_and_unused_parameters(user):
    needs_a_scaler_for_cpus()
    options = ["troubled.py", "--checkpoint-every", "3steps"]
    diverges, overflows = (user.submit(*options, args=[trouble]) for trouble in ("diverges", "overflows"))
    unused = user.submit(*options, "--gpus", 2, args=["unused"])
    assert "the loss is inf at step 8" in diverges.wait("failed")["reason"]
    assert (diverges.causes(), diverges.why()["cause"]) == (["non_finite"], "non_finite_loss")
    newest = torch.load(max(diverges.folder.glob("checkpoints/*")))
    assert newest["global_step"] == 6 and all(weights.isfinite().all() for weights in newest["state_dict"].values())
    assert overflows.wait()["step"] == 12, "the scaler skips that step"
    unused.wait("failed")
    assert unused.why()["cause"] == "unused_parameters"


@pytest.mark.thorough
def test_a_slow_but_healthy_run_is_left_alone_and_its_slow_rank_is_named(user):
    run = user.submit("troubled.py", "--gpus", 2, "--hang-timeout", "4s", args=["slow"])
    run.until(lambda: any("slow_rank" in event for event in run.events("notice")), "a slow rank")
    user.write("enough", "")
    status = run.wait()
    assert status["attempts"] == 1 and status["step"] > 40
    assert any(re.match(r"Rank 1 on \S+ is persistently slow", text) for text in status["notices"])


@pytest.mark.thorough
def test_a_rank_that_crashes_as_it_gives_its_stack_has_hung_all_the_same(user):
    run = user.submit("steady.py", "--hang-timeout", "6s", args=[30], faults="brittle@batch:20")
    run.wait()
    assert run.causes() == ["hung", "finished"]


@pytest.mark.thorough
def test_a_hang_is_found_with_no_timeout_given(user):
    run = user.submit("steady.py", "--gpus", 2, args=[30], faults="sleep@batch:20")
    run.wait()
    assert run.causes() == ["hung", "finished"] and run.why()["detail"].startswith("no progress for 1m")
