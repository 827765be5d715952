"""How quickly the commands answer."""

import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from benchmarks.figures import against, at_most, interleaved, timed
from hpcjobs import files
from hpcjobs.runs import index
from support.user import stand_ins

HPCJOBS = Path(sys.executable).with_name("hpcjobs")
BARE = [sys.executable, "-c", "import click, yaml"]
LIVE = 0.1


def measure(lab, user):
    user.write("job.py", "print('hello')\n")
    commands = {"bare": BARE, "help": [HPCJOBS, "--help"], "dry": [HPCJOBS, "submit", "onset", "--dry-run"]}
    samples = interleaved({name: lambda c=command: timed(c, user) for name, command in commands.items()}, 21)
    bare = {"`import click, yaml`": samples["bare"]}
    yield against("`--help`", samples["help"], bare, 2.5)
    yield against("`submit --dry-run`", samples["dry"], bare, 2.5)

    ended = user.submit("job.py", "--wait")
    yield from _long_log(user, ended)
    for count, most in ((1000, 5), (10_000, 50)):
        _fill(lab, user, ended, count)
        status = {"bare": BARE, "": [HPCJOBS, "status"], " --all --json": [HPCJOBS, "status", "--all", "--json"]}
        samples = interleaved({name: lambda c=command: timed(c, user) for name, command in status.items()}, 7)
        bare = {"`import click, yaml`": samples.pop("bare")}
        for options, seconds in samples.items():
            yield against(f"`status{options}`, {count:,} runs, {LIVE:.0%} of them queued", seconds, bare, most)
    counting = dict.fromkeys(("squeue", "sacct", "scontrol", "sinfo"), f'echo >>{user.folder}/calls; exec $REAL "$@"')
    user.run("status", "--all", env=stand_ins(user, **counting))
    yield at_most("Scheduler calls for that", [len((user.folder / "calls").read_text())], 2, "")


def _fill(lab, user, ended, count):
    """Ended runs are copies of a real one's records. Queued ones are real jobs, which wait for tomorrow."""
    with mock.patch.dict(os.environ, HPCJOBS_HOME=str(user.home)):
        model, present = index.by_id(ended.id), len(index.entries())
        user.write("queued.yaml", "script: job.py\nsbatch: {begin: now+1day}\n")
        queued = round((count - present) * LIVE)
        user.run("submit", "queued.yaml", "--sweep", f"n={','.join(map(str, range(queued)))}")
        for number in range(present + queued, count):
            copy = dataclasses.replace(model, dir=f"{model.dir}-{number}", created=time.time(), summary=None)
            for path in (ended.folder / "spec.json", *(ended.folder / "events").iterdir()):
                files.append_text(Path(copy.dir) / path.relative_to(ended.folder), path.read_text())
            index.add(copy)
    user.run("status")  # the first look at an ended run reads its events, and notes its end in the index


def _long_log(user, run):
    log, block = run.folder / "logs/attempt-001/rank-0.log", f"2026-01-01T00:00:00.000Z {'x' * 102}\n" * 8192
    with log.open("a") as file:
        file.writelines([block] * 1024)
    command = [HPCJOBS, "logs", run.id, "--tail", "100"]
    samples = interleaved({"tail": lambda: timed(command, user), "bare": lambda: timed(BARE, user)}, 7)
    yield against("`logs --tail 100` of 1 GiB", samples["tail"], {"`import click, yaml`": samples["bare"]}, 2.5)
    peak = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=s.DEVNULL); print(r.getrusage(-1)[2])"
    )
    kibibytes = subprocess.check_output([sys.executable, "-c", peak, *command], env=user.env)
    yield at_most("Its memory", [int(kibibytes) * 1024 / 1e6], 100, " MB")
    log.unlink()
