"""What a checkpoint of 1 GiB costs that FSDP2 has split over two ranks."""

from benchmarks.figures import against, at_most, shown
from benchmarks.saving import stalls_and_memory, train

ASYNCHRONOUS = ("async_save", "async_save in a thread")
LAYOUT = {"kind": "sharded", "ranks": 2, "every": 40}


def measure(lab, user):
    stalls, memory = stalls_and_memory(("hpcjobs", "Lightning", *ASYNCHRONOUS), lab, user, **LAYOUT)
    yield against("Stall for 1 GiB of sharded state", stalls["hpcjobs"], {"Lightning": stalls["Lightning"]}, 0.1)
    yield against("The same", stalls["hpcjobs"], {way: stalls[way] for way in ASYNCHRONOUS}, 1)
    ours = memory.pop("hpcjobs")
    beside = "; ".join(f"{way}: {shown(each, ' times')}" for way, each in memory.items())
    yield at_most("Extra host memory for it, over a rank's share", ours, 1.5, " times", beside)
    with_copies = train("hpcjobs", lab, user, **LAYOUT, saves=1, in_memory="15steps")
    yield at_most("The same, with memory checkpoints", [with_copies["memory"]], 2.2, " times")
