"""Create planned runs and queue them: all of them, or none."""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from hpcjobs import files, words
from hpcjobs.control.plan import Plan
from hpcjobs.control.prepare import prepare
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, InputError, QueueFull
from hpcjobs.lifecycle.backlog import defer
from hpcjobs.lifecycle.job_chain import queue_job
from hpcjobs.lifecycle.release import register_as_dependent, release_ready
from hpcjobs.lifecycle.workers import Workers
from hpcjobs.runs import index
from hpcjobs.runs.checkpointing.pins import pin_checkpoints
from hpcjobs.runs.event_types import InHalving, Packed, Submitting
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.halving import Ladder, LadderFile
from hpcjobs.runs.outputs import made_in_snapshot
from hpcjobs.runs.packed_code import PackedCode
from hpcjobs.runs.packs import Pack
from hpcjobs.runs.provenance import record_code
from hpcjobs.runs.script_files.frozen import PROJECT, freeze_arguments
from hpcjobs.runs.snapshot import take_snapshot
from hpcjobs.schedulers import scheduler_named
from hpcjobs.spec.job import JobSpec


def submit(plans: Sequence[Plan]) -> list[index.IndexEntry]:
    prepare(plans)
    scheduler = scheduler_named(plans[0].spec.scheduler)
    now, cluster = time.time(), scheduler.cluster_name()
    entries = [
        index.IndexEntry(
            str(p.run.path),
            p.spec.name,
            p.spec.scheduler,
            now,
            cluster,
            p.group,
            p.label,
            p.spec.position,
            p.spec.workdir,
            p.spec.purge_after,
        )
        for p in plans
    ]
    # The runs of a group are held until all are in the queue, so none starts if another is rejected.
    held = [planned.run for planned in plans if planned.group or planned.spec.after]
    group = plans[0].group
    mark = plans[0].run.submitting(group.id) if group else None
    job_ids = []
    with _interrupted_once() as stop_interrupts:
        try:
            _create(plans, entries, mark)
            _enter_halving(plans)
            for planned in plans:
                if job_id := queue(planned.run, planned.spec, generation=0, held=planned.run in held):
                    job_ids.append(job_id)
            job_ids += queue_workers({planned.run: planned.spec for planned in plans})
        except BaseException as error:
            stop_interrupts()
            _undo(plans, job_ids, may_be_more=not isinstance(error, InputError))
            if mark:
                with ignoring(OSError):
                    mark.unlink()
            raise
        if mark:
            mark.unlink()
    release_ready(held)
    return entries


@contextlib.contextmanager
def _interrupted_once() -> Iterator[Callable[[], None]]:
    """A hang-up or SIGTERM acts like Ctrl-C, and none of them can then cut the clean-up short."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM) if is_main else ()
    theirs = {n: h for n in numbers if (h := signal.getsignal(n)) in (signal.SIG_DFL, signal.default_int_handler)}

    def ignore() -> None:
        for number in theirs:
            signal.signal(number, signal.SIG_IGN)  # scancel inherits this

    def interrupt(*_: object) -> None:
        ignore()
        raise KeyboardInterrupt

    try:
        for number in theirs:
            signal.signal(number, interrupt)
        yield ignore
    finally:
        for number, handler in theirs.items():
            signal.signal(number, handler)


def _undo(plans: Sequence[Plan], job_ids: list[str], may_be_more: bool) -> None:
    """A submit that was interrupted or unanswered may have been taken all the same."""
    scheduler = scheduler_named(plans[0].spec.scheduler)
    first, is_new_group = plans[0], plans[0].group and not plans[0].spec.position
    workers = Pack.for_spec(first.run, first.spec).workers() if first.spec.pack and is_new_group else []
    with ignoring(HpcjobsError):
        job_ids = [*job_ids, *(scheduler.jobs_in([p.run for p in plans] + workers) if may_be_more or workers else [])]
    if job_ids:
        with ignoring(HpcjobsError):
            scheduler.cancel(*dict.fromkeys(job_ids))
    for planned in plans:
        with ignoring(OSError):
            index.remove(planned.run)
        shutil.rmtree(planned.run.path, ignore_errors=True)
    if is_new_group:
        shutil.rmtree(first.run.sweep(str(first.spec.group)), ignore_errors=True)


def _enter_halving(plans: Sequence[Plan]) -> None:
    if plans[0].spec.halving:
        ladder = Ladder.of({planned.run.id: planned.spec for planned in plans})
        LadderFile(plans[0].run, plans[0].spec.group).create(ladder)
        for planned in plans:
            EventWriter(planned.run, "user").write(InHalving, metric=ladder.metric, is_max=ladder.is_max)


def queue_workers(specs: Mapping[RunFolder, JobSpec]) -> list[str]:
    """Queue the jobs that these runs will share. They are held until the first run is released."""
    packs = Counter(Pack.for_spec(run, spec) for run, spec in specs.items() if spec.pack)
    looks = [(Workers(pack), count) for pack, count in packs.items()]
    return [job for each, count in looks for job in each.queue(len(each.tickets) + count, revive=True, held=True)]


def _create(plans: Sequence[Plan], entries: Sequence[index.IndexEntry], mark: Path | None) -> None:
    snapshots: dict[tuple[str, str], RunFolder] = {}
    for planned, entry in zip(plans, entries, strict=True):
        run, spec = planned.run, planned.spec
        try:
            if mark and planned is plans[0]:
                files.write_text(mark, "")
            # Before the folder, so that whatever a `kill -9` leaves of the run is listed, and `clean` can remove it.
            index.add(entry)
            files.make_folder(run.path.parent)
            run.path.mkdir(0o700 if planned.is_private else 0o750)
            note_submitter(run, generation=0)
            files.make_folder(run.logs)  # without it, Slurm ends the job and cannot say why
            first = snapshots.setdefault((spec.code, spec.shell_file or spec.script), run)
            if planned.fill:
                planned.fill()
            elif first == run:
                snapshot_code(run, spec)
            else:
                share_code(first, run)
            freeze_arguments(run, spec)
            pin_checkpoints(run, spec)
            files.write_text(run.batch_script, planned.script)
            run.write_spec(spec)
            register_as_dependent(run, spec)
        except OSError as error:
            raise InputError(
                f"Cannot create the run: {error.strerror}: {error.filename or run.path}. "
                f"{'Set' if isinstance(error, PermissionError) else 'Free some space, or set'} `scratch` or "
                "HPCJOBS_HOME to a shared folder that you can write to."
            ) from None


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # some shared file systems have no hard links
        shutil.copy2(source, target)


def share_code(first: RunFolder, run: RunFolder) -> None:
    """The runs of a sweep get the very same code, and share it on disk. A rank copies a file before it is rewritten."""
    shutil.copytree(first.code, run.code, symlinks=True, copy_function=link_or_copy)
    if first.packed_code.exists():
        link_or_copy(first.packed_code, run.packed_code)
    share_records(first, run, PROJECT, link_or_copy)


def share_records(first: RunFolder, run: RunFolder, frozen: str, copy: Callable[[Path, Path], object]) -> None:
    """`frozen` is a pattern for the sets of frozen files to share."""
    for record in filter(Path.exists, (first.code_record, first.code_diff, *first.inputs.glob(f"{frozen}.*"))):
        copy(record, files.make_folder(run.path / record.parent.relative_to(first.path)) / record.name)


def snapshot_code(run: RunFolder, spec: JobSpec, keep_old_in: Path | None = None) -> None:
    code, inputs, archive = map(files.temporary_beside, (run.code, run.inputs, run.packed_code))
    try:
        taken = take_snapshot(run, spec, code, files.make_folder(inputs), archive)
        if keep_old_in:
            made = made_in_snapshot(run)
            for old in filter(Path.exists, _of_the_snapshot(run)):
                old.rename(keep_old_in / old.name)
        code.rename(run.code)
        inputs.rename(run.inputs)
        if taken.packed:
            archive.rename(run.packed_code)
    except BaseException:
        for unused in (code, inputs, archive):
            files.remove(unused)
        raise
    record_code(run, spec.code, taken)
    if keep_old_in:
        packed = PackedCode(run)
        for name in made:
            packed.before_use(str(run.code / name))
        _carry_over(made, keep_old_in / run.code.name, run.code)
        freeze_arguments(run, spec)
    if taken.credentials:
        print(
            f"Note: {words.some(taken.credentials)} may hold credentials, so the run reads the live file, not a copy.",
            file=sys.stderr,
        )


def _of_the_snapshot(run: RunFolder) -> list[Path]:
    return [run.code, run.packed_code, run.inputs, run.code_record, run.code_diff]


def _carry_over(names: Sequence[str], old: Path, new: Path) -> None:
    """What the script has saved beside its source stays where it looks for it, and the old snapshot stays whole."""
    for name in names:
        for above in reversed(Path(name).parents[:-1]):
            if (new / above).is_symlink():  # the project has since got a folder of that name
                live = (new / above).readlink()
                (new / above).unlink()
                for each in files.paths_in(live):
                    (files.make_folder(new / above) / Path(each).name).symlink_to(each)
        (files.make_folder((new / name).parent) / Path(name).name).unlink(missing_ok=True)
        if (old / name).is_symlink():
            (new / name).symlink_to((old / name).readlink())
        else:
            link_or_copy(old / name, new / name)


def restore_snapshot(run: RunFolder, kept: Path) -> None:
    """Undo `snapshot_code`, however far it got."""
    if (kept / run.code.name).exists():
        for path in _of_the_snapshot(run):
            files.remove(path)
            if (kept / path.name).exists():
                (kept / path.name).rename(path)


def note_submitter(run: RunFolder, generation: int) -> None:
    """If this process is killed before the run has a job, `status` can tell."""
    EventWriter(run, "user", generation=generation).write(Submitting, host=os.uname().nodename, pid=os.getpid())


def queue(run: RunFolder, spec: JobSpec, generation: int, held: bool) -> str | None:
    """Return the job's id, or None for a run that is packed, or of a group that has to wait for room in the queue."""
    if spec.pack:
        (pack := Pack.for_spec(run, spec)).create(run, spec)
        EventWriter(run, "user", generation=generation).write(Packed, pack=pack.path.name)
        return None
    if spec.group and run.backlog(spec.group).exists():
        defer(run, spec.group, generation)
        return None
    try:
        return queue_job(run, spec, EventWriter(run, "user", generation=generation), held=held)
    except QueueFull:
        # A group with no job at all has nothing that would queue the rest.
        if not spec.group or generation == spec.position == 0:
            raise
        defer(run, spec.group, generation)
        return None
