"""Plan a run, then create and queue it. A dry run is the plan alone."""

import contextlib
import dataclasses
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcjobs import files
from hpcjobs.errors import InputError, SchedulerError
from hpcjobs.runs import index
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.provenance import record_code
from hpcjobs.runs.snapshot import freeze
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.render import render
from hpcjobs.spec import places
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.resolve import resolve, scratch_of
from hpcjobs.spec.resources import with_defaults
from hpcjobs.spec.settings import gather

REHEARSAL_TIME = 15 * 60


@dataclass(frozen=True)
class Plan:
    run: RunFolder
    spec: JobSpec
    script: str


def plan(
    target: str,
    flags: Mapping[str, str],
    assignments: Sequence[str],
    script_args: Sequence[str],
    *,
    local: bool,
    rehearsal: bool = False,
) -> Plan:
    settings = gather(target, flags, assignments)
    if rehearsal:
        settings.values["name"] = f"rehearse-{settings.values['name']}"
    run = RunFolder.new(places.home(scratch_of(settings)), settings.values["name"])
    scheduler = "local" if local or not shutil.which("sbatch") else "slurm"
    spec = fitted_to_cluster(resolve(settings, script_args, run.path, scheduler))
    if rehearsal:
        time_limit = spec.time if "time" in flags else min(spec.time, REHEARSAL_TIME)
        spec = dataclasses.replace(spec, rehearsal=True, time=time_limit, max_restarts=1)
    return Plan(run, spec, render(spec, run))


def fitted_to_cluster(spec: JobSpec) -> JobSpec:
    if not spec.defaulted:
        return spec
    try:
        return with_defaults(spec, scheduler_named(spec.scheduler).node_kinds(spec.partition))
    except SchedulerError as error:
        raise SchedulerError(f"{error}. Try again when Slurm answers, or run here with --local.") from None


def submit(planned: Plan) -> index.IndexEntry:
    """Create the run and queue it. If that fails, nothing of it is left."""
    run, spec = planned.run, planned.spec
    entry = index.IndexEntry(run, spec.name, spec.scheduler, time.time())
    try:
        try:
            files.make_folder(run.logs)  # without it, Slurm ends the job and cannot say why
            freeze_code(run, spec)
            run.write_spec(spec)
            files.write_text(run.batch_script, planned.script)
            index.add(entry)
        except OSError as error:
            raise InputError(
                f"Cannot create the run: {error.strerror}: {error.filename or run.path}. "
                "Free some space, or set HPCJOBS_HOME to a shared folder that you can write to."
            ) from None
        queue(run, spec, life=0)
    except BaseException:
        with contextlib.suppress(OSError):
            index.remove(run)
        shutil.rmtree(run.path, ignore_errors=True)
        raise
    return entry


def freeze_code(run: RunFolder, spec: JobSpec, keep_old_in: Path | None = None) -> None:
    fresh = files.temporary_beside(run.code)
    try:
        copied = freeze(spec, fresh, run.home)
        for old in (run.code, run.code_record, run.code_diff):
            if keep_old_in and old.exists():
                old.rename(keep_old_in / old.name)
        fresh.rename(run.code)
    finally:
        shutil.rmtree(fresh, ignore_errors=True)
    record_code(run, spec.code, copied)


def queue(run: RunFolder, spec: JobSpec, life: int) -> None:
    job_id = scheduler_named(spec.scheduler).submit(run)
    EventWriter(run, "user", life=life).write("submitted", job_id=job_id)
