"""Talk between ranks on the CPU, where it neither waits for the device nor mixes with the script's."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
# The supervisor decides what is a hang. torch's 30 minutes would fail ranks that wait for long work on rank 0.
TIMEOUT = timedelta(days=7)


class Vote:
    """The largest of each value over all ranks. Casting it does not wait; asking for the result does."""

    def __init__(self, values: Sequence[int], group: Any) -> None:
        self._result = list(values)
        self._work = None
        if group is not None:
            self._tensor = torch.tensor(self._result, dtype=torch.int64, device="cpu")
            self._work = dist.all_reduce(self._tensor, dist.ReduceOp.MAX, group, async_op=True)

    def result(self) -> list[int]:
        if self._work is not None:
            self._work.wait()
            self._result, self._work = self._tensor.tolist(), None
        return self._result


class CpuGroup:
    """Every rank must make the same calls in the same order."""

    _groups: ClassVar[dict[str, tuple[Any, Any]]] = {}  # by purpose: the default group, and ours beside it

    def __init__(self, purpose: str = "training") -> None:
        """Threads that talk at the same time each need a group of their own."""
        self._group, self.size = None, 1
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            if self._groups.get(purpose, (None,))[0] is not dist.group.WORLD:
                self._groups[purpose] = (dist.group.WORLD, dist.new_group(backend="gloo", timeout=TIMEOUT))
            self._group, self.size = self._groups[purpose][1], dist.get_world_size()

    @property
    def process_group(self) -> Any:
        """None for a single rank."""
        return self._group

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        dist.send(tensor, peer, self._group)

    def receive(self, length: int, dtype: torch.dtype, peer: int) -> torch.Tensor:
        dist.recv(tensor := torch.empty(length, dtype=dtype, device="cpu"), peer, self._group)
        return tensor

    def vote(self, *values: int) -> Vote:
        return Vote(values, self._group)

    def barrier(self) -> None:
        self.vote(0).result()

    def broadcast(self, value: T) -> T:
        box = [value]
        if self._group is not None:
            with torch.device("cpu"):
                dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and nothing on the others."""
        if self._group is None:
            return [value]
        gathered: Any = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
        with torch.device("cpu"):
            dist.gather_object(value, gathered, dst=0, group=self._group)
        return gathered or []
