"""How a checkpoint gets to the disk and back. The `CheckpointStore` decides which checkpoints count."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path
from typing import Any

from hpcjobs.runs.checkpointing.checkpoints import Checkpoint


class Save(Enum):
    TO_MEMORY = auto()
    IN_BACKGROUND = auto()  # to memory, and from there to the disk while training goes on
    IN_FOREGROUND = auto()


class Backend(ABC):
    """Every rank makes the same calls. By default it has no memory checkpoints."""

    _writer: threading.Thread | None = None

    @abstractmethod
    def save(self, checkpoint: Checkpoint, content: dict[str, Any], began: float, how: Save) -> None:
        """The content is the same on all ranks, but for the ranks' own states, which only rank 0 has.

        A save that fails raises nothing: the store is told. `began` is when training paused for it.
        """

    @abstractmethod
    def load(self, path: Path) -> dict[str, Any]:
        """A framework's own strategy may load sharded tensors straight into the model."""

    @abstractmethod
    def can_reshard(self, path: Path) -> bool:
        """Return whether it can be loaded by another number of ranks."""

    def _in_background(self, write: Callable[[], None]) -> None:
        self._writer = threading.Thread(target=write, name="checkpoint writer")
        self._writer.start()

    @property
    def is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def wait(self, at_most: float | None = None) -> None:
        """Return once no save is under way."""
        if self._writer:
            self._writer.join(at_most)

    @property
    def uses_memory(self) -> bool:
        """Whether it can save `TO_MEMORY`, where the nodes have room."""
        return False

    def find_in_memory(self, fit: int, on_disk: Checkpoint | None) -> Checkpoint | None:
        """Return a newer checkpoint that every rank can load from memory. `load` then takes the path it would have."""
        return None
