"""Refuse, before it queues, a resume that could not load the run's checkpoints."""

from pathlib import Path

from hpcjobs.errors import InputError
from hpcjobs.runs.checkpointing import zero_shards
from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec.job import JobSpec


def check_resumable(run: RunFolder, old: JobSpec, new: JobSpec) -> None:
    # A finished fit's checkpoint counts too: every attempt loads it.
    paths = [checkpoint.path(run) for checkpoint in list_checkpoints(run)]
    folders = [path for path in paths if path.is_dir()]
    way_out = f"or start a new run from its weights: `hpcjobs export {run.id} --out FILE.pt`."
    for folder in folders if new.world_size != old.world_size else ():
        saved_by = len(zero_shards.optimizer_shards(folder)) or old.world_size
        if saved_by != new.world_size and (reason := _why_not_reshardable(folder)):
            raise InputError(
                f"The checkpoints of {run.id} are sharded over {saved_by} rank(s), and cannot load on "
                f"{new.world_size}, as {reason}. Keep nodes times GPUs at {saved_by}, {way_out}"
            )
    needs_shards = (new.strategy or "").lower().startswith("deepspeed")
    if paths and new.strategy != old.strategy and (folders or needs_shards):
        raise InputError(
            f"The checkpoints of {run.id} are {'' if folders else 'not '}sharded, and cannot load under "
            f"another strategy like {new.strategy}. Keep its strategy, {way_out}"
        )


def _why_not_reshardable(folder: Path) -> str | None:
    if zero_shards.is_deepspeeds(folder):
        return zero_shards.why_not_convertible(folder)
    is_torchs = (folder / ".metadata").exists()  # torch.distributed.checkpoint's, which reshards as it loads
    return None if is_torchs else "their format is the strategy's own"
