"""A rank's part of its node's two memory slots: whether there is room, which slot is next, and the copy into it."""

import mmap
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from hpcjobs.debug import debug, ignoring
from hpcjobs.node.cgroups import available_bytes
from hpcjobs.node.memory_slots import DATA_START, Buffer, Label, Slot
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.training.checkpoints.mapped_records import MappedRecords
from hpcjobs.training.checkpoints.store import reason_of
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.rank import Rank

# Of the node's free memory. Two copies that stay must leave room for what the script may yet need.
SHARE_FOR_TWO_COPIES, SHARE_FOR_ONE_COPY = 0.5, 0.8
# A checkpoint's size varies a little, and mapping a buffer again costs more than a copy.
_SLACK = 1 << 18
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 64


class _Mapping(NamedTuple):
    memory: mmap.mmap
    data: torch.Tensor
    is_pinned: bool


class Copied(NamedTuple):
    on_first_node: bool
    on_all_nodes: bool


class RankMemory:
    """All ranks use the same slot for a save. While memory checkpoints are off, one slot serves saves to the disk."""

    def __init__(self, rank: Rank, group: CpuGroup) -> None:
        self._rank, self._group = rank, group
        self.slots = [Slot(descriptors) for descriptors in rank.config.memory_slots]
        self.ranks_per_node = rank.world_size // rank.nodes
        self.node = rank.number // self.ranks_per_node
        self._mappings: dict[int, _Mapping] = {}
        self.loaded = MappedRecords()
        self.newest = 0  # the slot of the last save
        self.being_written: int | None = None  # the slot from which the disk is being written
        self.set_up_seconds = 0.0  # spent on new mappings, which later saves do not need
        ran_out, has_no_slots = group.vote(rank.config.memory_ran_out, not self.slots).result()
        self.is_usable = not has_no_slots and group.size == rank.world_size
        self.keeps = self.is_usable and rank.spec.memory_checkpoints != "off" and not rank.config.rehearsal_pass
        if ran_out:
            self._stop_keeping("a node ran out of memory")
            self.free()

    def _stop_keeping(self, why: str) -> None:
        if self.keeps:
            self.keeps = False
            self._rank.notice(
                f"Memory checkpoints are off, as {why}. A crash goes back to the last checkpoint on the disk."
            )

    def buffer(self, slot: int) -> Buffer:
        return self.slots[slot].buffers[self._rank.local_rank]

    def label_for(self, checkpoint: Checkpoint, shard: int | None = None) -> Label:
        return Label(checkpoint.fit, checkpoint.step, self._rank.config.attempt, shard)

    @property
    def newest_step(self) -> int | None:
        label = self.buffer(self.newest).label if self.keeps else None
        return label.step if label else None

    def next_slot(self) -> int:
        """Only rank 0's answer counts. The other slot is whole meanwhile: it has the last save, or the disk's."""
        if not self.keeps:
            return self.newest
        return 1 - (self.newest if self.being_written is None else self.being_written)

    def store(self, slot: int, node_bytes: int, fill: Callable[[int], None], is_for_disk: bool) -> Copied:
        """Have each rank `fill` its buffer in a slot, if its node has room. `newest` then names the slot."""
        room = available_bytes() + sum(each.size for each in self.slots)
        is_short = 2 * node_bytes > SHARE_FOR_TWO_COPIES * room if self.keeps else False
        problem = None
        if is_short or node_bytes > SHARE_FOR_ONE_COPY * room:
            problem = f"two copies of {node_bytes / 2**30:.1f} GiB would take over half of a node's free memory"
            problem += " (--mem asks for more)"
        else:
            try:
                self.buffer(slot).erase_label()
                fill(slot)
            except Exception as error:  # whatever cannot be copied can still be saved from where it is
                debug("no copy in memory: %r", error)
                problem = f"the copy failed ({reason_of(error)})"
        on_first, on_any = self._group.vote(bool(problem) and self.node == 0, bool(problem)).result()
        if not (on_any and self.keeps):
            self.newest = slot
            return Copied(not on_first, not on_any)
        self._stop_keeping(next(filter(None, self._group.gather(problem)), ""))
        self._free(slot)
        self.newest = 1 - slot
        return self.store(self.newest, node_bytes, fill, True) if is_for_disk else Copied(False, False)

    def mapped(self, slot: int, nbytes: int) -> mmap.mmap:
        """Return room for this many bytes of tensors. It is kept: faulting in new memory costs more than a copy."""
        mapping = self._mappings.get(slot)
        if mapping is None or not nbytes <= len(mapping.memory) <= 1.1 * nbytes + 2 * _SLACK:
            began, descriptor = self._rank.now(), self.buffer(slot).descriptor
            self._unmap(slot)
            size = nbytes + _SLACK + -nbytes % DATA_START
            os.ftruncate(descriptor, DATA_START + size)
            memory = mmap.mmap(descriptor, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0), offset=DATA_START)
            data = torch.frombuffer(memory, dtype=torch.uint8)
            self._mappings[slot] = mapping = _Mapping(memory, data, self._rank.on_gpu and _pin(data))
            self.set_up_seconds += self._rank.now() - began
        return mapping.memory

    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Copy each second tensor to the first. Training could change them, so this waits for the device."""
        devices = set()
        for target, source in pairs:
            target.copy_(source.detach(), non_blocking=source.is_cuda)
            devices.add(source.device)
        for device in (device for device in devices if device.type == "cuda"):
            torch.cuda.current_stream(device).synchronize()

    def _unmap(self, slot: int) -> None:
        if (mapping := self._mappings.pop(slot, None)) and mapping.is_pinned:
            torch.cuda.cudart().cudaHostUnregister(mapping.data.data_ptr())

    def _free(self, slot: int) -> None:
        self._unmap(slot)
        with ignoring(OSError):
            self.buffer(slot).free()

    def free(self) -> None:
        for slot in range(len(self.slots)):
            self._free(slot)

    def close(self) -> None:
        """What the slots hold stays, for the next attempt."""
        self.loaded.detach()
        for slot in list(self._mappings):
            self._unmap(slot)


def _pin(data: torch.Tensor) -> bool:
    """A GPU copies to pinned memory several times faster. Without it, the copy is still right."""
    if int(torch.cuda.cudart().cudaHostRegister(data.data_ptr(), data.nbytes, _FOR_ALL_DEVICES)) == 0:
        return True
    with ignoring(RuntimeError):  # CUDA keeps the error for the next kernel to report
        torch.ones(1, device="cuda").add_(1)
    return False
