"""Runs that share jobs: which may, and what their job asks for."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from hpcjobs import words
from hpcjobs.errors import InputError
from hpcjobs.spec import expansion
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.resources import USABLE_MEMORY, NodeKind, check_request, in_partition

# What a job is, as against what each of its runs brings along.
_OF_THE_JOB = (
    *("scheduler", "workdir", "scratch", "python", "borrowed_packages", "setup", "batch_script", "expanded", "linked"),
    *("gpu_model", "gpu_option", "task_per_gpu", "time", "time_min", "partition", "account", "qos", "constraint"),
    *("mail", "sbatch", "requeue", "prefer_successor", "site", "umask", "group", "pack", "at_once"),
)


def why_not_packed(spec: JobSpec) -> str | None:
    if spec.nodes > 1 or spec.spare_nodes:
        return "--pack is for runs on one node, without spares; leave out --nodes and --spare-nodes"
    if spec.gpus > 1:
        return f"--pack puts several runs on one GPU, and this run has {spec.gpus}; add --gpus 1, or --pack off"
    if not spec.restart:
        return "--pack stops runs at their job's time limit, and restart is false; leave out one of them"
    if spec.allocation:
        return f"--pack needs jobs of its own, and this is allocation {spec.allocation}; drop --local"
    if spec.container_runtime == "pyxis" or str(spec.container).endswith(".sqsh"):
        return "--pack cannot start a container through Pyxis; use Apptainer, or leave it out"
    return None


def with_packed_request(spec: JobSpec, kinds: list[NodeKind]) -> JobSpec:
    """What the user has asked for is for each run. What we have chosen is a GPU's share, and its runs share that."""
    if not spec.pack or why_not_packed(spec):
        return spec
    able = [k for k in in_partition(kinds, spec.partition) if k.gpus >= spec.gpus and k.has_model(spec.gpu_model)]
    is_exclusive = spec.sbatch.get("exclusive", "false").lower() in ("true", "")
    is_whole = able and (is_exclusive or all(kind.is_exclusive for kind in able))
    gpus = min(kind.gpus for kind in able) if is_whole and spec.gpus else spec.gpus
    shares, runs = max(gpus, 1), min(spec.pack, spec.at_once or spec.pack)
    cpus = spec.cpus and spec.cpus * spec.ranks_per_node * (1 if "cpus" in spec.defaulted and gpus else runs)
    mem = spec.mem and spec.mem * shares * (1 if "mem" in spec.defaulted else runs)
    if able and spec.scheduler == "slurm":
        # Runs can take turns on cores, but not in memory.
        cpus = cpus and min(cpus, max(kind.cpus for kind in able) // shares)
        most = max(kind.mem for kind in able)
        if mem and mem > most > 1 and "mem" not in spec.defaulted:
            raise InputError(
                f"--mem is for each run, so a job of {runs * shares} needs {words.size(mem << 20)}, and a node has "
                f"{words.size(most << 20)}. Lower --pack, or --mem to {int(most * USABLE_MEMORY) // runs // shares}M."
            )
    spec = dataclasses.replace(spec, packed_request={"gpus": gpus, "cpus": cpus, "mem": mem})
    if spec.scheduler == "slurm":
        check_request(job_spec(spec), kinds)
    return spec


def job_spec(spec: JobSpec) -> JobSpec:
    """Return the spec of the job in which a packed run trains."""
    paths = {name: text for name, text in spec.env.items() if _is_the_jobs(name, text, spec)}
    own: dict[str, Any] = {
        "name": spec.name.partition("/")[0],
        "script": "",
        "code": spec.workdir,
        "seed": 0,
        "env": paths,
    }
    return JobSpec(**own | {name: getattr(spec, name) for name in _OF_THE_JOB} | spec.packed_request)


def _is_the_jobs(name: str, text: str, spec: JobSpec) -> bool:
    """The job's own Python may need a search path, unless that is made of a run's own folder or variables."""
    uses = set(expansion.DEFERRED.findall(text)) - {name}
    return (
        name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH") and str(spec.group) not in text and uses.isdisjoint(spec.env)
    )


def check_alike(specs: Sequence[JobSpec]) -> None:
    for spec in specs:
        if problem := why_not_packed(spec):
            raise InputError(f"{problem}.")
    first, *others = (vars(job_spec(spec)) for spec in specs)
    if names := [name for name in first if any(other[name] != first[name] for other in others)]:
        what = words.some("a search path" if name == "env" else name for name in names)
        raise InputError(f"--pack lets runs share their jobs, but these differ in {what}; submit them apart.")
