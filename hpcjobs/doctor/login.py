"""What can be checked without a job."""

import importlib.metadata
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from hpcjobs import files, versions, words
from hpcjobs.control.plan import Plan
from hpcjobs.doctor import Check, judged
from hpcjobs.errors import SchedulerError
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.slurm_commands import call
from hpcjobs.spec import places

_COMMANDS = ("sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo")
_LOW_SPACE = 5 << 30


def check_slurm() -> Iterator[Check]:
    missing = [name for name in _COMMANDS if not shutil.which(name)]
    if missing:
        fix = "Run this on a login node, or load Slurm's module. `hpcjobs doctor --local` checks this machine alone."
        yield Check("slurm", "fail", f"{', '.join(missing)} not found", fix)
        return
    slurm = scheduler_named("slurm")
    try:
        slurm.node_kinds()
        yield Check("slurm", "ok", f"{call('sinfo', '--version').strip()}, cluster {slurm.cluster_name()}")
    except SchedulerError as error:
        yield Check(
            "slurm", "fail", f"the controller does not answer: {error}", "See `scontrol ping`; tell the help desk."
        )
        return
    try:
        call("sacct", "-nX", "-oJobID", "-Snow", timeout=20)
        yield Check("accounting", "ok", "sacct answers")
    except SchedulerError as error:
        yield Check("accounting", "warn", str(error), "Runs work without it, but `why` cannot tell who cancelled one.")


def _check_versions() -> Iterator[Check]:
    for name, version in versions.installed(versions.LIBRARIES).items():
        if text := versions.refusal(name, version) or versions.caution(name, version):
            library = versions.LIBRARIES[name]
            tested = f"{versions.dotted(library.oldest)} to {versions.dotted(library.newest)}"
            yield Check(name, "warn", text, f"If your scripts use it, prefer a version from {tested}.")


def check_login_node(planned: Plan) -> Iterator[Check]:
    spec, home = planned.spec, planned.run.home
    if spec.scheduler == "slurm":
        yield judged(
            "profile", spec.site, spec.site or "none for this cluster", "`hpcjobs init --site` writes one.", "warn"
        )
    if spec.python == sys.executable and not spec.container:
        try:
            found = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "lightning"))
            yield Check("packages", "ok", found)
            yield from _check_versions()
        except importlib.metadata.PackageNotFoundError as error:
            yield Check("packages", "fail", f"{error.name} is not installed", f"pip install {error.name}")
    for name, folder in (("run folder", home), ("run index", places.index_folder())):
        try:
            files.write_text(trial := files.temporary_beside(folder / "trial"), "")
            trial.unlink()
        except OSError as error:
            yield Check(name, "fail", f"cannot write to {folder}: {error.strerror}", "Set `scratch` or HPCJOBS_HOME.")
            return
    free = shutil.disk_usage(home).free
    in_home = spec.scheduler == "slurm" and home.is_relative_to(Path.home()) and "HPCJOBS_HOME" not in os.environ
    fix = "Checkpoints need a large disk: set `scratch` in your site profile."
    yield judged("run folder", free > _LOW_SPACE and not in_home, f"{home}, {words.size(free)} free", fix, "warn")
