"""One plain weights file from a run. The work is done by the job's own interpreter, which has torch."""

import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcjobs.errors import HpcjobsError, InputError
from hpcjobs.node.copying import files_below
from hpcjobs.runs import index
from hpcjobs.runs.checkpointing.checkpoints import checkpoint_at, list_checkpoints
from hpcjobs.runs.event_types import AttemptEnded, CheckpointSaved
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files.claims import Owner, Use, claim_on
from hpcjobs.schedulers.render import in_job_environment
from hpcjobs.spec.job import JobSpec

# By how much the clocks of a node and of the file system may differ.
CLOCK_SECONDS = 5


@dataclass(frozen=True)
class Exported:
    source: Path
    entries: int
    left_out: list[str]  # entries of the state dict that are neither tensors nor plain values
    frozen: int  # weights that training left as they were, and that the checkpoint does not hold
    passed_over: list[Path]  # newer checkpoints that were not whole
    not_the_last: str | None  # why these are not the weights that the run ends with


def export_weights(run: RunFolder, out: Path, best: bool) -> Exported:
    candidates = _candidates(run, best)
    # Someone else's commands are not for us to run, and a purge may have taken the run's own.
    is_ours = index.is_ours(run) and bool(run.check_format())
    spec = run.read_spec() if is_ours else JobSpec(run.id, "", "", "", "", sys.executable, 0, "local")
    out = Path(os.path.abspath(out))
    _check_target(run, out)
    draft = out.with_name(f".{os.urandom(4).hex()}-{out.name}")
    try:
        outcome = _convert(run, spec, is_ours, [draft, *candidates])
        if best and _candidates(run, best) != candidates:  # another run has taken the file's place meanwhile
            return export_weights(run, out, best)
        draft.replace(out)
    finally:
        draft.unlink(missing_ok=True)
    source = Path(outcome["source"])
    passed_over = candidates[: candidates.index(source)]
    not_the_last = _not_the_last(run, source, best)
    return Exported(source, outcome["entries"], outcome["left_out"], outcome["frozen"], passed_over, not_the_last)


def _convert(run: RunFolder, spec: JobSpec, is_ours: bool, paths: list[Path]) -> Any:
    arguments = [spec.python, "-m", "hpcjobs.training.checkpoints.plain_weights", *map(str, paths)]
    result = subprocess.run(
        in_job_environment(spec, arguments),
        cwd=run.path if is_ours else sys.prefix,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if result.returncode == -9:
        raise HpcjobsError("The export was killed, most likely for its memory; run it in a job, with srun.")
    if result.returncode != 0:
        reason = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise HpcjobsError(f"The job's environment cannot run the export here ({reason}); try it with srun.")
    outcome = json.loads(next(line for line in reversed(result.stdout.splitlines()) if line.startswith("{")))
    if "error" in outcome:
        raise HpcjobsError(f"Nothing was exported: {outcome['error'].rstrip('.')}.")
    return outcome


def _not_the_last(run: RunFolder, source: Path, best: bool) -> str | None:
    history = History.of(run)
    stands = f"is {history.ending[0].value} at" if history.ending else "has reached"
    if best:
        return None if history.completed else f"This is the best so far: the run {stands} step {history.step}."
    taken = checkpoint_at(source)
    if history.completed and taken and taken.final and taken.step >= history.step:
        return None
    of_step = f"of step {taken.step}" if taken else "of an earlier step"
    return f"These are the weights {of_step}, not the run's last: it {stands} step {history.step}."


def _candidates(run: RunFolder, best: bool) -> list[Path]:
    if best and run.best.exists():
        _check_written_by(run, run.best.resolve())
        return [run.best.resolve()]
    if best and run.best.is_symlink():
        raise HpcjobsError(f"The best checkpoint of {run.id}, {run.best.resolve()}, is gone; export without --best.")
    if not list_checkpoints(run) and History.of(run).all(CheckpointSaved):
        raise HpcjobsError(f"The checkpoints of {run.id} have been removed, so there is nothing to export.")
    if best:
        raise HpcjobsError(f"The script of {run.id} has ranked no checkpoint yet; export without --best.")
    if newest_first := [checkpoint.path(run) for checkpoint in reversed(list_checkpoints(run))]:
        return newest_first
    raise HpcjobsError(f"Run {run.id} has no checkpoint that hpcjobs saved, so there is nothing to export.")


def _check_written_by(run: RunFolder, best: Path) -> None:
    """The script's own checkpoint is outside the run folder, where others can replace it."""
    if best.is_relative_to(run.path.resolve()):
        return
    owner = Owner(run)
    # A run that was killed, or is of an earlier release, has noted no sizes and times.
    ended_at = max((event["time"] for event in owner.history.all(AttemptEnded)), default=math.inf)
    for path in map(str, files_below(best, follow_links=False)):
        claim = claim_on(run, path)
        is_anothers = claim is not None and claim.run != run
        is_newer = path not in owner.record.stamps and owner.ended and os.path.getmtime(path) > ended_at + CLOCK_SECONDS
        if is_anothers or is_newer or not owner.has_written(path, Use.RESULT):
            by = f"by run {claim.run.id}" if claim and is_anothers else "since the run wrote it"
            raise HpcjobsError(f"The best checkpoint of {run.id}, {path}, was replaced {by}; export without --best.")


def _check_target(run: RunFolder, out: Path) -> None:
    if out.is_dir():
        raise InputError(f"--out: {out} is a folder; name a file, like {out / 'weights.pt'}.")
    if not out.parent.is_dir():
        raise InputError(f"--out: the folder {out.parent} does not exist.")
    if any(out.resolve().is_relative_to(kept.resolve()) for kept in (run.checkpoints, run.best, run.final)):
        raise InputError(f"--out: {out} is among the run's checkpoints; name another file.")
