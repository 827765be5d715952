"""Jobs that cannot run as one process on each rank."""

import ast
from collections.abc import Sequence

from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError
from hpcjobs.spec.job import JobSpec


def device_counts(sources: Sequence[str]) -> list[int]:
    """Return the different numbers of devices on which a script plainly fits."""
    counts: set[int] = set()
    for source in (each for each in sources if "devices" in each and ".fit(" in each):
        with ignoring(SyntaxError, ValueError, RecursionError):
            nodes = list(ast.walk(ast.parse(source)))
            loops = {ast.unparse(each.target): each.iter for each in nodes if isinstance(each, ast.For)}
            given = [each.value for each in nodes if isinstance(each, ast.keyword) and each.arg == "devices"]
            in_loops = [each for value in given for each in getattr(loops.get(ast.unparse(value)), "elts", [])]
            values = [*in_loops, *(given if source.count(".fit(") > 1 else [])]
            counts.update(int(each) for each in map(ast.unparse, values) if each.isdecimal())
    return sorted(counts)


def several_layouts(counts: Sequence[int]) -> str:
    listed = ",".join(map(str, counts))
    return (
        f"This script fits on different numbers of devices ({listed}), but one job has one layout, "
        f"which would falsify the comparison. Fit once, and submit it with --sweep gpus={listed}."
    )


def check_layout(spec: JobSpec) -> None:
    if spec.command and spec.spare_nodes:
        raise InputError(
            "Spare nodes need a Python script as the target: a shell's srun would start its tasks on them too. "
            "Leave out --spare-nodes."
        )
    if not spec.torchrun_variables and spec.world_size > 1:
        raise InputError(
            f"torchrun_variables=false is for one process, but this job has {spec.world_size} ranks. Use --gpus 1 on "
            "one node, or leave the setting out."
        )
