"""Slurm from inside a job."""

import contextlib
import math
import os
import re
import subprocess
import time
from collections.abc import Mapping, Sequence

from submitit.slurm.slurm import SlurmJobEnvironment

from hpcjobs.errors import SchedulerError
from hpcjobs.runs.history import Cause
from hpcjobs.schedulers.base import Fate
from hpcjobs.schedulers.slurm_commands import call, parse_duration, parse_fields
from hpcjobs.spec.job import JobSpec

DEFAULT_KILL_WAIT = 30


def read_fate(job: Mapping[str, str], restarts_at_start: int) -> Fate:
    """Tell preemption, the time limit, a dead node and a cancel apart; they all arrive as SIGTERM."""
    state, reason = job.get("JobState"), job.get("Reason")
    preempted = job.get("PreemptTime", "None") != "None" or state == "PREEMPTED"
    node_lost = state == "NODE_FAIL" or reason == "NodeDown"
    if state == "CANCELLED":
        return Fate(Cause.CANCELLED, ended=True)
    if int(job.get("Restarts", 0)) > restarts_at_start:
        return Fate(Cause.NODE_LOST if node_lost else Cause.PREEMPTED, requeued=True)
    if state in ("RUNNING", "SUSPENDED", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED"):
        return Fate(Cause.PREEMPTED if preempted else None)
    if state == "TIMEOUT" or reason == "TimeLimit":
        return Fate(Cause.TIME_LIMIT, ended=True)
    # COMPLETING hides whether a cancel came on top of these two. The next job can see, and checks.
    if node_lost or preempted:
        return Fate(Cause.NODE_LOST if node_lost else Cause.PREEMPTED, ended=True)
    return Fate(Cause.CANCELLED, ended=True)


class SlurmAllocation:
    has_queue = True

    def __init__(self, spec: JobSpec) -> None:
        environment = SlurmJobEnvironment()
        self.job_id = environment.raw_job_id
        self.hosts = list(environment.hostnames)
        self.ranks_per_node = spec.ranks_per_node
        self.rendezvous_host = self.hosts[0] + spec.host_suffix
        self.notices: list[str] = []
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
        self._ends_at = time.monotonic() + spec.time
        job = self._show_job() or {}
        self.can_requeue = job.get("Requeue", "1") != "0"
        self.warning_seconds: float | None = _warning_seconds(job.get("Partition"))

    def _show_job(self) -> dict[str, str] | None:
        try:
            job = parse_fields(call("scontrol", "show", "job", self.job_id, timeout=20))
        except SchedulerError:
            return None
        limit, used = parse_duration(job.get("TimeLimit", "")), parse_duration(job.get("RunTime", ""))
        if job.get("JobState") == "RUNNING" and used is not None:
            self._ends_at = math.inf if limit is None else time.monotonic() + limit - used
        return job

    def _srun(self, *arguments: str) -> list[str]:
        nodes = len(self.hosts)
        # Some versions do not pass the job's CPU count on to its steps.
        cpus = os.environ.get("SLURM_CPUS_PER_TASK")
        layout = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
        return ["srun", *layout, *([f"--cpus-per-task={cpus}"] if cpus else []), "--export=ALL", *arguments]

    def launch(self, command: Sequence[str], env: Mapping[str, str]) -> list[subprocess.Popen[bytes]]:
        srun = self._srun("--kill-on-bad-exit=1", "--wait=0", "--input=all", *command)
        return [subprocess.Popen(srun, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)]

    def seconds_left(self) -> float:
        return self._ends_at - time.monotonic()

    def fate(self, terminated: bool) -> Fate:
        job = self._show_job()
        if job is None:
            # With no answer to go by, leave it to a following job to find out what happened.
            return Fate(Cause.PREEMPTED, ended=True) if terminated else Fate()
        return read_fate(job, self._restarts)

    def nodes_answer(self) -> bool:
        try:
            return subprocess.run(self._srun("--overlap", "true"), stdin=subprocess.DEVNULL, timeout=30).returncode == 0
        except subprocess.TimeoutExpired:
            return False

    def requeue(self) -> bool:
        # A plain requeue would revive a job that was just cancelled. This form does not, but it
        # reports success even when it did nothing, so look at the result.
        with contextlib.suppress(SchedulerError):
            call("scontrol", "requeue", "Incomplete", self.job_id)
        return self.fate(terminated=False).requeued


def _warning_seconds(partition: str | None) -> float:
    try:
        kill_wait = re.search(r"^KillWait\s*= (\d+)", call("scontrol", "show", "config"), re.MULTILINE)
        grace = parse_fields(call("scontrol", "show", "partition", partition or "")).get("GraceTime", "0")
    except SchedulerError:
        return DEFAULT_KILL_WAIT
    return int(grace) + (int(kill_wait[1]) if kill_wait else DEFAULT_KILL_WAIT)
