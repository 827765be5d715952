"""The backend for state that rank 0 has all of, as under DDP: one file, written in the background where it can be."""

import os
import threading
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.training.checkpoint.integrity import is_intact, keep_checksums
from hpcjobs.training.checkpoint.staging import StagingBuffers
from hpcjobs.training.checkpoint.store import CheckpointStore, reason_of
from hpcjobs.training.process.rank import Rank


class SingleFile:
    """See `Backend`."""

    def __init__(self, rank: Rank, store: CheckpointStore) -> None:
        self._rank, self._store = rank, store
        self._staging = StagingBuffers()
        self._writer: threading.Thread | None = None

    def save(self, checkpoint: Checkpoint, content: dict[str, Any], began: float, background: bool) -> None:
        if self._rank.number != 0:
            return
        self.wait()
        self._rank.record.saving = True
        copy = None
        if background and self._staging.has_room_for(content):
            with ignoring(Exception):  # whatever cannot be copied can still be saved where it is
                copy = self._staging.copy_of(content)
        if copy is None:
            self._write(checkpoint, content, began, None)
        else:
            stall = self._rank.now() - began
            self._writer = threading.Thread(target=self._write, args=(checkpoint, copy, began, stall))
            self._writer.start()

    def _write(self, checkpoint: Checkpoint, content: dict[str, Any], began: float, stall: float | None) -> None:
        temporary = self._store.temporary_for(checkpoint)
        try:
            files.make_folder(temporary.parent)
            _torch_save(content, temporary)
            self._store.publish(checkpoint, temporary, began, stall)
        except Exception as error:
            self._store.give_up(checkpoint, temporary, reason_of(error))
        finally:
            self._rank.record.saving = False

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def load(self, path: Path) -> dict[str, Any]:
        # The file is the run's own, and `weights_only` refuses ordinary hyper-parameters.
        return dict(torch.load(path, map_location="cpu", weights_only=False))

    def verify(self, path: Path) -> bool:
        return is_intact(path)

    def can_reshard(self, path: Path) -> bool:
        return True


class _Unbuffered:
    """A loader worker that is forked during a save must not inherit a buffer that it could flush."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        return len(data)

    def flush(self) -> None:
        pass


def _torch_save(content: dict[str, Any], path: Path) -> None:
    keep_checksums()
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    try:
        torch.save(content, cast(BinaryIO, _Unbuffered(descriptor)))
    finally:
        os.close(descriptor)
