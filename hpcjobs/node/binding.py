"""Bind each rank to the cores near its GPU. Slurm cannot, as it sees one task a node."""

import os
from collections.abc import Sequence
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")


def cores_near(pci_addresses: Sequence[str], devices: Path = PCI_DEVICES) -> list[set[int]]:
    """Return the cores for each local rank, or nothing if the node does not tell or the job says not to bind."""
    if not pci_addresses or os.environ.get("HPCJOBS_BIND") == "none":
        return []
    try:
        near = [_parse((devices / address / "local_cpulist").read_text()) for address in pci_addresses]
    except (OSError, ValueError):
        return []
    return share_out(os.sched_getaffinity(0), near)


def share_out(allowed: set[int], near: Sequence[set[int]]) -> list[set[int]]:
    """Ranks that are near the same cores share them. Where those are too few, they get farther ones as well."""
    wanted_by_some = set().union(*near)
    bound = []
    for cores in near:
        fair_share = max(len(allowed) * near.count(cores) // len(near), 1)
        own = cores & allowed
        farther = sorted(allowed - own, key=lambda core: (core in wanted_by_some, core))
        bound.append(own.union(farther[: max(fair_share - len(own), 0)]))
    return bound


def _parse(cpu_list: str) -> set[int]:
    """Parse, for example, 0-15,64-79."""
    spans = (span.split("-") for span in cpu_list.strip().split(","))
    return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
