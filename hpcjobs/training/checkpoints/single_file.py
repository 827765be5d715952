"""The backend for state that rank 0 has all of, as under DDP: one file, written in the background where it can be."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from hpcjobs import files
from hpcjobs.node.memory_slots import write_archives
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.training.checkpoints.backend import Backend, Save
from hpcjobs.training.checkpoints.integrity import keep_checksums
from hpcjobs.training.checkpoints.memory import RankMemory
from hpcjobs.training.checkpoints.node_copies import NodeCopies
from hpcjobs.training.checkpoints.store import CheckpointStore, reason_of
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.rank import Rank


class SingleFile(Backend):
    def __init__(
        self,
        rank: Rank,
        store: CheckpointStore,
        group: CpuGroup,
        memory: RankMemory,
        weights: Callable[[], Iterable[torch.Tensor]],
    ) -> None:
        """`weights` returns the model's parameters."""
        self._rank, self._store, self._memory = rank, store, memory
        self._copies = NodeCopies(rank, group, memory, weights)
        self._in_memory: Path | None = None

    def save(self, checkpoint: Checkpoint, content: dict[str, Any], began: float, how: Save) -> None:
        records, self._in_memory = None, None
        if how is not Save.IN_FOREGROUND and self._memory.is_usable:
            records = self._copies.take(checkpoint, content, is_for_disk=how is Save.IN_BACKGROUND)
        if how is Save.TO_MEMORY or self._rank.number != 0:
            return
        self._rank.record.saving = True
        if records is None:
            self._write(checkpoint, lambda path: _torch_save(content, path), began, None)
        else:
            self._memory.being_written = self._memory.newest
            arguments = checkpoint, lambda path: write_archives(path, [records]), began, self._rank.now() - began
            self._in_background(lambda: self._write(*arguments))

    def _write(self, checkpoint: Checkpoint, write: Callable[[Path], Any], began: float, stall: float | None) -> None:
        temporary = self._store.temporary_for(checkpoint)
        try:
            files.make_folder(temporary.parent)
            write(temporary)
            self._store.publish(checkpoint, temporary, began, stall)
        except Exception as error:
            self._store.give_up(checkpoint, temporary, reason_of(error))
        finally:
            self._rank.record.saving, self._memory.being_written = False, None

    @property
    def uses_memory(self) -> bool:
        return True

    def find_in_memory(self, fit: int, on_disk: Checkpoint | None) -> Checkpoint | None:
        found = self._copies.find(fit, on_disk)
        self._in_memory = found.path(self._rank.state) if found else None
        return found

    def load(self, path: Path) -> dict[str, Any]:
        if path == self._in_memory:
            return self._copies.load()
        # The file is the run's own, and `weights_only` refuses ordinary hyper-parameters.
        return dict(torch.load(path, map_location="cpu", weights_only=False))

    def can_reshard(self, path: Path) -> bool:
        return True


def _torch_save(content: dict[str, Any], path: Path) -> None:
    keep_checksums()
    # Given a path, torch would hide the errno.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
        torch.save(content, file)
