"""What a checkpoint of 1 GiB costs."""

import functools
import json
import shutil
import sys
from pathlib import Path

from benchmarks.figures import against, at_most, interleaved, shown

SCRIPT = Path(__file__).with_name("scripts") / "large.py"
EVERY, SAVES, ROUNDS = 60, 3, 2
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


def measure(lab, user):
    ways = ("hpcjobs", "Lightning", *ASYNCHRONOUS)
    stalls, memory = stalls_and_memory(ways, lab, user)
    yield against("Stall for a 1 GiB checkpoint", stalls["hpcjobs"], {"Lightning": stalls["Lightning"]}, 0.1)
    yield against("The same", stalls["hpcjobs"], {way: stalls[way] for way in ASYNCHRONOUS}, 1)
    beside = "; ".join(f"{way}: {shown(memory[way], ' GiB')}" for way in ways[1:])
    yield at_most("Extra memory for it", memory["hpcjobs"], 1.2, " GiB", beside)
