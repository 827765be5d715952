"""A job with spare nodes outlives any of its nodes, even the supervisor's. A process on other nodes then ends it.

It is not the launcher that does so, as that may be in a container, without Slurm's commands or the job's environment.
"""

import sys
import time

from hpcjobs import files, package
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.lifecycle.takeover import end_unsupervised_job
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.schedulers.base import Allocation, JobPhase
from hpcjobs.schedulers.slurm import Slurm
from hpcjobs.schedulers.slurm_allocation import SlurmAllocation, this_allocation
from hpcjobs.supervisor.signals import Signals

LOOK_SECONDS = 2
# For launchers to begin writing their checkpoint. The one that does renews the mark until it is done.
SETTLE_SECONDS = 15
# Slurm is asked too, as there may be no launcher to notice.
ASK_SECONDS = 120


def start_watchdog(run: RunFolder, allocation: Allocation) -> None:
    """One more node than there are spares runs it, so that one of them is there for as long as the job goes on."""
    if allocation.spare_nodes and isinstance(allocation, SlurmAllocation):
        command = ["env", f"PYTHONPATH={package.python_path()}"]
        command += [sys.executable, "-m", "hpcjobs.supervisor", str(run.path), "--watchdog"]
        for host in allocation.hosts[1:][-allocation.spare_nodes - 1 :]:
            with ignoring(OSError):
                allocation.run_beside(command, host)


def watch_over(run: RunFolder, signals: Signals) -> int:
    job_id, key = this_allocation()
    scheduler = Slurm()
    mark, changed_at, asked_at = None, 0.0, time.monotonic()
    next_look = 0.0
    while True:
        time.sleep(0.1)
        if (now := time.monotonic()) < next_look and not signals.terminated:
            continue
        next_look = now + LOOK_SECONDS
        with ignoring(HpcjobsError, OSError):
            if signals.terminated:
                signals.terminated = False
                job = scheduler.jobs([(run, job_id)]).get((run, job_id))
                if job is None or job.phase is not JobPhase.RUNNING:
                    return 0
            if (latest := files.read_json(run.supervisor_lost(key))) != mark:
                mark, changed_at = latest, now
            if now - changed_at < SETTLE_SECONDS:
                continue
            is_lost = False
            if mark:
                changed_at = now
                is_lost = mark["host"] not in History.of(run).given_up_in(key)
                if not is_lost:
                    files.remove(run.supervisor_lost(key))
            elif now - asked_at > ASK_SECONDS:
                asked_at = now
                is_lost = scheduler.has_lost_first_node(job_id)
            # This node may have been cut off until the job was requeued, or went on without it.
            if is_lost and scheduler.is_running(key):
                end_unsupervised_job(run, job_id)
