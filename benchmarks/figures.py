"""Taking samples in turn, and writing them as rows of a table."""

import statistics
import subprocess
import time

measured = {}  # what the estimate on paper takes from the suites before it


def interleaved(contenders, rounds):
    """Call each contender once a round, so that a change in the machine's load meets them all."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, take in contenders.items():
            samples[name].append(take())
    return samples


def timed(command, user):
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), env=user.env, cwd=user.project, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def shown(samples, unit):
    def number(value):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"

    spread = f" ({number(min(samples))} to {number(max(samples))})" if min(samples) != max(samples) else ""
    return f"{number(statistics.median(samples))}{unit}{spread}"


def row(measure, ours, beside="", ratio="", target="", met=None):
    verdict = {True: "met", False: "**missed**", None: ""}[met]
    return f"| {measure} | {ours} | {beside} | {ratio} | {target} | {verdict} |"


def against(measure, ours, peers, most=None, least=None, unit=" s"):
    """Compare with the best of the peers."""
    best = (max if least else min)(map(statistics.median, peers.values()))
    ratio = statistics.median(ours) / best
    beside = "; ".join(f"{name}: {shown(samples, unit)}" for name, samples in peers.items())
    target, met = (f"≥ {least}", ratio >= least) if least else (f"≤ {most}", ratio <= most)
    return row(measure, shown(ours, unit), beside, f"{ratio:.3g}", target, met)


def at_most(measure, ours, most, unit, beside=""):
    return row(measure, shown(ours, unit), beside, "", f"≤ {most}{unit}", statistics.median(ours) <= most)
