"""What hpcjobs takes from a run to which nothing happens."""

import functools
import itertools
import json
import statistics
import subprocess
import time

import psutil

from benchmarks.figures import against, at_most, interleaved, row
from benchmarks.peers import Job
from hpcjobs.training.resume.stop_vote import SETTLING_STEPS

STEPS, ROUNDS, SECONDS = 300, 4, 20


def step_milliseconds(launcher, lab, user):
    job = Job(launcher, lab, user, nodes=1, ranks=4, steps=STEPS, checkpoint_every=0)
    job.wait_for(lambda: job.finished)
    job.end()
    return 1000 * statistics.median(b[0] - a[0] for a, b in itertools.pairwise(job.steps()[20:]))


def share_of_hooks(lab, user, workers):
    """Return each rank's percentage of 50 ms."""
    settings = {"nodes": 1, "ranks": 4, "steps": STEPS + SETTLING_STEPS, "checkpoint_every": 0, "workers": workers}
    job = Job("hpcjobs", lab, user, script="timed_hooks.py", **settings)
    job.run.wait()
    job.end()
    return [100 * statistics.mean(json.loads(path.read_text())) / 0.05 for path in job.out.glob("hooks-*")]


def helpers(user):
    """Return the supervisor and a launcher. Forked ranks have the launcher's command line, too."""
    named = {
        role: [process for process in user.processes() if f"hpcjobs.{role}" in process.cmdline()[:3]]
        for role in ("supervisor", "launcher")
    }
    return {role: min(processes, key=psutil.Process.create_time) for role, processes in named.items()}


def file_operations(lab, user, **settings):
    """Return the calls a second that name a path in the run's home, over all of its processes."""
    job = Job("hpcjobs", lab, user, checkpoint_every=0, **settings)
    job.wait_for(lambda: len(job.steps()) > 20)
    trace = user.folder / "trace"
    attach = [f"-p{process.pid}" for process in user.processes()]
    subprocess.run(["timeout", str(SECONDS), "strace", "-fqq", "-etrace=%file", "-o", trace, *attach])
    job.end()
    return sum(str(user.home) in line and "/logs/" not in line for line in trace.read_text().splitlines()) / SECONDS


def measure(lab, user):
    yield at_most("Time in our own hooks, of a 50 ms step on 4 ranks", share_of_hooks(lab, user, 0), 0.5, "%")
    yield at_most("The same, with a loader worker for each rank", share_of_hooks(lab, user, 1), 0.5, "%")
    launchers = {name: functools.partial(step_milliseconds, name, lab, user) for name in ("hpcjobs", "torchrun")}
    periods = interleaved(launchers, ROUNDS)
    yield against("The whole of such a step", periods.pop("hpcjobs"), periods, 1.01, unit=" ms")

    job = Job("hpcjobs", lab, user, ranks=4, checkpoint_every=0)
    job.wait_for(lambda: len(job.steps()) > 200)
    processes = helpers(user)
    shares = {role: [] for role in processes}
    for _ in range(3):
        before = {role: sum(process.cpu_times()[:2]) for role, process in processes.items()}
        time.sleep(SECONDS)
        for role, process in processes.items():
            shares[role].append(100 * (sum(process.cpu_times()[:2]) - before[role]) / SECONDS)
    for role, percentages in shares.items():
        yield at_most(f"The {role} at rest, of a core", percentages, 1, "%")
    yield at_most("The supervisor's memory", [processes["supervisor"].memory_info().rss / 1e6], 50, " MB")
    job.end()

    cases = {
        "2 ranks": {"ranks": 1},
        "8 ranks": {"ranks": 4},
        "2 ranks, 5 ms steps": {"ranks": 1, "step_seconds": 0.005},
    }
    rates = {name: file_operations(lab, user, **settings) for name, settings in cases.items()}
    text = "; ".join(f"{name}: {rate:.1f}" for name, rate in rates.items())
    is_flat = max(rates.values()) < 1.5 * min(rates.values())
    yield row("File operations a second on 2 nodes, logs aside", text, "", "", "flat in ranks and steps", is_flat)
