"""Start again the paused runs that halving has promoted. Any run's supervisor does so, or else whoever looks."""

from collections.abc import Callable, Sequence
from typing import Any

from hpcjobs import files
from hpcjobs.runs.event_types import Deferred, Ended, Packed, Promoted
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.halving import DIVERGED, GONE, SCANCELLED, Ladder, LadderFile
from hpcjobs.runs.history import Cause, History, State
from hpcjobs.runs.packs import Pack


def state_in_ladder(history: History) -> str | None:
    if not history.ending:
        return None
    if any(event.get("cause") == Cause.NON_FINITE for event in history.in_this_generation(Ended)):
        return DIVERGED
    state = history.ending[0]
    return SCANCELLED if state is State.CANCELLED and not history.cancel_requested else state.value


def note_states(runs: Sequence[RunFolder], group: str) -> Ladder | None:
    """Tell the ladder how these runs stand."""
    states: dict[str, tuple[int, str | None]] = {}
    for run in runs:
        history = History.of(run)
        states[run.id] = history.generation, state_in_ladder(history) if history.events else GONE
    return LadderFile(runs[0], group).change(lambda ladder: ladder.note(states))


def promote(run: RunFolder, group: str, ladder: Ladder, start: Callable[[list[RunFolder]], Any]) -> None:
    """Each step may be done twice, or by the next to come. The runs wait to be released, which `start` does."""
    due = [RunFolder(run.path.with_name(run_id)) for run_id in ladder.due]
    for other in due:
        other.look_again()
        history = History.of(other)
        if state_in_ladder(history) == State.PAUSED and history.generation == ladder.entrants[other.id].generation:
            # Events of a later generation count only once that is claimed.
            events = EventWriter(other, "promotion", history.generation + 1)
            events.write(Promoted)
            if (spec := other.read_spec()).pack:
                (pack := Pack.for_spec(other, spec)).create(other, spec)
                events.write(Packed, pack=pack.path.name)
            else:
                events.write(Deferred)
            if not events.error:
                files.claim(other.generation(history.generation + 1), {})
    if due:
        start(due)
        if (after := note_states(due, group)) and set(after.due) - set(ladder.due):  # in the place of one that is gone
            promote(run, group, after, start)
