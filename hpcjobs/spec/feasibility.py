"""Check a request against the cluster, since Slurm's refusal names no cause, or comes as an endless wait."""

from hpcjobs import words
from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.resources import NodeKind, in_partition
from hpcjobs.spec.values import format_walltime


def check_request(spec: JobSpec, kinds: list[NodeKind]) -> None:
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
    if spec.nodes > (count := sum(kind.count for kind in kinds)):
        return f"{where} has {words.count(count, 'such node')}; lower --nodes"
    limit = kinds[0].time_limit
    if limit and spec.time > limit and not spec.qos:  # a QOS may lift the limit
        return (
            f"{where} allows {format_walltime(limit)}; ask for that --time, and the run takes as many turns as it needs"
        )
    return None
