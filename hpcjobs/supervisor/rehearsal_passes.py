"""The passes of a rehearsal: straight, interrupted and, if those differ, straight again."""

from hpcjobs.runs.event_types import FitStarted, Notice, Rehearsed
from hpcjobs.runs.events import EventWriter, of_kind, read_events
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.traces import INTERRUPTED, STRAIGHT, STRAIGHT_AGAIN, differences, read_trace, verdict


class Rehearsal:
    """The supervisor's part in a rehearsal: which pass comes next, and the verdict."""

    def __init__(self, run: RunFolder, events: EventWriter) -> None:
        self._run, self._events = run, events
        self.begin()

    def begin(self) -> None:
        """A rehearsal that is itself interrupted begins again, or its straight pass would not be straight."""
        self._round = self._run.last_claimed_attempt() + 1
        self._pass = STRAIGHT

    @property
    def folder(self) -> RunFolder:
        """Return where the current pass keeps its checkpoints and its trace."""
        return self._folder_of(self._pass)

    def _folder_of(self, name: str) -> RunFolder:
        return self._run.rehearsal_pass(f"{self._round}-{name}")

    def advance(self) -> bool:
        """Move on after a pass has finished. Return False, with the verdict recorded, after the last."""
        straight, interrupted, again = (
            read_trace(self._folder_of(name)) for name in (STRAIGHT, INTERRUPTED, STRAIGHT_AGAIN)
        )
        if self._pass == STRAIGHT and straight:
            self._pass = INTERRUPTED
        elif self._pass == INTERRUPTED and any(differences(straight, interrupted)):
            self._pass = STRAIGHT_AGAIN
        else:
            events = read_events(self._run)
            notices, doubts = (
                list(dict.fromkeys(event["text"] for event in of_kind(events, Notice) if event.get(level)))
                for level in ("inexact", "unverified")
            )
            is_noisy = not all(event["deterministic"] for event in of_kind(events, FitStarted))
            found = verdict(straight, interrupted, again, notices, is_noisy, doubts)
            self._events.write(Rehearsed, **found._asdict())
            return False
        return True
