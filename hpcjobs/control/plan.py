"""Work out a submit's runs, whole and checked, without creating anything. A dry run ends here."""

import dataclasses
import functools
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcjobs import words
from hpcjobs.errors import InputError, SchedulerError
from hpcjobs.runs import index
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.halving import setting_of
from hpcjobs.runs.index import Group
from hpcjobs.runs.packs import Pack, places_of_workers
from hpcjobs.schedulers import enclosing_job, has_slurm, scheduler_named
from hpcjobs.schedulers.base import Scheduler
from hpcjobs.schedulers.render import render
from hpcjobs.spec import arguments, commands, layout, packing, places
from hpcjobs.spec.batch_file import ARRAY_TASK
from hpcjobs.spec.groups import Member, Trial, expand
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.options import OF_A_SWEEP
from hpcjobs.spec.resolve import random_seed, resolve, scratch_of, with_script_values
from hpcjobs.spec.resources import check_request, in_partition, with_defaults
from hpcjobs.spec.settings import find_target, unused_sbatch_variables
from hpcjobs.spec.sources import sources_of

REHEARSAL_TIME = 15 * 60


@dataclass(frozen=True)
class Plan:
    run: RunFolder
    spec: JobSpec
    script: str
    group: Group | None = None
    label: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)  # what the user may not expect
    is_private: bool = False  # the user has closed the job file to others, and the run's settings hold its values
    fill: Callable[[], None] | None = None  # gives the new folder its code, instead of a snapshot of the project


def plan(
    target: str,
    flags: Mapping[str, str],
    assignments: Sequence[str],
    script_args: Sequence[str],
    *,
    local: bool,
    sweeps: Sequence[str] = (),
    samples: int | None = None,
    after: Sequence[str] = (),
    rehearsal: bool = False,
    tasks_per_node: int | None = None,
    trials: Sequence[Trial] = (),
    first_trial: Plan | None = None,
    is_array: bool = False,
) -> list[Plan]:
    """`trials` make a sweep whose points another program has chosen. They join that of `first_trial`, if given.

    With `is_array`, the caller makes a sweep of the one run.
    """
    scheduler_name = "local" if local or not has_slurm() else "slurm"
    scheduler = scheduler_named(scheduler_name)
    cluster = None if scheduler_name == "local" else scheduler.cluster_name(remember=False)
    expansion = expand(target, flags, assignments, script_args, sweeps, cluster, samples)
    if trials:
        members = [trial.as_member(expansion.members[0]) for trial in trials]
        expansion = dataclasses.replace(expansion, kind="sweep", members=members)
    allocation = enclosing_job() if scheduler_name == "local" else None
    name = f"{'rehearse-' * rehearsal}{expansion.shared.values['name']}"
    whole = RunFolder.new(places.home(scratch_of(expansion.shared)), name)
    if first_trial and first_trial.group:
        whole = RunFolder(first_trial.run.path.with_name(first_trial.group.id))
    group = Group(whole.id, name, expansion.kind) if expansion.kind else None
    if not group and "at_once" in flags:
        raise InputError("--at-once limits the runs of a sweep, and this is one run; leave it out.")
    has_stages = any(member.after for member in expansion.members)
    is_a_sweep = (expansion.kind == "sweep" or is_array) and not rehearsal
    for setting in (name for name in OF_A_SWEEP if not is_a_sweep and name in flags and expansion.shared.values[name]):
        raise InputError(f"--{setting} is for a sweep; add one, as in --sweep lr=1e-3,1e-4, or leave it out.")
    # One seed for all, so that the runs differ only in what was asked for.
    seed = first_trial.spec.seed if first_trial else random_seed()
    outside: dict[str, list[RunFolder]] = {}
    job_file = None if expansion.shared.values.get("command") else find_target(target)[0]
    is_private = job_file is not None and not job_file.stat().st_mode & 0o040
    plans: list[Plan] = []
    for position, member in enumerate(expansion.members, trials[0].number if trials else 0):
        run = whole.member(member.key)
        references = [*after, *member.settings.values["after"]]
        outside |= {text: runs_to_wait_for(text, scheduler_name) for text in references if text not in outside}
        before = [*map(whole.member, member.after), *(each for text in references for each in outside[text])]
        spec = resolve(
            member.settings,
            [*expansion.args, *member.args],
            _paths(whole, member),
            functools.partial(
                _fitted, scheduler, takes_all_nodes=bool(allocation) and "nodes" not in member.settings.values
            ),
            name=f"{name}/{member.label}" if group else name,
            seed=member.settings.values.get("seed", seed),
            scheduler=scheduler_name,
            after=list(dict.fromkeys(str(each.path) for each in before)),
            group=group and group.id,
            position=position,
            swept=member.swept,
            allocation=allocation,
            **({"tasks_per_node": tasks_per_node} if tasks_per_node else {}),
            **({} if is_a_sweep else dict.fromkeys(OF_A_SWEEP)),
        )
        spec = _as_array_task(spec, whole) if ARRAY_TASK in spec.env and spec.is_batch_file else spec
        spec = with_script_values(spec, member.script_values, member.sources)
        if rehearsal:
            time_limit = spec.time if "time" in flags else min(spec.time, REHEARSAL_TIME)
            spec = dataclasses.replace(spec, rehearsal=True, time=time_limit, max_restarts=1)
        notes = _notes(spec, member) + ([] if plans else [*expansion.notes, *_notes_for_all(spec, member, run)])
        plans.append(Plan(run, spec, render(spec, run), group, member.label, notes, is_private))
    if "rungs" in flags and not plans[0].spec.halving:
        raise InputError("--rungs says where halving compares the runs; add, say, --halving val/loss:min.")
    _check_sweep([planned.spec for planned in plans], has_stages)
    return plans


def scripts_to_queue(plans: Sequence[Plan]) -> list[str]:
    first = plans[0]
    if not first.spec.pack:
        return [planned.script for planned in plans]
    job, pack = packing.job_spec(first.spec), Pack.for_spec(first.run, first.spec)
    return [render(job, pack.worker(number)) for number in range(len(places_of_workers(job, len(plans))))]


def _check_sweep(specs: list[JobSpec], has_stages: bool) -> None:
    for name in (name for name in OF_A_SWEEP if any(getattr(spec, name) for spec in specs)):
        if has_stages:
            raise InputError(f"{name} is for a sweep of single runs, and this job has stages; leave it out.")
        if len({getattr(spec, name) for spec in specs}) > 1:
            raise InputError(f"The runs of one sweep share their {name}; set it outside the variants.")
    if specs[0].pack:
        packing.check_alike(specs)
    if specs[0].halving and len(set(map(setting_of, specs))) < 2:
        raise InputError(
            "--halving compares settings, and these runs differ at most in their seed; give --halving off."
        )


def _as_array_task(spec: JobSpec, sweep: RunFolder) -> JobSpec:
    """Unlike the runs of a sweep, an array's tasks often differ in nothing but their chance seeds."""
    seed = zlib.crc32(f"{spec.seed} {spec.env[ARRAY_TASK]}".encode()) >> 1
    of_array = {"SLURM_ARRAY_JOB_ID": str(int(sweep.id.rpartition("-")[2], 16))}
    return dataclasses.replace(spec, seed=seed, shell_env=spec.shell_env | of_array)


def _fitted(scheduler: Scheduler, spec: JobSpec, takes_all_nodes: bool) -> JobSpec:
    nodes = scheduler.node_kinds()[0].count if takes_all_nodes else spec.nodes
    return fitted_to_cluster(dataclasses.replace(spec, nodes=nodes), scheduler)


def _is_multirun(spec: JobSpec) -> bool:
    has_launcher = any(word.startswith("hydra/launcher=") for word in spec.args)
    return not has_launcher and not {"-m", "--multirun"}.isdisjoint(spec.args)


def _notes(spec: JobSpec, member: Member) -> list[str]:
    notes = []
    if _is_multirun(spec) and any(map(arguments.is_hydra_script, member.sources or sources_of(spec))):
        notes.append(arguments.MULTIRUN_IN_ONE_RUN)
    if spec.spare_nodes and spec.scheduler == "local":
        notes.append("A local run has no spare nodes, so spare_nodes is ignored.")
    return notes


def _notes_for_all(spec: JobSpec, member: Member, run: RunFolder) -> list[str]:
    sources = member.sources or sources_of(spec)
    counts = layout.device_counts(sources)
    notes = [f"{layout.several_layouts(counts)} Otherwise the run fails at such a fit."] if counts[1:] else []
    if not spec.is_submitits and any("submitit.AutoExecutor(" in text for text in sources[:1]):
        notes.append(
            "This script submits jobs through submitit, which this run will not follow; see docs/guides/moving.md."
        )
    notes += _notes_on_command(spec) if spec.command else []
    if any("${SLURM_JOB_ID@job}" in text for text in (*spec.args, *spec.env.values())):
        notes.append("$SLURM_JOB_ID changes when the run goes on in a new job; {{ run_id }} stays the same.")
    if spec.scheduler == "slurm":
        notes += unused_sbatch_variables(member.settings)
        if run.home.parent == Path.home() and "HPCJOBS_HOME" not in os.environ:
            notes.append(f"No scratch was found, so checkpoints go to {run.home}. Set `scratch` in your site profile.")
    return notes


def _notes_on_command(spec: JobSpec) -> list[str]:
    asked = {
        each.key: int(str(each.value)) for each in commands.size_asked_for(spec.command[-1], spec.shell_file, spec.args)
    }
    nodes, each = asked.get("nodes", 1), asked.get("gpus")
    ours = (spec.nodes if "nodes" in spec.sized else nodes, spec.processes_set or each)
    notes = []
    if each and (nodes, each) != ours:
        notes.append(f"The command asks for {nodes} x {each} processes, but the flags win: {ours[0]} x {ours[1]}.")
    if spec.shell_file and spec.rehearsal:
        notes.append(
            f"{os.path.basename(spec.shell_file)} runs once for each pass. What it does outside Python is real."
        )
    return notes


def runs_to_wait_for(reference: str, scheduler: str) -> list[RunFolder]:
    entries = index.find_all(reference)
    for entry in entries:
        if not entry.folder.spec_file.exists():
            raise InputError(f"The folder of run {entry.folder.id} is gone, so nothing can start after it.")
        if entry.scheduler == "slurm" != scheduler:
            raise InputError(f"Run {entry.folder.id} is a Slurm job, which cannot start a local one; drop --local.")
    return [entry.folder for entry in entries]


def _paths(whole: RunFolder, member: Member) -> dict[str, str]:
    run = whole.member(member.key)
    paths = {"run_dir": run.path, "run_id": run.id, "cache": run.cache}
    for name, key in member.earlier.items():
        stage = whole.member(key)
        own = {"run_dir": stage.path, "outputs": stage.outputs, "best": stage.best, "final": stage.final}
        paths |= {f"stages.{name}.{part}": path for part, path in own.items()}
    return {name: str(path) for name, path in paths.items()}


def fitted_to_cluster(spec: JobSpec, scheduler: Scheduler) -> JobSpec:
    try:
        kinds = scheduler.node_kinds()
    except SchedulerError as error:
        raise SchedulerError(f"{error}. Try again when Slurm answers, or run here with --local.") from None
    if spec.scheduler == "local":
        spec = with_defaults(spec, kinds)
        if spec.allocation and kinds and (spec.nodes > kinds[0].count or spec.gpus > kinds[0].gpus > 0):
            has = f"{words.count(kinds[0].count, 'node')} of {words.count(kinds[0].gpus, 'GPU')}"
            raise InputError(f"Allocation {spec.allocation} has {has}; ask for no more, or drop --local.")
        return packing.with_packed_request(spec, kinds)
    longest = scheduler.longest_time(spec) if "time" in spec.defaulted else None
    spec = with_defaults(spec, in_partition(kinds, spec.partition), longest)
    check_request(spec, kinds)
    return packing.with_packed_request(spec, kinds)
