"""The useful share of 1,024 GPUs with a 16 GiB checkpoint and one fault an hour, from the costs of this run."""

import statistics

from benchmarks.figures import measured, row

GIB, RANKS_A_NODE, HOUR = 16, 8, 3600
HOOKS = 5  # seconds an hour, with steps of half a second


def measure(lab, user):
    if not {"1 GiB on one rank", "dead node"} <= measured.keys():
        raise SystemExit("on_paper needs the figures of recovery and in_memory; name those before it.")
    copies, part = measured["1 GiB on one rank"], GIB / RANKS_A_NODE
    # A node's ranks each copy a part, at the same time, and the interval grows with the stall.
    stall, interval = (part * statistics.mean(copies[name]) for name in ("stalls", "intervals"))
    loading = measured["loading 1 GiB"]
    # Every rank loads all of it. A spare's ranks first receive their parts, here at the same rate.
    for fault, restart in (
        ("a killed rank", measured["killed rank"] + GIB * loading),
        ("a dead node, with a spare", measured["dead node"] + (GIB + part) * loading),
    ):
        lost = {"stalls": HOUR * stall / interval, "redone": interval / 2, "restart": restart, "hooks": HOOKS}
        share = 100 * (1 - sum(lost.values()) / HOUR)
        beside = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in lost.items())
        yield row(f"Useful share on paper, if each fault is {fault}", f"{share:.1f}%", beside, "", "≥ 97%", share >= 97)
