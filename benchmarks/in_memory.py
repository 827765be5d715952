"""What memory checkpoints cost, at the intervals that they choose."""

import statistics

from benchmarks.figures import against, at_most, measured, shown
from benchmarks.saving import train

CASES = {
    "a small model on 2 nodes of 2 ranks": {"kind": "small", "nodes": 2, "ranks": 2, "saves": 8},
    "1 GiB on one rank": {"saves": 2},
    "1 GiB on a node of 2 ranks": {"ranks": 2, "saves": 2},
}


def measure(lab, user):
    for what, settings in CASES.items():
        result = train("hpcjobs", lab, user, every=0, in_memory="auto", **settings)
        share = 100 * sum(result["stalls"]) / sum(result["intervals"])
        beside = f"a stall of {shown(result['stalls'], ' s')} every {shown(result['intervals'], ' s')}"
        measured[what] = result
        yield at_most(f"Memory checkpoints of {what}, of training time", [share], 0.5, "%", beside)
        if "small" in what:
            yield at_most("Their interval, which is the most that a dead node costs", result["intervals"], 5, " s")
    results = [train("hpcjobs", lab, user, every=0, saves=0, in_memory="5steps", killed=1) for _ in range(3)]
    added = [each["set_up"][1] - each["set_up"][0] for each in results]
    measured["loading 1 GiB"] = statistics.median(added)
    copies = {"one copy into existing tensors": [each["copy"] for each in results]}
    yield against("Added to a restart by loading 1 GiB from memory", added, copies, 3)
