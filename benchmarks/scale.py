"""The real supervisor and commands, over 1,024 simulated nodes of 8 ranks and a million steps."""

import sys
import time
from pathlib import Path

import psutil

from benchmarks.command_line import BARE, HPCJOBS
from benchmarks.figures import at_most, interleaved, row, shown, timed
from support.user import until

NODES, RANKS, SECONDS = 1024, 8, 40
# The supervisor as it is, but for what it launches.
SUPERVISOR = f"""#!{sys.executable}
import runpy, subprocess, sys
from hpcjobs.schedulers.local import LocalAllocation

def launch(self, command, env, options):
    nodes = [sys.executable, {str(Path(__file__).with_name("scripts") / "simulated_nodes.py")!r}, *command[-3:]]
    return [subprocess.Popen(nodes, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)]

LocalAllocation.launch = launch
del sys.argv[1:3]
runpy.run_module("hpcjobs.supervisor", run_name="__main__")
"""


def measure(lab, user):
    user.write("job.py", "")
    (python := user.write("supervisor", SUPERVISOR)).chmod(0o755)
    options = ["--local", "--nodes", NODES, "--gpus", RANKS, "--hang-timeout", "30s", "--set", f"python={python}"]
    run = user.submit("job.py", *options)
    run.until((run.folder / "at-rest").exists, "training")
    supervisor = psutil.Process(int(run.job_id))
    before = sum(supervisor.cpu_times()[:2])
    time.sleep(SECONDS)
    share = 100 * (sum(supervisor.cpu_times()[:2]) - before) / SECONDS
    yield at_most(f"The supervisor of {NODES:,} nodes at rest, of a core", [share], 1, "%")
    yield at_most("Its memory", [supervisor.memory_info().rss / 1e6], 50, " MB")
    yield from commands(user, "while it runs", ["status", "last"])

    until(lambda: run.events("ended"), "the end")
    why = run.why()
    assert run.causes() == ["hung", "script_error", "script_error"] and why["rank"] == NODES * RANKS * 2 // 3, why
    assert f"rank {why['rank']} on" in why["decisions"][0]["detail"]
    others = sum(
        path.is_file() and "logs" not in path.parts for path in run.folder.rglob("*") if "code" not in path.parts
    )
    yield row("Files in its folder after three attempts, logs and code aside", others)
    tail = ["logs", "last", "--tail", "100"]
    yield from commands(user, "once it has failed", ["why", "last"], tail, [*tail, "--rank", "all"], ["report", "last"])


def commands(user, when, *listed):
    for words in listed:
        both = {"ours": lambda words=words: timed([HPCJOBS, *words], user), "bare": lambda: timed(BARE, user)}
        samples = interleaved(both, 5)
        beside = f"`import click, yaml`: {shown(samples['bare'], ' s')}"
        yield row(f"`{' '.join(words)}`, {when}", shown(samples["ours"], " s"), beside)
