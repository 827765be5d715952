"""`status` and `why` when things are wrong."""

import json
import re
import shutil

import pytest

from support.user import stand_ins, until


@pytest.fixture
def person(researcher):
    researcher.without_torch().write("forever.py", "import time\nprint('up')\ntime.sleep(600)\n")
    return researcher


def test_pending_reasons(lab, person):
    lab.slurm("scontrol", "update", "PartitionName=spot", "State=DOWN")
    try:
        first = person.submit("forever.py", "--nodes", 3, "--gpus", 4)
        first.until(lambda: "up" in first.logs(), "output")
        waiting = {
            "waits for nodes to come free": person.submit("forever.py", "--nodes", 3, "--gpus", 4),
            "higher priority are ahead": person.submit("forever.py", "--nodes", 3, "--gpus", 4),
            "holds it back for a while": person.submit("forever.py", "--set", "sbatch.begin=now+1hour"),
            "you have put it on hold": person.submit("forever.py", "--set", "sbatch.hold=true"),
            "waits for another job": person.submit("forever.py", "--set", f"sbatch.dependency=afterok:{first.job_id}"),
            "its partition is closed": person.submit("forever.py", "--partition", "spot"),
        }
        for words, run in waiting.items():
            until(lambda words=words, run=run: words in run.why()["summary"], words, timeout=30)
    finally:
        person.run(
            "cancel",
            *(
                run["id"]
                for run in person.json("status", "--state", "pending")
                if run["reason"].endswith("(PartitionDown)")
            ),
            status=None,
        )
        lab.slurm("scontrol", "update", "PartitionName=spot", "State=UP")
    assert "scontrol release" in waiting["you have put it on hold"].why()["next_step"]
    table = person.run("status").stdout
    assert re.search(r"expected\s+to\s+start\s+in\s+(59m|1h)", table) and max(map(len, table.splitlines())) <= 80

    counting = dict.fromkeys(("squeue", "sacct", "scontrol", "sinfo"), f'echo >>{person.folder}/calls; exec $REAL "$@"')
    lab.slurm("scancel", first.job_id)
    person.run("status", "--all", env=stand_ins(person, **counting))
    assert len((person.folder / "calls").read_text()) <= 2
    until(lambda: "by root, with scancel" in first.why()["summary"], "accounting")


def test_the_truth_when_slurm_cannot_tell(person):
    run = person.submit("forever.py")
    run.until(lambda: "up" in run.logs(), "output")

    def seen(**scripts):
        [status] = person.json("status", run.id, env=stand_ins(person, **scripts))
        return status["state"], status["stale"] or status["reason"]

    down = "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1"
    assert seen(squeue=down) == ("running", "Slurm does not answer")
    assert "last known state" in person.run("status", env=stand_ins(person, squeue=down)).stdout
    gone = ("failed", f"job {run.job_id} is gone without a word from its supervisor")
    assert seen(squeue="true", sacct="exit 1") == gone, "accounting is off"
    assert seen(squeue="true") == gone, "accounting is behind"
    assert seen(squeue=f"echo '{run.job_id}|RUNNING|None|0|/another/job'", sacct="true") == gone, "the id was reused"
    assert seen() == ("running", "")

    entry = person.home / "index" / f"{run.id}.json"
    entry.write_text(json.dumps(json.loads(original := entry.read_text()) | {"cluster": "faraway"}))
    assert seen(squeue="true") == ("running", "it is on cluster faraway")
    entry.write_text(original)
    person.run("cancel", run.id)
    assert "with `hpcjobs cancel`" in run.why()["summary"]
    shutil.rmtree(run.folder)
    assert seen() == ("cancelled", "its run folder is gone; was scratch purged?")
