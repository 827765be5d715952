"""Where a node keeps checkpoints in memory: anonymous files that its launcher holds, and the kernel frees with it.

A node has two slots, and a slot has a buffer for each of the node's ranks. A buffer starts with a label, which is
erased before anything else is written and set after everything else. So a slot whose labels agree is whole.
"""

import contextlib
import inspect
import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hpcjobs.debug import ignoring
from hpcjobs.node import archive_writer
from hpcjobs.node.archive_writer import Record
from hpcjobs.node.shared_state import anonymous_file
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint

DATA_START = 1 << 16  # a multiple of any page size
_LABEL_BYTES = 256
Place = tuple[str, int, int, int]  # a record's name, and its buffer's local rank, its offset and its length


class Label(NamedTuple):
    fit: int
    step: int
    attempt: int  # with the two above, it tells one save from any other
    shard: int | None  # the rank whose share this is; None where the slot holds all of a checkpoint

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.fit, self.step)


@dataclass(frozen=True)
class Buffer:
    """A label, then tensors' bytes from `DATA_START`, then an index of them."""

    descriptor: int

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def _head(self) -> list[int]:
        return list(json.loads(os.pread(self.descriptor, _LABEL_BYTES, 0).strip(b"\0") or b"[]"))

    @property
    def label(self) -> Label | None:
        return Label(*head[2:]) if (head := self._head()) else None

    @property
    def index_range(self) -> tuple[int, int]:
        offset, length, *_ = self._head()
        return offset, length

    @property
    def index(self) -> bytearray:
        return self.read(*self.index_range)

    def erase_label(self) -> None:
        os.pwrite(self.descriptor, bytes(_LABEL_BYTES), 0)

    def seal(self, label: Label, index: bytes, index_at: int) -> None:
        self.write(index, index_at)
        os.pwrite(self.descriptor, json.dumps([index_at, len(index), *label]).encode().ljust(_LABEL_BYTES, b"\0"), 0)

    def write(self, data: bytes | bytearray | memoryview, offset: int) -> None:
        rest = memoryview(data)
        while rest:
            done = os.pwrite(self.descriptor, rest, offset)
            rest, offset = rest[done:], offset + done

    def read(self, offset: int, length: int) -> bytearray:
        self.read_into(memoryview(data := bytearray(length)), offset)
        return data

    def read_into(self, target: memoryview, offset: int) -> None:
        while target:
            if not (done := os.preadv(self.descriptor, [target], offset)):
                raise EOFError("the copy in memory was cut short")
            target, offset = target[done:], offset + done

    def close(self) -> None:
        os.close(self.descriptor)

    def free(self) -> None:
        self.erase_label()
        os.ftruncate(self.descriptor, 0)


class Slot:
    def __init__(self, descriptors: Sequence[int]) -> None:
        self.buffers = [Buffer(descriptor) for descriptor in descriptors]

    @classmethod
    def create(cls, ranks: int) -> "Slot":
        return cls([anonymous_file() for _ in range(ranks)])

    @property
    def descriptors(self) -> list[int]:
        return [buffer.descriptor for buffer in self.buffers]

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in self.buffers)

    @property
    def whole(self) -> Label | None:
        """Return the label of a checkpoint that this slot holds all of."""
        label, *others = {buffer.label for buffer in self.buffers}
        return label if label and not others and label.shard is None else None

    def records(self, places: Sequence[Place] | None = None) -> list[Record]:
        """Return those of the checkpoint's archive. By default, they are what the first buffer's index lists."""
        listed = json.loads(self.buffers[0].index) if places is None else places
        return [(name, self.buffers[part].descriptor, offset, length) for name, part, offset, length in listed]


def write_archives(path: Path, archives: Sequence[Sequence[Record]]) -> list[int]:
    """Have another process write them to a new file, one after another. Return their lengths."""
    # No pipes, and so no `subprocess`: a loader worker that is forked meanwhile would keep them open.
    with (
        contextlib.closing(Buffer(anonymous_file())) as request,
        contextlib.closing(Buffer(anonymous_file())) as answer,
    ):
        request.write(json.dumps([str(path), archives]).encode(), 0)
        pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-IS", "-c", inspect.getsource(archive_writer)],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, request.descriptor, 0), (os.POSIX_SPAWN_DUP2, answer.descriptor, 1)],
            setsigmask={signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2},  # Slurm may warn all of a job's processes
        )
        with ignoring(ChildProcessError):  # it has ended, and the script has reaped it
            os.waitpid(pid, 0)
        lengths = json.loads(answer.read(0, answer.size) or "null")
    if isinstance(lengths, int):
        raise OSError(lengths, os.strerror(lengths))
    if lengths is None:
        raise RuntimeError("the process that was writing it died")
    return list(lengths)
