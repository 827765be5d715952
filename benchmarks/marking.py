"""What it costs to find a script's own loop, beside the same run with find_loops=false."""

import shutil
import statistics
import time
from pathlib import Path

from benchmarks.figures import against, interleaved, row, shown

# A model, its helpers and, in every tenth file, a function that trains.
HELPER = "def helper{0}(rows, scale=2):\n    total = []\n    for row in rows:\n        if row:\n" + (
    "            total.append(row * scale + {0})\n    return {{'sum': sum(total), 'count': len(total)}}\n\n"
)
TRAINING = "def train(model, data, opt):\n    for x in data:\n        model(x).backward()\n        opt.step()\n"


def figures(user, *args, finds=True):
    options = ["--set", f"find_loops={finds}", "--checkpoint-every", "1h", "--set", "memory_checkpoints=off"]
    began, run = time.time(), user.submit("marked.py", *options, args=args)
    run.wait()
    [line] = [each for each in run.logs().splitlines() if each.startswith("figure")]
    return [float(each) - began * (args[0] == "start") for each in line.split()[1:]]


def both(user, case, rounds):
    contenders = {finds: lambda finds=finds: figures(user, case, finds=finds) for finds in (True, False)}
    return interleaved(contenders, rounds).values()


def measure(lab, user):
    shutil.copy(Path(__file__).with_name("scripts") / "marked.py", user.project)
    ours, without = ([1000 * each for [each] in samples] for samples in both(user, "step", 3))
    share = (statistics.median(ours) - statistics.median(without)) / 50
    beside = f"without: {shown(without, ' ms')}"
    yield row("CPU time in a step of 50 ms", shown(ours, " ms"), beside, f"{share:.2%} of it", "≤ 0.5%", share <= 0.005)
    for title, args in {
        "A `for` over text, before there is a model": ["with_for"],
        "The same, once there is one": ["with_for", "model"],
        "A `while` over text, once there is one": ["with_while", "model"],
    }.items():
        seconds = figures(user, *args)
        ratio = statistics.median(one / other for one, other in zip(seconds[::2], seconds[1::2], strict=True))
        beside = f"without: {shown(seconds[1::2], ' s')}"
        yield row(title, shown(seconds[::2], " s"), beside, f"{ratio:.3f}", "≤ 1.02", ratio <= 1.02)
    for number in range(500):
        text = "".join(map(HELPER.format, range(25))) + TRAINING * (number % 10 == 0)
        user.write(f"project/part{number // 25}/module{number}.py", text)
    titles = "Submit to the last import, with 500 modules", "Submit to the first step, with a walk over their state"
    for title, ours, without in zip(titles, *(zip(*each, strict=True) for each in both(user, "start", 5)), strict=True):
        yield against(title, ours, {"without": without}, most=1.1)
