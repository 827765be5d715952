"""A copy of rank 0's checkpoint in each node's memory, for state that every rank has, as under DDP.

A node's ranks each copy a part of the weights and the optimizers' state, from their own device. The rest is small, and
rank 0 sends it. So any one node can give the whole checkpoint to a spare, or to the disk.
"""

import json
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from hpcjobs.debug import ignoring
from hpcjobs.node.archive_writer import Record
from hpcjobs.node.memory_slots import DATA_START, Label, Place
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.training.checkpoints import pickles
from hpcjobs.training.checkpoints.formats import KEY
from hpcjobs.training.checkpoints.mapped_records import read_tensor
from hpcjobs.training.checkpoints.memory import RankMemory, aligned
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.values.tensors import is_dense

# If rank 0 alone has more than this, beyond the ranks' states, it is not sent. Then only the first node has a copy.
MOST_SENT = 32 << 20
_SMALLEST_REPLICA = 1 << 14  # a smaller tensor is quicker to send than to compare
_SAMPLES = 64
_BLOCK = 1 << 24


@dataclass
class _Plan:
    """Rank 0 makes it. A part is what one rank of each node copies."""

    slot: int
    pickled: bytes
    places: list[Place]  # of the pickle's storages, and then of the pickle
    replicas: dict[int, int]  # by a storage's number, its number among the replicas
    sizes: list[int]  # of each part
    sent: bytearray | None  # the storages that are no replicas; they begin the first part


class NodeCopies:
    def __init__(
        self, rank: Rank, group: CpuGroup, memory: RankMemory, weights: Callable[[], Iterable[torch.Tensor]]
    ) -> None:
        self._rank, self._group, self._memory, self._weights = rank, group, memory, weights

    # Saving.

    def take(self, checkpoint: Checkpoint, content: dict[str, Any], is_for_disk: bool) -> list[Record] | None:
        """Return where the checkpoint's archive lies on this node, or None if rank 0's node has no copy."""
        rank, memory, replicas = self._rank, self._memory, self._replicas(content)
        own: list[torch.UntypedStorage] = []
        planned: _Plan | str = ""
        if rank.number == 0:
            try:
                pickled, own = pickles.dumps(content)
                planned = self._plan(pickled, own, replicas, sum(each.nbytes for each in content[KEY]["ranks"]))
            except Exception as error:  # a save in the foreground will meet it too, and report it
                planned = repr(error)
        if isinstance(plan := self._group.broadcast(planned), str):
            return None
        has_copy = memory.node == 0 or plan.sent is not None

        def fill(slot: int) -> None:
            if has_copy:
                self._fill(slot, plan, dict(enumerate(own)) or {at: replicas[of] for at, of in plan.replicas.items()})
            if has_copy and memory.keeps:
                index = json.dumps(plan.places).encode() if rank.local_rank == 0 else b""
                end = DATA_START + len(memory.mapped(slot, plan.sizes[rank.local_rank]))
                memory.buffer(slot).seal(memory.label_for(checkpoint), index, end)

        copied = memory.store(plan.slot, sum(plan.sizes) * has_copy, fill, is_for_disk)
        return memory.slots[memory.newest].records(plan.places) if copied.on_first_node else None

    def _replicas(self, content: dict[str, Any]) -> list[torch.UntypedStorage]:
        """Return the weights and optimizer states, if samples show that all ranks have the same.

        Buffers are left out: they may differ between ranks in a few elements, which no sample would show.
        """
        if self._rank.world_size == 1:
            return []
        weights = {each.data_ptr() for each in self._weights() if is_dense(each)}
        named = {
            (name,): each
            for name, each in content.get("state_dict", {}).items()
            if is_dense(each) and each.data_ptr() in weights
        }
        with ignoring(AttributeError, KeyError, TypeError):  # an optimizer with a state of its own making
            for number, optimizer in enumerate(content.get("optimizer_states", ())):
                for index, state in optimizer["state"].items():
                    named |= {(number, index, key): each for key, each in state.items() if is_dense(each)}
        tensors = {
            each.data_ptr(): (name, each)
            for name, each in named.items()
            if each.untyped_storage().nbytes() == each.nbytes >= _SMALLEST_REPLICA
        }
        storages = [each.untyped_storage() for _, each in tensors.values()]
        digest = zlib.crc32(repr([(name, each.shape, each.stride()) for name, each in tensors.values()]).encode())
        # A number's lowest byte comes first, and is the one in which ranks that drift apart differ soonest.
        samples = [pickles.bytes_in(each)[:: (each.nbytes() // 4 // _SAMPLES | 1) * 4] for each in storages]
        digest = zlib.crc32(_joined(samples), digest)
        most, least = self._group.vote(digest, -digest).result()
        return storages if most == -least else []

    def _plan(
        self, pickled: bytes, own: list[torch.UntypedStorage], replicas: list[torch.UntypedStorage], of_ranks: int
    ) -> _Plan:
        known = {each.data_ptr(): number for number, each in enumerate(replicas)}
        shared = {number: known[each.data_ptr()] for number, each in enumerate(own) if each.data_ptr() in known}
        rest = [number for number in range(len(own)) if number not in shared]
        rest_bytes, sent = sum(own[number].nbytes() for number in rest), None
        if self._memory.keeps and self._rank.nodes > 1 and rest_bytes <= MOST_SENT + of_ranks:
            sent = _joined([pickles.bytes_in(own[number]) for number in rest])
        sizes, places = [0] * self._memory.ranks_per_node, {}
        for number in [*rest, *sorted(shared, key=lambda number: -own[number].nbytes())]:
            part = sizes.index(min(sizes)) if number in shared else 0
            offset = aligned(sizes[part]) if number in shared or sent is None else sizes[part]
            places[number] = (pickles.record_of(number), part, DATA_START + offset, own[number].nbytes())
            sizes[part] = offset + own[number].nbytes()
        last = (pickles.PICKLE, 0, DATA_START + sizes[0], len(pickled))
        sizes[0] += len(pickled)
        listed = [*(places[number] for number in range(len(own))), last]
        return _Plan(self._memory.next_slot(), pickled, listed, shared, sizes, sent)

    def _fill(self, slot: int, plan: _Plan, storages: dict[int, torch.UntypedStorage]) -> None:
        part = self._rank.local_rank
        mapped = self._memory.mapped(slot, plan.sizes[part])
        data = torch.frombuffer(mapped, dtype=torch.uint8)
        if part == 0:
            mapped[: len(plan.sent or b"")] = plan.sent or b""
            mapped[plan.sizes[0] - len(plan.pickled) : plan.sizes[0]] = plan.pickled
        self._memory.copy(
            (data[offset - DATA_START : offset - DATA_START + nbytes], pickles.bytes_in(storages[number]))
            for number, (_, its_part, offset, nbytes) in enumerate(plan.places[:-1])
            if its_part == part and nbytes and (plan.sent is None or number in plan.replicas)
        )

    # Resuming.

    def find(self, fit: int, on_disk: Checkpoint | None) -> Checkpoint | None:
        """Return the newest checkpoint that any node has whole, once every node has it."""
        memory = self._memory
        labels = [slot.whole for slot in memory.slots] if self._rank.local_rank == 0 else []
        holders: dict[tuple[Label, int], list[int]] = {}
        for number, its_labels in enumerate(self._group.gather(labels)):
            for slot, label in enumerate(its_labels):
                if label and label.fit == fit and (on_disk is None or label.checkpoint > on_disk):
                    holders.setdefault((label, slot), []).append(number // memory.ranks_per_node)
        if (newest := self._group.broadcast(max(holders.items(), default=None))) is None:
            return None
        (label, memory.newest), nodes = newest
        lacking = sorted(set(range(self._rank.nodes)) - set(nodes))
        while lacking:
            # Each round doubles the nodes that have it.
            for source, target in zip(nodes, lacking, strict=False):
                if memory.node in (source, target):
                    self._transfer(label, source, target)
            nodes, lacking = nodes + lacking[: len(nodes)], lacking[len(nodes) :]
        self._group.barrier()
        return label.checkpoint

    def _transfer(self, label: Label, source: int, target: int) -> None:
        """Each rank of one node sends its buffer to its counterpart on the other."""
        memory, group, buffer = self._memory, self._group, self._memory.buffer(self._memory.newest)
        peer = (source + target - memory.node) * memory.ranks_per_node + self._rank.local_rank
        if memory.node == source:
            group.send(torch.tensor(buffer.index_range, device="cpu"), peer)
            end = sum(buffer.index_range)
            for start in range(DATA_START, end, _BLOCK):
                group.send(read_tensor(buffer, start, min(_BLOCK, end - start)), peer)
                self._rank.timer.enter(self._rank.timer.phase)
        else:
            buffer.free()
            index_at, length = group.receive(2, torch.int64, peer).tolist()
            for start in range(DATA_START, end := index_at + length, _BLOCK):
                buffer.write(group.receive(min(_BLOCK, end - start), torch.uint8, peer).numpy().data, start)
            buffer.seal(label, bytes(buffer.read(index_at, length)), index_at)

    def load(self) -> dict[str, Any]:
        """Return what `find` has found."""
        slot = self._memory.slots[self._memory.newest]
        places = {name: (slot.buffers[part], *range_) for name, part, *range_ in json.loads(slot.buffers[0].index)}
        pickled = read_tensor(*places[pickles.PICKLE]).numpy().tobytes()
        return dict(pickles.loads(pickled, lambda name: self._memory.loaded.read(*places[name])))


def _joined(tensors: list[torch.Tensor]) -> bytearray:
    """Return their bytes, one after another. A device is waited for only once."""
    on_host = [each.to("cpu", non_blocking=each.is_cuda) for each in tensors]
    for device in {each.device for each in tensors if each.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return bytearray(torch.cat(on_host).numpy().data) if on_host else bytearray()
