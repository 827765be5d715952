"""The backend for strategies that save with all ranks in their own way, as DeepSpeed does. Training waits for it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hpcjobs import files
from hpcjobs.libraries.patching import temporarily
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.runs.checkpointing.zero_shards import is_deepspeeds, why_not_convertible
from hpcjobs.training.checkpoints.backend import Backend, Save
from hpcjobs.training.checkpoints.formats import KEY
from hpcjobs.training.checkpoints.integrity import keep_checksums, write_manifest
from hpcjobs.training.checkpoints.store import CheckpointStore, reason_of
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.rank import Rank

_FULL_LOAD = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


class Sharded(Backend):
    """The framework does the reading and writing; a checkpoint counts only if every shard is on disk."""

    def __init__(
        self,
        rank: Rank,
        store: CheckpointStore,
        group: CpuGroup,
        write: Callable[[dict[str, Any], str], None],
        read: Callable[[str], dict[str, Any]],
    ) -> None:
        self._rank, self._store, self._group, self._write, self._read = rank, store, group, write, read

    def save(self, checkpoint: Checkpoint, content: dict[str, Any], began: float, how: Save) -> None:
        is_first = self._rank.number == 0
        self._rank.record.saving = True
        # Any rank may be the one that writes what is not sharded.
        tensors = {key: tensor.cpu() for key, tensor in content[KEY]["tensors"].items()}
        content[KEY].update(self._group.broadcast({"ranks": content[KEY]["ranks"], "tensors": tensors}))
        temporary = self._group.broadcast(self._store.temporary_for(checkpoint) if is_first else Path())
        problems = self._group.broadcast(_make_folder(temporary.parent) if is_first else [])
        if not problems:
            problems = [each for some in self._group.gather(self._write_shards(content, temporary)) for each in some]
        if is_first:
            try:
                if not problems:
                    if temporary.is_dir():
                        write_manifest(temporary)
                    self._store.publish(checkpoint, temporary, began)
            except OSError as error:
                problems.append(reason_of(error))
            if problems:
                self._store.give_up(checkpoint, temporary, problems[0])
        self._rank.record.saving = False

    def _write_shards(self, content: dict[str, Any], path: Path) -> list[str]:
        """Return what went wrong on this rank."""
        problems: list[str] = []
        torch_save = torch.save

        def save_and_flush(content: Any, target: Any, *args: Any, **kwargs: Any) -> None:
            if not isinstance(target, str | os.PathLike):
                return torch_save(content, target, *args, **kwargs)
            try:
                # Given a path, torch would hide the errno.
                with open(target, "wb") as file:
                    torch_save(content, file, *args, **kwargs)
                # Only the node that wrote a file can flush it.
                return files.flush_to_disk(Path(target))
            except Exception as error:  # raising would leave the other ranks waiting for this one
                return problems.append(reason_of(error))

        keep_checksums()
        umask = os.umask(files.careful_umask())  # loading a checkpoint runs code, so no one else may write to it
        try:
            with temporarily(torch, "save", save_and_flush):
                self._write(content, str(path))
        finally:
            os.umask(umask)
        return problems

    def load(self, path: Path) -> dict[str, Any]:
        was_set, os.environ[_FULL_LOAD] = os.environ.get(_FULL_LOAD), "1"
        try:
            return self._read(str(path))
        finally:
            if was_set is None:
                del os.environ[_FULL_LOAD]

    def can_reshard(self, path: Path) -> bool:
        return (
            not path.is_dir()
            or (path / ".metadata").exists()
            or (is_deepspeeds(path) and not why_not_convertible(path))
        )


def _make_folder(folder: Path) -> list[str]:
    """Return what went wrong."""
    try:
        files.make_folder(folder)
    except OSError as error:
        return [reason_of(error)]
    return []
