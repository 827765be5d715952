"""Continue a run that failed, was cancelled or was stopped."""

import dataclasses
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcjobs import files
from hpcjobs.control.job_python import ready_interpreter
from hpcjobs.control.plan import fitted_to_cluster
from hpcjobs.control.prepare import check_modules
from hpcjobs.control.resharding import check_resumable
from hpcjobs.control.submission import note_submitter, queue, queue_workers, restore_snapshot, snapshot_code
from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError, QueueFull, did_you_mean
from hpcjobs.lifecycle.promotion import note_states, promote
from hpcjobs.lifecycle.release import release_ready, unfinished_before
from hpcjobs.runs import index, purging
from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.event_types import Ended, Notice, Resumed
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.halving import FREED, LadderFile
from hpcjobs.runs.history import History, State
from hpcjobs.runs.index import IndexEntry
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.render import render
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.options import OPTIONS
from hpcjobs.spec.packing import why_not_packed
from hpcjobs.spec.resolve import amended
from hpcjobs.spec.settings import Settings, command_line_entries
from hpcjobs.status.observe import observe_and_repair
from hpcjobs.status.run_status import RunStatus, state_of_group

# With another of these it would be a different run.
FIXED: tuple[str, ...] = (
    "name",
    "seed",
    "site",
    "script",
    "module",
    "code",
    "scratch",
    "args",
    "params",
    "inputs",
    "description",
)
FIXED += ("after", "prepare", "requires", "stage_in", "stage_out", "clusters", "required", "halving", "rungs")
_OF_THE_REQUEST = {
    "gpus",
    "partition",
    "qos",
    "account",
    "nodes",
    "spare_nodes",
    "ranks_per_node",
    "cpus",
    "mem",
    "time",
    "time_min",
    "pack",
    "at_once",
    "sbatch",
}


def resume(
    entries: Sequence[IndexEntry],
    flags: Mapping[str, str],
    assignments: Sequence[str],
    current_code: bool,
    script_args: Sequence[str] = (),
) -> dict[IndexEntry, list[str]]:
    """Queue a run again, or those of a group that ended unfinished; return what changed in each, in words.

    A paused run is resumed only if it is named alone. It then trains to its end.
    """
    statuses = observe_and_repair(entries)
    left_alone = (State.COMPLETED, State.PAUSED) if statuses[1:] else (State.COMPLETED,)
    chosen = [status for status in statuses if status.state.ended and status.state not in left_alone]
    half_queued = {status.entry.group.id for status in statuses if status.half_queued and status.entry.group}
    if not chosen and not half_queued:
        raise InputError(_why_not(statuses))
    specs = [_next_spec(status, flags, assignments, current_code, script_args) for status in chosen]
    changes = {
        s.entry: _queue_again(s, spec, current_code, bool(script_args)) for s, spec in zip(chosen, specs, strict=True)
    }
    for waiting in (status for status in statuses if current_code and status.blocked):
        # A stage that has yet to start must not meet the bug that was just fixed.
        kept = files.make_folder(waiting.run.generation(waiting.history.generation) / f"code-{time.time():.0f}")
        snapshot_code(waiting.run, waiting.run.read_spec(), keep_old_in=kept)
    for group in half_queued:
        statuses[0].run.submitting(group).unlink(missing_ok=True)
    queued = {status.run: status.run.read_spec() for status in (statuses if half_queued else chosen)}
    queued |= {run: run.read_spec() for run in _rejoin_halving(chosen)}
    with ignoring(QueueFull):  # `status` and `wait` keep trying
        queue_workers({run: spec for run, spec in queued.items() if (its := History.of(run)).held and not its.ending})
    release_ready(queued)
    return changes


def _rejoin_halving(resumed: Sequence[RunStatus]) -> list[RunFolder]:
    """Return the runs that were promoted while nothing could start them."""
    promoted: list[RunFolder] = []
    if (runs := [status.run for status in resumed if status.history.halving]) and (group := resumed[0].entry.group):
        ladder = note_states(runs, group.id)
        if ladder:
            promote(runs[0], group.id, ladder, promoted.extend)
    return promoted


_TRAIN_ON = "To train on, run `hpcjobs submit --from RUN --continue -- ARGS`, with arguments for more epochs."


def _why_not(statuses: list[RunStatus]) -> str:
    entry, state = statuses[0].entry, state_of_group(statuses)
    what = f"The {entry.group.kind} {entry.group.id}" if entry.group and statuses[1:] else f"Run {entry.id}"
    if paused := next((status for status in statuses if status.state is State.PAUSED and state.ended), None):
        return f"{what} is {state.value}. To train a paused run on, name it, as in `hpcjobs resume {paused.entry.id}`."
    if state is State.COMPLETED:
        return f"{what} is completed, and cannot be resumed. " + _TRAIN_ON
    if blocked := next((status for status in statuses if status.blocked), None):
        return f"{what} goes on by itself, but {blocked.reason.rstrip('.')}. Resume that one."
    return f"{what} is still {state.value}, and goes on by itself; cancel it first."


def _next_spec(
    status: RunStatus,
    flags: Mapping[str, str],
    assignments: Sequence[str],
    current_code: bool,
    script_args: Sequence[str],
) -> JobSpec:
    entry = status.entry
    if not status.run.check_format():
        what = "`hpcjobs export` still gives its weights" if list_checkpoints(status.run) else "Submit it again"
        raise InputError(f"Run {entry.id} cannot be resumed, as its settings are gone: {status.reason}. {what}.")
    old = status.run.read_spec()
    has_saved = bool(status.summary.resumable and status.summary.step)
    lost = purging.lost_checkpoints(status.run, status.history, has_saved)
    if lost := lost or (None if current_code else purging.lost_code(status.run)):
        raise InputError(f"Run {entry.id} cannot go on as it is: {lost}.")
    here = scheduler_named(old.scheduler).cluster_name()
    if old.scheduler == "slurm" and here and entry.cluster not in (None, here):
        raise InputError(f"Run {entry.id} belongs to cluster {entry.cluster}; resume it there.")
    if current_code and not Path(script := old.shell_file or old.script).is_file():
        raise InputError(f"The script {script} no longer exists; resume without --current-code.")
    spec = _changed(status.run, old, flags, assignments, script_args)
    if spec.pack and not spec.group:
        raise InputError(f"--pack is for a sweep, and {entry.id} is a single run; leave it out.")
    if spec.pack and (problem := why_not_packed(spec)):
        if spec.pack != old.pack:
            raise InputError(f"{problem}.")
        spec = dataclasses.replace(spec, pack=None, at_once=None)
    if status.state is State.PAUSED:
        spec = dataclasses.replace(spec, halving=None)
    check_resumable(status.run, old, spec)
    if spec.python != old.python:
        ready_interpreter(spec)
    if spec.strategy != old.strategy:
        check_modules(spec)
    render(spec, status.run)
    return spec


def _queue_again(status: RunStatus, spec: JobSpec, current_code: bool, with_args: bool) -> list[str]:
    run, was_purged = status.run, purging.lost_code(status.run) or not status.run.spec_file.exists()
    recorded = max((event.get("life", 0) for event in status.history.events), default=0)
    is_folder_purged = recorded > run.current_generation()
    generation = (recorded if is_folder_purged else status.generation) + 1
    old, kept = run.read_spec(), run.generation(generation)
    if not files.claim(kept, {"time": time.time()}):
        raise InputError(f"Run {run.id} has just been resumed by another command.")
    changes = [
        f"{field.name}: {getattr(old, field.name)} → {getattr(spec, field.name)}"
        for field in dataclasses.fields(spec)
        if field.name not in ("defaulted", "sized", "packed_request")
        and getattr(old, field.name) != getattr(spec, field.name)
    ]
    events = EventWriter(run, "user", generation=generation)
    try:
        events.write(Resumed, changes=changes, current_code=current_code, with_args=with_args)
        note_submitter(run, generation)
        scheduler = scheduler_named(spec.scheduler)
        if status.job_id is None:  # a submit that was killed may have queued a job all the same
            for job_id in scheduler.jobs_in([run]):
                scheduler.cancel(job_id)
        index.add(dataclasses.replace(status.entry, cluster=scheduler.cluster_name(), summary=None))
        files.make_folder(run.logs)
        for path in filter(Path.exists, (run.spec_file, run.batch_script)):
            shutil.copy(path, kept / path.name)
        if current_code:
            snapshot_code(run, spec, keep_old_in=kept)
        run.write_spec(spec)
        files.write_text(run.batch_script, render(spec, run))
        if was_purged and list_checkpoints(run):
            Reason.PURGED.record(EventWriter(run, "purge"))
        if verdict := _why_still_paused(status, spec):
            events.write(Ended, state=State.PAUSED, reason=verdict)
        else:
            queue(run, spec, generation, held=bool(spec.at_once or unfinished_before(spec)))
    except BaseException:
        # The next resume starts from the settings that Slurm last accepted.
        events.write(Ended, state=status.state, reason=status.reason, refused=True)
        with ignoring(OSError):
            run.write_spec(old)
            restore_snapshot(run, kept)
        raise
    if old.halving and not spec.halving:
        LadderFile(run, spec.group).change(lambda ladder: ladder.note({run.id: (generation, FREED)}))
    if current_code:
        summary = status.summary
        since = f"step {summary.step}" if summary.steps_known else f"attempt {summary.attempts + 1}"
        events.write(Notice, text=f"From {since} on, the run uses newer code, by --current-code.")
    return [*changes, *(["code: a new snapshot of the project"] if current_code else [])]


def _why_still_paused(status: RunStatus, spec: JobSpec) -> str | None:
    """A run that was cancelled while it was paused needs no job to be paused again."""
    ladder = LadderFile(status.run, spec.group).read() if spec.halving else None
    return ladder.verdict(status.entry.id) if ladder and ladder.must_pause(status.entry.id) else None


def _changed(
    run: RunFolder, old: JobSpec, flags: Mapping[str, str], assignments: Sequence[str], script_args: Sequence[str]
) -> JobSpec:
    entries, params = command_line_entries(flags, assignments, old.params)
    for name in (*params, *(entry.key for entry in entries)):
        if name in FIXED or (name in params and name in old.params):
            raise InputError(f"A run's {name} cannot change; submit a new run instead.")
        if name not in OPTIONS:
            raise InputError(f"--set: {name!r} is not a setting.{did_you_mean(name, OPTIONS)}")
    settings = Settings(values={"env": old.env, "sbatch": old.sbatch})
    settings.add(entries, Path.cwd())
    spec = amended(old, settings, {"run_dir": str(run.path), "run_id": run.id, "cache": str(run.cache)}, script_args)
    if _OF_THE_REQUEST.isdisjoint(settings.values):
        return spec
    return fitted_to_cluster(spec, scheduler_named(spec.scheduler))
