"""The environment and the interpreter's first imports, for each rank of a command."""

import os
import string
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcjobs.debug import ignoring
from hpcjobs.launcher import forking
from hpcjobs.launcher.rank_variables import Layout
from hpcjobs.node.rank_config import VISIBLE_DEVICES
from hpcjobs.node.requests import LOCAL_RANK, Run
from hpcjobs.runs.snapshot import CodeSnapshot, frameworks_in
from hpcjobs.spec.job import JobSpec
from hpcjobs.training.children import HOOK


def for_interpreter(env: Mapping[str, str], cwd: str, code: CodeSnapshot, spec: JobSpec) -> dict[str, str]:
    """Its modules come from the snapshot, as in any other run."""
    entries = [each for each in env.get("PYTHONPATH", "").split(os.pathsep) if each != HOOK]
    meant = [code.import_path(os.path.normpath(os.path.join(cwd, each))) for each in entries if entries != [""]]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""} if spec.device == "cpu" else {}
    return {**env, "PYTHONPATH": os.pathsep.join([HOOK, *meant]), **hidden}


def of_rank(
    request: Run, layout: Layout, local_rank: int, variables: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Return its variables and its words, as its launcher would have given them."""
    if request["each"] is None:
        return dict(request["env"]), request["words"]
    place = {"each": layout.ranks_per_node, "node": layout.node, "nodes": layout.nodes}
    adds = {name: string.Template(text).safe_substitute(place) for name, text in request["adds"].items()}
    return {**request["env"], **variables, **adds}, [
        word.replace(LOCAL_RANK, str(local_rank)) for word in request["words"]
    ]


def devices_of_tasks(tasks: Sequence[Mapping[str, str]], ours: Mapping[str, str]) -> list[dict[str, str]]:
    """Return the GPUs of srun's tasks by the launcher's numbers. Slurm may number each step's and task's from 0."""
    changes: list[dict[str, str]] = [{} for _ in tasks]
    of_job, of_step = (env.get("SLURM_STEP_GPUS", "").split(",") for env in (ours, tasks[0]))
    for name in VISIBLE_DEVICES:
        known, given = ours.get(name, "").split(","), [env.get(name, "") for env in tasks]
        if (
            "SLURM_STEP_ID" not in tasks[0]
            or not all(given)
            or len(known) != len(of_job)
            or not set(of_step) <= set(of_job)
            or not of_job[0]
        ):
            continue
        names, count = [known[of_job.index(each)] for each in of_step], len(given[0].split(","))
        if len(set(given)) > 1 and set(",".join(given).split(",")) <= set(names):
            continue
        for number, change in enumerate(changes):
            first = min(number * len(names) // len(tasks), len(names) - count) if count < len(names) else 0
            change[name] = ",".join(names[first : first + count])
    return changes


def to_preload(request: Run, code: CodeSnapshot, spec: JobSpec) -> list[str]:
    """Return nothing where the script must be the first to import torch."""
    words, cwd = request["words"], request["cwd"]
    path = os.path.join(cwd, f"{words[1].replace('.', '/')}.py" if words[0] == "-m" else words[0])
    source = b""
    with ignoring(OSError):
        source = Path(path).read_bytes()
    if spec.start_method == "spawn" or (spec.start_method == "auto" and forking.sets_variables_before_torch(source)):
        return []
    return frameworks_in(source, (f"import {name}".encode() for name in code.frameworks)) or ["torch"] * bool(
        request["each"]
    )
