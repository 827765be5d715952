"""Refuse, before it queues, a resume that could not load the run's checkpoints."""

from hpcjobs.errors import InputError
from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec.job import JobSpec


def check_resumable(run: RunFolder, old: JobSpec, new: JobSpec) -> None:
    # A finished fit's checkpoint counts too: every attempt loads it.
    paths = [checkpoint.path(run) for checkpoint in list_checkpoints(run)]
    is_sharded = any(path.is_dir() for path in paths)
    way_out = f"or start a new run from its weights: `hpcjobs export {run.id} --out FILE.pt`."
    if is_sharded and new.world_size != old.world_size:
        raise InputError(
            f"The checkpoints of {run.id} are sharded over {old.world_size} rank(s), and cannot load on "
            f"{new.world_size}. Keep nodes times GPUs at {old.world_size}, {way_out}"
        )
    needs_shards = (new.strategy or "").lower().startswith("deepspeed")
    if paths and new.strategy != old.strategy and (is_sharded or needs_shards):
        raise InputError(
            f"The checkpoints of {run.id} are {'' if is_sharded else 'not '}sharded, and cannot load under "
            f"another strategy like {new.strategy}. Keep its strategy, {way_out}"
        )
