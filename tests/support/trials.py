"""Sweeps of scripts/trial.py, and what their runs have noted."""

import contextlib
from typing import NamedTuple

import psutil

from support.user import SCRIPTS, until


class Note(NamedTuple):
    what: str  # began or ended
    value: str  # a process id, or the digest of the weights
    attempt: str
    job: str
    gpu: str
    time: str


def sweep(user, numbers, *options, **env):
    """Return the runs, in the order of `numbers`."""
    user.without_torch().write("trial.py", (SCRIPTS / "trial.py").read_text())
    values = ",".join(map(str, numbers))
    return user.submit_group("trial.py", "--sweep", f"n={values}", "--cpus", 1, *options, omp_num_threads=1, **env)


def notes(run, what):
    swept = dict(pair.split("=") for pair in run.label.split(","))
    path = run.out / f"{swept['n']}-{swept.get('seed', 0)}"
    lines = path.read_text().splitlines(True) if path.exists() else []
    return [note for line in lines if line.endswith("\n") and (note := Note(*line.split())).what == what]


def weights(run):
    [digest] = {note.value for note in notes(run, "ended")}
    return digest


def training(runs, count, attempt=1):
    """Wait until so many of the runs have made steps in that attempt or a later one, and return those."""

    def those():
        found = [run for run in runs if any(each["attempt"] >= attempt for each in run.events("fit_started"))]
        return found if len(found) >= count else None

    return until(those, f"{count} runs to train")


def most_at_once(runs):
    """By their supervisors' events."""
    changes = [(e["time"], 1) for run in runs for e in run.events("attempt_started")]
    changes += [(e["time"], -1) for run in runs for e in run.events("attempt_ended")]
    return max(sum(change for time, change in changes if time <= now) for now, _ in changes)


def job_supervisors(user):
    """Those of the runs are their children, and have the same command line."""
    found = {each for each in user.processes() if "hpcjobs.supervisor" in each.info["cmdline"]}
    with contextlib.suppress(psutil.Error):
        return [each for each in found if each.parent() not in found]
    return job_supervisors(user)
