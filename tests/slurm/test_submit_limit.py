"""Sweeps that are larger than the site's limit on submitted jobs."""

import itertools

import pytest

from support.user import stand_ins, until

thorough = pytest.mark.thorough
JOB = """
import hpcjobs, os, pathlib, sys, time
here = hpcjobs.context()
print("up")
while (os.path.exists("hold") or os.path.exists(f"hold-{sys.argv[2]}")) and not here.should_stop:
    time.sleep(0.05)
if not here.should_stop:
    pathlib.Path(os.environ["OUT"], f"{sys.argv[2]} {os.environ.get('SEEN')}").touch(exist_ok=False)
"""


@pytest.fixture
def person(researcher):
    researcher.without_torch().write("job.py", JOB)
    return researcher


def sweep(person, count, *options, target="job.py"):
    return person.submit_group(target, "--sweep", f"n={','.join(map(str, range(count)))}", *options)


def complete_unwatched(runs, seen=None):
    """No command from the login node helps them along."""
    for run in runs:
        until(lambda run=run: run.events("ended"), f"the end of {run.id}")
    assert sorted(path.name for path in runs[0].out.iterdir()) == sorted(f"{n} {seen}" for n in range(len(runs)))
    assert {each["state"] for each in runs[0].user.json("status", "last")} == {"completed"}


@pytest.mark.parametrize(
    ("count", "limit"), [(8, 3), pytest.param(200, 10, marks=[thorough, pytest.mark.timeout(1800)])]
)
def test_every_run_completes_with_no_process_on_the_login_node(lab, person, count, limit):
    """The first jobs all end at once. A set-up line must not act again in the jobs that one of them queues."""
    person.write("job.yaml", "script: job.py\nsetup: export SEEN=x$SEEN\n")
    hold = person.write("hold", "")
    with lab.submit_limit(limit):
        runs = sweep(person, count, target="job.yaml")
        assert len(lab.queue()) == limit
        assert not [each for each in person.processes() if "SLURM_JOB_ID" not in each.info["environ"]]
        last = runs[-1].status()
        assert (last["state"], last["job_id"]) == ("pending", None) and "limit on submitted jobs" in last["reason"]
        until(lambda: all(run.events("attempt_started") for run in runs[:limit]), "the first runs")
        hold.unlink()
        complete_unwatched(runs, seen="x")
    assert {len(run.events("submitted")) for run in runs} == {1}


@pytest.mark.parametrize("command", [pytest.param("cancel", marks=thorough), "scancel"])
def test_a_cancel_reaches_the_runs_that_have_no_job_and_a_resume_fits_the_limit_too(lab, person, command):
    hold = person.write("hold", "")
    with lab.submit_limit(2):
        runs = sweep(person, 4)
        until(lambda: all(run.events("attempt_started") for run in runs[:2]), "the first runs")
        person.run("cancel", "job") if command == "cancel" else person.slurm("scancel", f"--user={person.env['USER']}")
        until(lambda: not lab.queue(), "an empty queue")
        assert [each["state"] for each in person.json("status", "job")] == ["cancelled"] * 4 and not lab.queue()
        for path in (hold, *runs[0].out.iterdir()):
            path.unlink()
        person.run("resume", "job", "--wait", env=runs[0].env)
    complete_unwatched(runs)


@thorough
def test_jobs_that_end_together_have_their_places_filled(lab, person):
    first, *rest = (person.write(name, "") for name in ("hold", *(f"hold-{n}" for n in range(3, 7))))
    with lab.submit_limit(4):
        runs = sweep(person, 7)
        until(lambda: all("up" in run.logs() for run in runs[:4]), "the first runs")
        first.unlink()
        until(lambda: runs[5].events("attempt_started"), "two more runs, while the fourth goes on", timeout=60)
        for path in rest:
            path.unlink()
        complete_unwatched(runs)


@thorough
def test_runs_that_could_queue_no_successor_are_queued_by_those_that_end(lab, person):
    hold = person.write("hold", "")
    with lab.submit_limit(2):
        runs = sweep(person, 4, "--set", "requeue=false")
        runs[0].until(lambda: "up" in runs[0].logs() and "up" in runs[1].logs(), "the first runs")
        lab.slurm("scancel", "--batch", "--signal=USR1", runs[0].job_id)
        until(lambda: len(lab.queue()) == 1, "the job to give up")
        hold.unlink()
        complete_unwatched(runs)
    assert runs[0].causes() == ["time_limit", "finished"]


@thorough
def test_at_once_holds_and_a_request_that_slurm_rejects_late_fails_only_its_run(lab, person):
    variants = "variants: [{}, {}, {}, {sbatch: {licenses: none-such}}, {}]"
    person.write("job.yaml", f"script: job.py\nargs: [n, '{{{{ run_id }}}}']\n{variants}\n")
    with lab.submit_limit(2):
        good = person.submit_group("job.yaml", "--at-once", 1)
        bad = good.pop(3)
        until(lambda: good[-1].events("ended"), "the last run")
        bad.wait("failed")
    assert bad.why()["cause"] == "rejected" and "license" in bad.status()["reason"]
    for earlier, later in itertools.pairwise(good):
        assert earlier.events("ended")[0]["time"] < later.events("attempt_started")[0]["time"]


@thorough
def test_with_room_for_one_job_a_waiting_command_queues_the_rest(lab, person):
    counting = stand_ins(person, sbatch=f'echo >>{person.folder}/calls; exec $REAL "$@"')
    with lab.submit_limit(1):
        said = person.run("submit", "job.py", "--sweep", "n=0,1,2", "--wait", env={"OUT": ".", **counting}).stdout
    assert "may need `hpcjobs wait" in " ".join(said.split()) and said.count("is completed") == 3
    assert len((person.folder / "calls").read_text()) < 25
