"""What a run knows of its wandb runs: where each attempt's part lies, and the journal of their rows."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.runs.event_types import Event, WandbStarted
from hpcjobs.runs.events import of_kind
from hpcjobs.runs.folder import RunFolder


@dataclass(frozen=True)
class Segment:
    """One call of `wandb.init`, which writes one `.wandb` file."""

    id: str
    file: str
    offline: bool
    rank: int
    project: str
    entity: str
    name: str
    base_url: str
    # False where wandb numbers the rows itself: in shared mode, and when it copies them from TensorBoard.
    journalled: bool

    @property
    def path(self) -> Path:
        return Path(self.file)

    def journal(self, run: RunFolder) -> Path:
        return run.wandb_rows(f"{self.id} of rank {self.rank}")


def segments(events: list[Event]) -> list[Segment]:
    """Return them oldest first."""
    started: list[Any] = sorted(of_kind(events, WandbStarted), key=lambda event: event["attempt"])
    return [Segment(**{field.name: event[field.name] for field in fields(Segment)}) for event in started]


def read_journal(path: Path) -> list[dict[str, Any]]:
    """Return entries with `step`, the plain values as `row`, `whole` if it had no others, `kind` and `count`."""
    return files.read_json_lines(path)
