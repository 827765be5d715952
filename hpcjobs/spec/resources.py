"""A request for resources, against what the partition has: defaults for what is not named, and whether it fits."""

import dataclasses
import re
from dataclasses import dataclass

from hpcjobs import words
from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.layout import check_layout
from hpcjobs.spec.values import format_walltime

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
    is_exclusive: bool = False  # the partition gives only whole nodes

    def has_model(self, model: str | None) -> bool:
        """A MIG slice goes by several names, which all end alike, and `sinfo` shows only one."""
        if not model:
            return True
        wanted = _MIG_SLICE.sub(r"\1", model.lower())
        return any(_MIG_SLICE.sub(r"\1", known.lower()) == wanted for known in self.gpu_models)


def request_key(spec: JobSpec) -> str:
    """Jobs with the same key ask Slurm for the same."""
    names = ("nodes", "gpus", "gpu_model", "cpus", "mem", "time", "partition", "account", "qos", "constraint", "sbatch")
    return repr([*(getattr(spec, name) for name in names), *filter(None, [spec.tasks_per_node])])


def in_partition(kinds: list[NodeKind], partition: str | None) -> list[NodeKind]:
    return [kind for kind in kinds if (kind.partition in partition.split(",") if partition else kind.is_default)]


def with_defaults(spec: JobSpec, kinds: list[NodeKind], longest: int | None = None) -> JobSpec:
    """Fill in `spec.defaulted` so that the request fits every kind of node that could serve it.

    `longest` is the time limit of its QOS or account.
    """
    most = max((kind.gpus for kind in kinds), default=0)
    # What is allocated already is there to be used.
    gpus = (most if spec.allocation else min(most, 1)) if "gpus" in spec.defaulted else spec.gpus
    fitting = [kind for kind in kinds if kind.gpus >= gpus and kind.has_model(spec.gpu_model)]
    cpus = mem = None
    if fitting and gpus:
        ranks = spec.tasks_per_node if spec.tasks_per_node and not spec.is_submitits else gpus
        cpus = max(1, min(kind.cpus // kind.gpus * gpus // ranks for kind in fitting))
        # Slurm takes only one way of asking for memory.
        if not {"mem-per-cpu", "mem-per-gpu"} & spec.sbatch.keys():
            mem = int(min(kind.mem * gpus / kind.gpus for kind in fitting) * USABLE_MEMORY) or None
    elif fitting:
        cpus = min(CPU_RANK_CPUS, *(kind.cpus for kind in fitting))
    time = min(
        [DEFAULT_TIME, longest or DEFAULT_TIME, *(kind.time_limit for kind in fitting or kinds if kind.time_limit)]
    )
    defaults: dict = {"gpus": gpus, "cpus": cpus, "mem": mem, "time": time}
    spec = dataclasses.replace(spec, **{name: defaults[name] for name in spec.defaulted})
    check_layout(spec)  # only now is the number of ranks known
    return spec


def check_request(spec: JobSpec, kinds: list[NodeKind]) -> None:
    """Slurm's own refusal names no cause, or comes as an endless wait."""
    if spec.time_min and spec.time_min > spec.time:
        least, most = format_walltime(spec.time_min), format_walltime(spec.time)
        raise InputError(f"--time-min is {least}, but --time is only {most}; lower the one, or raise the other.")
    partitions = list(dict.fromkeys(kind.partition for kind in kinds))
    for name in spec.partition.split(",") if spec.partition and kinds else ():
        if name not in partitions:
            hint = did_you_mean(name, partitions) or f" There are {words.some(partitions, 12)}."
            raise InputError(f"There is no partition {name!r}.{hint}")
    chosen = in_partition(kinds, spec.partition)
    # Given several partitions, Slurm takes any one that fits.
    obstacles = [_obstacle(spec, in_partition(kinds, name)) for name in dict.fromkeys(k.partition for k in chosen)]
    if not obstacles or not all(obstacles):
        return
    able = [name for name in partitions if not _obstacle(spec, in_partition(kinds, name))]
    if able and not spec.partition and (spec.site or spec.constraint or spec.qos):
        return  # many sites choose the partition from the request
    raise InputError(f"{obstacles[0]}." + (f" Or add --partition {able[0]}, which can serve it." if able else ""))


def _obstacle(spec: JobSpec, kinds: list[NodeKind]) -> str | None:
    where = f"partition {kinds[0].partition}"
    if spec.gpus and not any(kind.gpus for kind in kinds):
        return f"{where} has no GPUs; ask for --gpus 0"
    models = sorted({model for kind in kinds for model in kind.gpu_models})
    kinds = [kind for kind in kinds if kind.has_model(spec.gpu_model)]
    if not kinds:
        has = f"it has {', '.join(models)}" if models else "it names no models"
        return f"{where} has no {spec.gpu_model} GPUs; {has}"
    if spec.gpus > (most := max(kind.gpus for kind in kinds)):
        total = spec.gpus * spec.nodes
        each = max(count for count in range(1, most + 1) if total % count == 0)
        return f"{where} has {words.count(most, 'GPU')} a node; {total} GPUs need --nodes {total // each} --gpus {each}"
    kinds = [kind for kind in kinds if kind.gpus >= spec.gpus]
    cpus = (spec.cpus or 1) * spec.ranks_per_node
    if cpus > (most := max(kind.cpus for kind in kinds)):
        ranks = words.count(spec.ranks_per_node, "rank")
        return f"{where} has {most} CPUs a node; with {ranks} on each, --cpus can be {most // spec.ranks_per_node}"
    kinds = [kind for kind in kinds if kind.cpus >= cpus]
    # A site that does not schedule memory gives its nodes one megabyte.
    if spec.mem and spec.mem > (most := max(kind.mem for kind in kinds)) > 1:
        return f"{where} has {most / 1024:.1f}G of memory a node; --mem is per node, and can be {most}M"
    kinds = [kind for kind in kinds if kind.mem <= 1 or kind.mem >= (spec.mem or 0)]
    if spec.allocated_nodes > (count := sum(kind.count for kind in kinds)):
        setting = "--nodes" if spec.nodes > count else f"--spare-nodes to {count - spec.nodes}"
        return f"{where} has {words.count(count, 'such node')}; lower {setting}"
    limit = kinds[0].time_limit
    if limit and spec.time > limit and not spec.qos:  # a QOS may lift the limit
        return (
            f"{where} allows {format_walltime(limit)}; ask for that --time, and the run takes as many turns as it needs"
        )
    return None
