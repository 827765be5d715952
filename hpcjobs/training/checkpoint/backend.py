"""How a checkpoint gets to the disk and back. The `CheckpointStore` decides which checkpoints count."""

from pathlib import Path
from typing import Any, Protocol

from hpcjobs.runs.checkpointing.checkpoints import Checkpoint


class Backend(Protocol):
    def save(self, checkpoint: Checkpoint, content: dict[str, Any], began: float, background: bool) -> None:
        """Every rank calls this, with the same content but for the ranks' own states, which only rank 0 has.

        A save that fails raises nothing: the store is told. `began` is when training paused for it.
        """

    def wait(self) -> None:
        """Return once no save is under way."""

    def load(self, path: Path) -> dict[str, Any]:
        """Every rank calls this. Sharded tensors go straight into the model; all else is returned."""

    def verify(self, path: Path) -> bool:
        """Return whether a checkpoint is complete and undamaged."""

    def can_reshard(self, path: Path) -> bool:
        """Return whether it can be loaded by another number of ranks."""
