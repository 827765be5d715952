"""Defaults for the resources that the user did not name, from what the partition has."""

import dataclasses
import re
from dataclasses import dataclass

from hpcjobs.spec.job import JobSpec

RESOURCES = ("gpus", "cpus", "mem", "time")
DEFAULT_TIME = 4 * 3600
CPU_RANK_CPUS = 4
# Sites keep some of a node's memory for the system, and reject a request for all of it.
USABLE_MEMORY = 0.95
_MIG_SLICE = re.compile(r".*?(\dg\.\d+gb)$")


@dataclass(frozen=True)
class NodeKind:
    """One kind of node in a partition."""

    cpus: int
    mem: int  # megabytes
    gpus: int
    gpu_models: tuple[str, ...] = ()
    time_limit: int | None = None  # seconds
    count: int = 1
    partition: str = ""
    is_default: bool = True

    def has_model(self, model: str | None) -> bool:
        """A MIG slice goes by several names, which all end alike, and `sinfo` shows only one."""
        if not model:
            return True
        wanted = _MIG_SLICE.sub(r"\1", model.lower())
        return any(_MIG_SLICE.sub(r"\1", known.lower()) == wanted for known in self.gpu_models)


def in_partition(kinds: list[NodeKind], partition: str | None) -> list[NodeKind]:
    return [kind for kind in kinds if (kind.partition in partition.split(",") if partition else kind.is_default)]


def with_defaults(spec: JobSpec, kinds: list[NodeKind]) -> JobSpec:
    """Fill in `spec.defaulted` so that the request fits every kind of node that could serve it."""
    most = max((kind.gpus for kind in kinds), default=0)
    # What is allocated already is there to be used.
    gpus = (most if spec.allocation else min(most, 1)) if "gpus" in spec.defaulted else spec.gpus
    fitting = [kind for kind in kinds if kind.gpus >= gpus and kind.has_model(spec.gpu_model)]
    cpus = mem = None
    if fitting and gpus:
        cpus = max(1, min(kind.cpus // kind.gpus for kind in fitting))
        # Slurm takes only one way of asking for memory.
        if not {"mem-per-cpu", "mem-per-gpu"} & spec.sbatch.keys():
            mem = int(min(kind.mem * gpus / kind.gpus for kind in fitting) * USABLE_MEMORY) or None
    elif fitting:
        cpus = min(CPU_RANK_CPUS, *(kind.cpus for kind in fitting))
    time = min([DEFAULT_TIME, *(kind.time_limit for kind in fitting or kinds if kind.time_limit)])
    defaults: dict = {"gpus": gpus, "cpus": cpus, "mem": mem, "time": time}
    return dataclasses.replace(spec, **{name: defaults[name] for name in spec.defaulted})
