"""The backend for tensors that are split over the ranks, through `torch.distributed.checkpoint`.

Each rank copies its share to memory, and has it written to a file of its own. Rank 0 gets only the index of the shares.
A checkpoint is a folder in the layout of Lightning's own.
"""

import contextlib
import copy
import functools
import io
import itertools
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from hpcjobs import files
from hpcjobs.debug import debug, ignoring
from hpcjobs.node.archive_writer import Record
from hpcjobs.node.memory_slots import DATA_START, Buffer, write_archives
from hpcjobs.node.shared_state import anonymous_file
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.training.checkpoints import pickles
from hpcjobs.training.checkpoints.backend import Backend, Save
from hpcjobs.training.checkpoints.formats import KEY, SHARDS
from hpcjobs.training.checkpoints.integrity import checksums, keep_checksums, write_manifest
from hpcjobs.training.checkpoints.mapped_records import MappedRecords
from hpcjobs.training.checkpoints.memory import RankMemory, aligned
from hpcjobs.training.checkpoints.store import CheckpointStore, reason_of
from hpcjobs.training.rank import failures
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.values.tensors import local_part, replace_leaves

REST, INDEX = "meta.pt", ".metadata"
State = dict[str, Any]  # nested, with tensors among its leaves


class _Staged(NamedTuple):
    """This rank's share of a tensor, in its buffer."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def over(self, data: torch.Tensor) -> torch.Tensor:
        return data.view(self.dtype).view(self.shape)


class Distributed(Backend):
    def __init__(
        self, rank: Rank, store: CheckpointStore, group: CpuGroup, memory: RankMemory, own: Backend | None
    ) -> None:
        """`own` saves and loads as the framework would by itself."""
        self._own = own
        self._rank, self._store, self._group, self._memory = rank, store, group, memory
        self._writers = CpuGroup("writing")
        self._in_memory: Path | None = None

    # Saving.

    def save(self, checkpoint: Checkpoint, content: dict[str, Any], began: float, how: Save) -> None:
        if self._own and SHARDS not in content:
            self._own.save(checkpoint, content, began, how)
            return
        self._in_memory, state, rest = None, content.pop(SHARDS), b""
        problem = None
        try:
            rest = _saved(content) if self._rank.number == 0 else b""
        except Exception as error:
            problem = reason_of(error)
        staged = None
        if how is not Save.IN_FOREGROUND and self._memory.is_usable:
            # Training goes on to change the containers, such as an optimizer's groups.
            state = replace_leaves(state, lambda leaf: leaf if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf))
            staged = self._stage(checkpoint, state, None if problem else rest, how is Save.IN_BACKGROUND)
        if how is Save.TO_MEMORY:
            return
        if staged is None:
            self._rank.record.saving = True
            self._commit(checkpoint, state, rest, problem, dcp.FileSystemWriter, began, None)
            self._rank.record.saving = False
            return
        self._memory.being_written, buffer = self._memory.newest, self._memory.buffer(self._memory.newest)
        stall = self._rank.now() - began

        def write() -> None:
            try:
                self._commit(checkpoint, state, rest, problem, lambda at: _FromMemory(at, buffer, staged), began, stall)
            except RuntimeError as error:
                if not failures.lost_a_peer(error):  # training meets that too, and reports it
                    raise
            finally:
                self._memory.being_written = None

        self._in_background(write)

    def _stage(
        self, checkpoint: Checkpoint, state: State, rest: bytes | None, is_for_disk: bool
    ) -> dict[int, _Staged] | None:
        """Return where the copy of each tensor is, by the tensor's id, or None if any rank has no copy."""
        memory, staged, sources, size = self._memory, {}, [], 0

        def place(leaf: Any) -> Any:
            nonlocal size
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if id(leaf) not in staged:
                local = local_part(leaf)
                staged[id(leaf)] = _Staged(size, tuple(local.shape), local.dtype)
                sources.append(local)
                size += aligned(local.nbytes)
            return staged[id(leaf)]

        index = replace_leaves(state, place)

        def fill(slot: int) -> None:
            data = torch.frombuffer(memory.mapped(slot, size), dtype=torch.uint8)
            targets = (each.over(data[each.offset : each.offset + each.nbytes]) for each in staged.values())
            memory.copy(zip(targets, sources, strict=True))
            if memory.keeps and rest is not None:
                label = memory.label_for(checkpoint, shard=self._rank.number)
                memory.buffer(slot).seal(label, pickle.dumps((index, rest)), DATA_START + len(data))

        [slot] = self._group.vote(memory.next_slot() if self._rank.number == 0 else 0).result()
        return staged if memory.store(slot, size * memory.ranks_per_node, fill, is_for_disk).on_all_nodes else None

    def _commit(
        self,
        checkpoint: Checkpoint,
        state: State,
        rest: bytes,
        problem: str | None,
        writer_for: Callable[[Path], dcp.FileSystemWriter],
        began: float,
        stall: float | None,
    ) -> None:
        """The checkpoint counts only if every rank's file is on the disk."""
        group, sums = self._writers, {}
        folder = self._store.temporary_for(checkpoint)
        if self._rank.number == 0:
            with ignoring(OSError):  # the save then fails, and tells
                files.make_folder(folder).chmod(folder.stat().st_mode & 0o7700)  # until it is published
        folder = group.broadcast(folder)
        try:
            dcp.save(
                state,
                storage_writer=writer_for(folder),
                planner=_Planner(),
                process_group=group.process_group,
                no_dist=group.process_group is None,
            )
            sums = checksums(folder, [folder / _file_of(self._rank.number)])
        except dcp.CheckpointException as error:
            number, (cause, _) = min(error.failures.items())
            problem = problem or reason_of(cause)
            debug("rank %d could not write its share: %r", number, cause)
        except OSError as error:
            problem = problem or reason_of(error)
        reports = group.gather((problem, sums))
        if self._rank.number == 0:
            problem = next((each for each, _ in reports if each), None)
            try:
                if not problem:
                    (folder / REST).write_bytes(rest)
                    write_manifest(folder, {name: crc for _, each in reports for name, crc in each.items()})
                    self._store.publish(checkpoint, folder, began, stall)
            except OSError as error:
                problem = reason_of(error)
            if problem:
                self._store.give_up(checkpoint, folder, problem)
        group.barrier()  # no rank leaves before then

    # Resuming.

    @property
    def uses_memory(self) -> bool:
        return True

    def find_in_memory(self, fit: int, on_disk: Checkpoint | None) -> Checkpoint | None:
        """No other node has a rank's share, so after a dead node there is none."""
        labels = [self._memory.buffer(slot).label for slot in range(2)]
        own = {
            (label._replace(shard=None), slot)
            for slot, label in enumerate(labels)
            if label and (label.fit, label.shard) == (fit, self._rank.number)
            if on_disk is None or label.checkpoint > on_disk
        }
        if (newest := self._group.broadcast(max(own.intersection(*self._group.gather(own)), default=None))) is None:
            return None
        label, self._memory.newest = newest
        self._in_memory = label.checkpoint.path(self._rank.state)
        return label.checkpoint

    def load(self, path: Path) -> dict[str, Any]:
        """Return all but the shards, which are left to `fill`, unless only the framework can load them."""
        if path == self._in_memory:
            _, saved = pickle.loads(self._memory.buffer(self._memory.newest).index)
            return _loaded(io.BytesIO(self._group.broadcast(saved)))
        rest = _loaded(path / REST) if (path / INDEX).exists() else {KEY: {}}
        return self._own.load(path) if self._own and "forms" not in rest[KEY] else rest

    def fill(self, path: Path, state: State) -> None:
        """Set a state's leaves. Its tensors are filled in place."""
        if path == self._in_memory:
            buffer = self._memory.buffer(self._memory.newest)
            _fill(state, pickle.loads(buffer.index)[0], buffer)
            return
        group = self._group.process_group
        try:
            dcp.load(state, checkpoint_id=path, process_group=group, no_dist=group is None)
        except dcp.CheckpointException as error:
            raise min(error.failures.items())[1][0] from None

    def can_reshard(self, path: Path) -> bool:
        return True


def _saved(content: dict[str, Any]) -> bytes:
    keep_checksums()
    # Lightning's FSDPStrategy has every rank load this, to the device that it was saved from.
    ours = replace_leaves(content[KEY], lambda leaf: leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf)
    torch.save({**content, KEY: ours}, saved := io.BytesIO())
    return saved.getvalue()


def _loaded(source: Path | io.BytesIO) -> dict[str, Any]:
    return dict(torch.load(source, map_location="cpu", weights_only=False))


def _fill(state: Any, index: Any, buffer: Buffer) -> Any:
    """Copy into a state's tensors, and return it with its other leaves replaced."""
    if isinstance(index, _Staged):
        with torch.no_grad():
            local_part(state).copy_(index.over(MappedRecords().read(buffer, DATA_START + index.offset, index.nbytes)))
        return state
    if isinstance(state, dict):
        state.update({key: _fill(item, index[key], buffer) for key, item in state.items()})
        return state
    if type(state) in (list, tuple) and len(state) == len(index):
        return type(state)(_fill(*pair, buffer) for pair in zip(state, index, strict=True))
    return index


def _file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


@functools.cache
def _pickle_of(shape: tuple[int, ...], dtype: torch.dtype) -> bytes:
    return pickles.dumps(torch.empty(shape, dtype=dtype, device="cpu"))[0]  # its memory is never touched


class _Planner(dcp.DefaultSavePlanner):
    """torch caches plans by the planner's class, so ours stay apart from the script's."""

    def __init__(self) -> None:
        # Buffers that are not split may differ between ranks. The others keep theirs with their own state.
        super().__init__(dedup_save_to_lowest_rank=True, enable_plan_caching=True)


class _FromMemory(dcp.FileSystemWriter):
    """It writes what torch's own would, but has another process move the tensors' bytes."""

    def __init__(self, path: Path, buffer: Buffer, staged: dict[int, _Staged]) -> None:
        super().__init__(path)
        self._buffer, self._staged = buffer, staged

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        assert isinstance(planner, _Planner)
        path = Path(self.path, _file_of(torch.distributed.get_rank()))
        tensors = [item for item in plan.items if item.type != WriteItemType.BYTE_IO]
        others = [item for item in plan.items if item.type == WriteItemType.BYTE_IO]
        with contextlib.closing(Buffer(anonymous_file())) as scratch:
            staged = (self._staged[id(planner.state_dict[item.index.fqn])] for item in tensors)
            lengths = write_archives(path, [self._archive_of(each, scratch) for each in staged])
        pickled = [cast(io.BytesIO, planner.resolve_data(item)).getvalue() for item in others]
        # Unbuffered, as a loader worker that is forked meanwhile must not inherit something to flush.
        with contextlib.closing(Buffer(os.open(path, os.O_WRONLY))) as file:
            file.write(b"".join(pickled), sum(lengths))
        lengths += map(len, pickled)
        files.flush_to_disk(path)  # only the node that wrote a file can
        results = [
            WriteResult(item.index, length, _StorageInfo(path.name, end - length, length))
            for item, length, end in zip([*tensors, *others], lengths, itertools.accumulate(lengths), strict=True)
        ]
        (done := torch.futures.Future[list[WriteResult]]()).set_result(results)
        return done

    def _archive_of(self, staged: _Staged, scratch: Buffer) -> list[Record]:
        pickled = _pickle_of(staged.shape, staged.dtype)
        scratch.write(pickled, at := scratch.size)
        data = pickles.record_of(0), self._buffer.descriptor, DATA_START + staged.offset, staged.nbytes
        return [(pickles.PICKLE, scratch.descriptor, at, len(pickled)), data]
