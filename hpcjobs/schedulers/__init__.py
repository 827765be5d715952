"""Slurm and this machine, behind the two small interfaces of `base.py`."""

import os
import shutil

from hpcjobs.schedulers.base import Scheduler


def enclosing_job() -> str | None:
    """Return the Slurm job that this process runs in, or that `salloc` holds for it."""
    job_id = os.environ.get("SLURM_JOB_ID")
    return job_id if job_id and shutil.which("srun") else None


def has_slurm() -> bool:
    """Slurm's commands may be installed on a machine that belongs to no cluster."""
    if not shutil.which("sbatch"):
        return False
    from hpcjobs.schedulers.slurm import Slurm

    return Slurm().is_configured()


def scheduler_named(name: str) -> Scheduler:
    if name == "slurm":
        from hpcjobs.schedulers.slurm import Slurm

        return Slurm()
    from hpcjobs.schedulers.local import Local

    return Local()
