"""What a checkpoint of 1 GiB costs."""

import functools
import json
import re
import shutil
import statistics
import sys
from pathlib import Path

from benchmarks.figures import against, at_most, interleaved, shown

SCRIPT = Path(__file__).with_name("scripts") / "large.py"
EVERY, SAVES, ROUNDS = 60, 3, 2
DATA = {
    "paths": "10 million paths and labels, in two lists",
    "pairs": "a list of 10 million pairs",
    "records": "a dict of 10 million records",
    "array": "a 4 GiB array and 10 million labels",
    "tensors": "100,000 tensors, 2 GiB in all",
    "parts": "2,000 data sets of 5,000 items each",
}
ASYNCHRONOUS = ("AsyncCheckpointIO", "async_save", "async_save in a thread")


def train(way, lab, user, kind="whole", nodes=1, ranks=1, every=EVERY, saves=SAVES, in_memory="off", **env):
    (out := user.folder / "saved").mkdir()
    arguments = [way, kind, out, every, saves]
    if way == "hpcjobs":
        shutil.copy(SCRIPT, user.project)
        options = ["--nodes", nodes, "--gpus", ranks, "--set", f"memory_checkpoints={in_memory}", "--wait"]
        run = user.submit(SCRIPT.name, "--checkpoint-every", f"{every or 10**9}steps", *options, args=arguments, **env)
        shutil.rmtree(run.folder)
    else:
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
        lab.slurm("srun", "-Jbash", sys.executable, *torchrun, SCRIPT, *map(str, arguments))
    result = json.loads((out / "result.json").read_text())
    shutil.rmtree(out)
    return result


def stalls_and_memory(ways, lab, user, **settings):
    results = interleaved({way: functools.partial(train, way, lab, user, **settings) for way in ways}, ROUNDS)
    stalls = {way: [stall for result in each for stall in result["stalls"]] for way, each in results.items()}
    return stalls, {way: [result["memory"] for result in each] for way, each in results.items()}


def save_milliseconds(data, user):
    shutil.copy(script := SCRIPT.with_name("large_data.py"), user.project)
    logs = user.submit(
        script.name, "--checkpoint-every", "20steps", "--set", "memory_checkpoints=off", "--wait", args=[data]
    ).logs()
    return list(map(float, re.findall(r"save took (\S+)", logs)))


def added_by_data(user):
    small = statistics.median(without := save_milliseconds("small", user))
    for data, what in DATA.items():
        added = [each - small for each in save_milliseconds(data, user)]
        yield at_most(f"Added to a save by {what}", added, 50, " ms", f"the save itself: {shown(without, ' ms')}")


def measure(lab, user):
    yield from added_by_data(user)
    ways = ("hpcjobs", "Lightning", *ASYNCHRONOUS)
    stalls, memory = stalls_and_memory(ways, lab, user)
    yield against("Stall for a 1 GiB checkpoint", stalls["hpcjobs"], {"Lightning": stalls["Lightning"]}, 0.1)
    yield against("The same", stalls["hpcjobs"], {way: stalls[way] for way in ASYNCHRONOUS}, 1)
    beside = "; ".join(f"{way}: {shown(memory[way], ' GiB')}" for way in ways[1:])
    yield at_most("Extra memory for it", memory["hpcjobs"], 1.2, " GiB", beside)
