"""Jobs that cannot run as one process on each rank."""

import ast
from collections.abc import Sequence

from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError
from hpcjobs.spec.job import JobSpec, is_installed_program

# This only spares the wait in the queue. A rank notices any launcher as it starts its processes.
_LAUNCHERS = {
    **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), "SCRIPT.py"),
    **dict.fromkeys(("accelerate", "accelerate-launch", "accelerate.commands.launch"), "SCRIPT.py"),
    **dict.fromkeys(("deepspeed", "deepspeed.launcher.runner", "fabric"), "SCRIPT.py"),
    "trl": "trl.scripts.COMMAND",
}


def launcher_refusal(name: str) -> InputError | None:
    if name not in _LAUNCHERS:
        return None
    return InputError(
        f"{name} starts processes of its own, but hpcjobs already starts one for each GPU. Leave it and its options "
        f"out: hpcjobs submit {_LAUNCHERS[name]} --gpus N -- ARGS"
    )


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
    if spec.world_size == 1:
        return
    if is_installed_program(spec.script) and (refusal := launcher_refusal(str(spec.module))):
        raise refusal
    if not spec.torchrun_variables:
        raise InputError(
            f"torchrun_variables=false is for one process, but this job has {spec.world_size} ranks. Use --gpus 1 on "
            "one node, or leave the setting out."
        )
