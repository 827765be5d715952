"""Slurm and this machine, behind the two small interfaces of `base.py`."""

from hpcjobs.schedulers.base import Scheduler


def scheduler_named(name: str) -> Scheduler:
    if name == "slurm":
        from hpcjobs.schedulers.slurm import Slurm

        return Slurm()
    from hpcjobs.schedulers.local import Local

    return Local()
