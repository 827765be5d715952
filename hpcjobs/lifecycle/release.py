"""Runs that wait for others sit in the queue, held, until someone sees that their turn has come.

That is the supervisor of the run that ends, or else whoever next looks at them. All reach the same
answer from the run folders, and releasing twice does no harm, so no lock is needed.
"""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.event_types import Released
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.schedulers import scheduler_named
from hpcjobs.spec.job import JobSpec


class Hold(Enum):
    SUBMIT = auto()  # its group is not fully queued
    EARLIER_RUNS = auto()
    AT_ONCE = auto()


def why_held(run: RunFolder, spec: JobSpec, has_unfinished_before: bool, places_taken: int) -> Hold | None:
    """`places_taken` counts the live runs of its group that are not held."""
    if spec.group and run.submitting(spec.group).exists():
        return Hold.SUBMIT
    if has_unfinished_before:
        return Hold.EARLIER_RUNS
    return Hold.AT_ONCE if spec.group and spec.at_once and places_taken >= spec.at_once else None


def unfinished_before(spec: JobSpec) -> list[RunFolder]:
    earlier = (RunFolder(Path(folder)) for folder in spec.after)
    return [run for run in earlier if not History.of(run).completed]


def register_as_dependent(run: RunFolder, spec: JobSpec) -> None:
    for folder in spec.after:
        files.write_text(RunFolder(Path(folder)).waiters / run.id, str(run.path))


def waiters_of(run: RunFolder) -> list[RunFolder]:
    return [RunFolder(Path(entry.read_text())) for entry in run.waiters.glob("[!.]*")]


def release_behind(run: RunFolder, spec: JobSpec) -> None:
    """Release what was waiting for a run that has just ended."""
    release_ready([*waiters_of(run), *([run] if spec.at_once else [])])


def release_ready(runs: Iterable[RunFolder]) -> list[RunFolder]:
    """Release those of `runs`, and of their capped groups, whose turn has come; return them."""
    specs = _specs(runs)
    for group, run in {spec.group: run for run, spec in specs.items() if spec.at_once}.items():
        specs |= _specs(member for member in run.members_of(group) if member not in specs) if group else {}
    live = {run: history for run in specs if not (history := History.of(run)).ending and history.job_ids}
    places_taken = Counter(specs[run].group for run, history in live.items() if not history.held)
    ready = []
    for run in sorted(live, key=lambda run: specs[run].position):
        spec, history = specs[run], live[run]
        is_waiting = history.held and not history.cancel_requested
        if is_waiting and not why_held(run, spec, bool(unfinished_before(spec)), places_taken[spec.group]):
            ready.append(run)
            places_taken[spec.group] += 1
    for name in {specs[run].scheduler for run in ready}:
        ours = [run for run in ready if specs[run].scheduler == name]
        scheduler_named(name).release([live[run].job_ids[-1] for run in ours])
        for run in ours:
            EventWriter(run, "release", generation=live[run].generation).write(Released)
    return ready


def _specs(runs: Iterable[RunFolder]) -> dict[RunFolder, JobSpec]:
    specs = {}
    for run in runs:
        with ignoring(HpcjobsError):  # removed, or still being made
            specs[run] = run.read_spec()
    return specs
