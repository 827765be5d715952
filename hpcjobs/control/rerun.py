"""A new run from an earlier one: with its code, settings, seed and arguments, and perhaps from its checkpoint."""

import dataclasses
import functools
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcjobs import files
from hpcjobs.control.plan import Plan, fitted_to_cluster, runs_to_wait_for
from hpcjobs.control.resharding import check_resumable
from hpcjobs.control.resuming import FIXED
from hpcjobs.control.submission import link_or_copy, share_records, snapshot_code
from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint, checkpoints_to_continue
from hpcjobs.runs.checkpointing.origin import Origin
from hpcjobs.runs.choices import Choice, chosen_value
from hpcjobs.runs.event_types import FitCalled, LoopUnmarked, Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.packed_code import PackedCode
from hpcjobs.runs.purging import lost_code
from hpcjobs.runs.script_files import separation
from hpcjobs.schedulers import enclosing_job, has_slurm, scheduler_named
from hpcjobs.schedulers.render import render
from hpcjobs.spec import places
from hpcjobs.spec.arguments import with_more
from hpcjobs.spec.job import JobSpec, with_folder_moved, with_texts_changed
from hpcjobs.spec.options import OPTIONS
from hpcjobs.spec.resolve import amended, with_own_folder
from hpcjobs.spec.settings import Settings, command_line_entries
from hpcjobs.spec.sources import sources_of
from hpcjobs.spec.yaml_file import Entry


def plan_rerun(
    earlier: RunFolder,
    flags: Mapping[str, str],
    assignments: Sequence[str],
    more_args: Sequence[str],
    *,
    continues: bool,
    current_code: bool,
    local: bool,
    after: Sequence[str] = (),
) -> Plan:
    old = earlier.read_spec()
    _check_source(earlier, old, current_code)
    entries = _changes(old, flags, assignments, continues)
    home = earlier.home if earlier.home != earlier.path else places.home(places.find_scratch())
    run = RunFolder.new(home, next((str(each.value) for each in entries if each.key == "name"), old.name))
    scheduler = "local" if local or not has_slurm() else old.scheduler
    moved = _with_own_paths(old, earlier, run)
    spec = dataclasses.replace(
        moved,
        args=with_more(moved.args, with_own_folder(more_args, str(run.path)), sources_of(old)),
        scheduler=scheduler,
        allocation=enclosing_job() if scheduler == "local" else None,
        after=[str(each.path) for text in after for each in runs_to_wait_for(text, scheduler)],
        group=None,
        position=0,
        at_once=None,
        pack=None,
        halving=None,
        rungs=None,
        swept={},
        from_run=str(earlier.path),
    )
    typed = Settings(values={"env": spec.env, "sbatch": spec.sbatch})
    typed.add(entries, Path.cwd())
    spec = amended(spec, typed, {"run_dir": str(run.path), "run_id": run.id, "cache": str(run.cache)})
    spec = fitted_to_cluster(spec, scheduler_named(scheduler))
    if continues:
        _checkpoints_of(earlier)
        check_resumable(earlier, old, spec)
    is_changed = (spec.args, spec.env) != (moved.args, moved.env)
    fill = functools.partial(_fill, run, spec, earlier, list(more_args), continues, current_code, is_changed)
    return Plan(run, spec, render(spec, run), is_private=not earlier.path.stat().st_mode & 0o040, fill=fill)


def _check_source(earlier: RunFolder, old: JobSpec, current_code: bool) -> None:
    if old.rehearsal or old.is_submitits:
        made_by = "`hpcjobs rehearse`" if old.rehearsal else "submitit"
        raise InputError(f"Run {earlier.id} was made by {made_by}, so --from cannot repeat it; submit its script.")
    if current_code and not Path(script := old.shell_file or old.script).is_file():
        raise InputError(f"The script {script} no longer exists; leave out --current-code.")
    if not current_code and lost_code(earlier):
        raise InputError(f"The code snapshot of {earlier.id} is gone, or part of it; add --current-code.")
    if not os.path.isdir(old.workdir):
        raise InputError(f"Run {earlier.id} ran in {old.workdir}, which is gone; create that folder again.")


def _changes(old: JobSpec, flags: Mapping[str, str], assignments: Sequence[str], continues: bool) -> list[Entry]:
    entries, params = command_line_entries(flags, assignments)
    for name in (*params, *(entry.key for entry in entries)):
        if name == "seed" and continues:
            raise InputError("--continue goes on with the run's own random streams; leave out the seed.")
        if name in old.params:
            raise InputError(f"The parameter {name} is already filled in; give the script's own argument after `--`.")
        if name in (*FIXED, "at_once", "pack") and name not in ("name", "seed"):
            raise InputError(f"--from cannot change a run's {name}; submit its script or job file instead.")
        if name not in OPTIONS:
            hint = did_you_mean(name, OPTIONS) or " The script's own arguments go after `--`."
            raise InputError(f"--set: {name!r} is not a setting.{hint}")
    return entries


def _with_own_paths(old: JobSpec, earlier: RunFolder, run: RunFolder) -> JobSpec:
    """`{{ run_dir }}` and `{{ run_id }}` were filled in. The new run must not write to the earlier one's folder."""
    # The id of another stage may begin with this one's.
    ids = sorted({earlier.id, *(each.id for each in earlier.members_of(earlier.id))}, key=len, reverse=True)
    pattern = re.compile(f"(?:{'|'.join(map(re.escape, ids))})(?![A-Za-z0-9])")
    old = with_folder_moved(old, str(earlier.path), str(run.path))
    return with_texts_changed(old, lambda text: pattern.sub(lambda m: run.id if m[0] == earlier.id else m[0], text))


def _checkpoints_of(earlier: RunFolder) -> list[Checkpoint]:
    if not (checkpoints := checkpoints_to_continue(earlier)):
        raise InputError(
            f"Run {earlier.id} has no checkpoint from which training can go on. Leave out --continue to train from "
            "the start."
        )
    return checkpoints


def _fill(
    run: RunFolder,
    spec: JobSpec,
    earlier: RunFolder,
    more_args: list[str],
    continues: bool,
    current_code: bool,
    is_changed: bool,
) -> None:
    if current_code:
        snapshot_code(run, spec)
    else:
        _copy_code(earlier, run)
    separation.redirect(run, "submit", separation.for_a_repeat(earlier))
    events = EventWriter(run, "user", generation=0)
    has_new_code = current_code and not _has_same_code(earlier, run)
    changes = [*([f"`{shlex.join(more_args)}`"] if more_args else []), *(["newer code"] if has_new_code else [])]
    with_changes = f", with {' and '.join(changes)}" if changes else ""
    if continues:
        origin = _take_checkpoints(earlier, run, spec, events, is_changed or has_new_code, has_new_code)
        events.write(Notice, text=f"It continues {earlier.id} from step {origin.step}{with_changes}.")
    else:
        events.write(Notice, text=f"It repeats {earlier.id}{with_changes}.")


def _frozen(run: RunFolder) -> list[str]:
    return list((files.read_json(run.code_record) or {}).get("files", []))


def _copy_code(earlier: RunFolder, run: RunFolder) -> None:
    """What the script has written beside its source is the earlier run's output, and is left out."""
    frozen = {earlier.code / name for name in _frozen(earlier)}
    kept = frozen | {folder for path in frozen for folder in path.parents}

    def outputs(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if not ((path := Path(folder, name)) in kept or path.is_symlink())]

    shutil.copytree(earlier.code, run.code, symlinks=True, ignore=outputs, copy_function=shutil.copy)
    # Links to the earlier run's files would be as near to a purge as those.
    if earlier.packed_code.exists():
        shutil.copy(earlier.packed_code, run.packed_code)
    share_records(earlier, run, "*", shutil.copy)


def _has_same_code(earlier: RunFolder, run: RunFolder) -> bool:
    names, then, now = _frozen(run), PackedCode(earlier), PackedCode(run)
    with ignoring(OSError):
        return names == _frozen(earlier) and all(then.content(name) == now.content(name) for name in names)
    return False


def _take_checkpoints(
    earlier: RunFolder, run: RunFolder, spec: JobSpec, events: EventWriter, is_changed: bool, has_new_code: bool
) -> Origin:
    """The new run gets links of its own, so the earlier one may go on, or be cleaned."""
    *finished, start = _checkpoints_of(earlier)
    files.make_folder(run.checkpoints)
    for checkpoint in (*finished, start):
        _link_tree(checkpoint.path(earlier), checkpoint.path(run))
    with ignoring(OSError):  # a completed run has none, and a live one may just have dropped one
        _link_tree(earlier.script_checkpoints, run.script_checkpoints)

    history, its_origin = History.of(earlier), Origin.of(earlier)
    version = history.code_version + (its_origin.code_version if its_origin else 0)
    inputs = {part: chosen_value(earlier, Choice.INPUTS, part, start.fit, version) for part in ("script", "schedule")}
    origin = Origin(earlier.id, start.fit, start.step, version + has_new_code, is_changed, inputs)
    origin.write(run)
    for fit, called in {each["fit"]: each for each in history.all(FitCalled) if each["code"] == version}.items():
        events.write(FitCalled, fit=fit, call=called["call"], code=version, loop=called.get("loop", ""))
    if unmarked := history.known_loops["unmarked"]:
        events.write(LoopUnmarked, functions=unmarked)

    # The result is no more exact than the steps that it starts from.
    for notice in history.all(Notice):
        if (inexact := notice.get("inexact", False)) or notice.get("unverified"):
            events.write(Notice, text=f"In {earlier.id}: {notice['text']}", inexact=inexact, unverified=not inexact)
    if history.exactness == "state" and spec.deterministic:
        Reason.EARLIER_NOT_DETERMINISTIC.record(events, run=earlier.id)
    if finished and is_changed:
        Reason.EARLIER_FITS_KEPT.record(events, fit=start.fit + 1, run=earlier.id)
    return origin


def _link_tree(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target, copy_function=link_or_copy)
    else:
        link_or_copy(source, target)
