"""Runs that wait for others sit in the queue, held, until someone sees that their turn has come.

That is the supervisor of the run that ends, or else whoever next looks at them. All reach the same
answer from the run folders, and releasing twice does no harm, so no lock is needed.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from hpcjobs import files
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.schedulers import scheduler_named
from hpcjobs.spec.job import JobSpec


def unfinished_before(spec: JobSpec) -> list[RunFolder]:
    earlier = (RunFolder(Path(folder)) for folder in spec.after)
    return [run for run in earlier if not History.of(run).completed]


def sign_in(run: RunFolder, spec: JobSpec) -> None:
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
    places_taken = [specs[run].group for run, history in live.items() if not history.held]
    ready = []
    for run in sorted(live, key=lambda run: specs[run].position):
        spec, history = specs[run], live[run]
        is_full = spec.group and spec.at_once and places_taken.count(spec.group) >= spec.at_once
        is_half_queued = spec.group and run.submitting(spec.group).exists()
        if history.held and not (history.cancel_requested or is_full or is_half_queued or unfinished_before(spec)):
            ready.append(run)
            places_taken.append(spec.group)
    for name in {specs[run].scheduler for run in ready}:
        ours = [run for run in ready if specs[run].scheduler == name]
        scheduler_named(name).release([live[run].job_ids[-1] for run in ours])
        for run in ours:
            EventWriter(run, "release", life=live[run].life).write("released")
    return ready


def _specs(runs: Iterable[RunFolder]) -> dict[RunFolder, JobSpec]:
    specs = {}
    for run in runs:
        with contextlib.suppress(HpcjobsError):  # removed, or still being made
            specs[run] = run.read_spec()
    return specs
