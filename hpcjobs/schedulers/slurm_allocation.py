"""Slurm from inside a job."""

import math
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence

from hpcjobs.debug import ignoring
from hpcjobs.errors import SchedulerError
from hpcjobs.node.protocol import ONLY_TASKS_SIGNALLED
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Cause
from hpcjobs.schedulers.base import JobState, Sharing
from hpcjobs.schedulers.slurm_commands import (
    call,
    host_names,
    parse_allocated,
    parse_duration,
    parse_ended_tasks,
    parse_fields,
    parse_requeue_delay,
)
from hpcjobs.spec.job import JobSpec

DEFAULT_KILL_WAIT = 30
KEEPALIVE_SECONDS, SHORTEST_KEEPALIVE = 20, 6
# A shorter delay is worth less than keeping the job's id.
LONG_REQUEUE_DELAY = 30
# With these, a step goes on when one of its tasks or nodes dies. Unless the variable is set, as it is for
# `srun --pty`, srun also ends the step when its connection to one node fails.
_OUTLIVE_A_NODE, _OUTLIVE_A_CONNECTION = ("--no-kill", "--kill-on-bad-exit=0", "--wait=0"), {"SLURM_PTY_PORT": "0"}
# Under OOMKillStep, a rank that runs out of memory would end every launcher. Before 24.11, srun rejects the option.
_STEP_VARIABLES = {**_OUTLIVE_A_CONNECTION, "SLURM_OOM_KILL_STEP": "0"}
_OF_A_STEP = (
    *("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_GPU_BIND", "SLURM_TRES_", "SLURM_GPUS", "SLURM_GRES", "SLURM_PTY"),
    *("SLURM_CPUS_PER_", "SLURM_NTASKS_PER_", "SLURM_DISTRIBUTION", "SRUN_"),
)
_SIGNALS_CHILDREN = r"(?i)SignalChildrenProcesses\s*= *yes"
_ENDED_DUE_TO = re.compile(rb"\*\*\* (?:JOB|STEP) .* DUE TO (JOB REQUEUE|NODE FAILURE)")
_BY_LOG = {b"JOB REQUEUE": Cause.REQUEUED, b"NODE FAILURE": Cause.NODE_LOST}


def this_allocation() -> tuple[str, str]:
    """Return the job's id, and the key of its present allocation."""
    job_id = os.environ["SLURM_JOB_ID"]
    return job_id, f"{job_id}-{os.environ.get('SLURM_RESTART_COUNT') or 0}"


def _is_being_preempted(job: Mapping[str, str]) -> bool:
    """PreemptTime outlives a suspension, and in some versions a requeue. Times of one length sort as text."""
    preempted, suspended, started = (job.get(f"{name}Time", "") for name in ("Preempt", "Suspend", "Start"))
    is_old = (suspended[:1].isdecimal() and suspended >= preempted) or (started[:1].isdecimal() and started > preempted)
    return preempted[:1].isdecimal() and not is_old


def read_job_state(job: Mapping[str, str], restarts_at_start: int) -> JobState:
    """Tell preemption, the time limit, a dead node and a cancel apart; they all arrive as SIGTERM."""
    state, reason = job.get("JobState"), job.get("Reason")
    preempted = _is_being_preempted(job) or state == "PREEMPTED"
    node_lost = state == "NODE_FAIL" or reason == "NodeDown"
    if state == "CANCELLED":
        return JobState(Cause.CANCELLED, ended=True)
    if int(job.get("Restarts", 0)) > restarts_at_start:
        return JobState(Cause.NODE_LOST if node_lost else Cause.PREEMPTED, requeued=True)
    if state in ("RUNNING", "SUSPENDED", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED"):
        return JobState(Cause.PREEMPTED if preempted else None)
    if state == "TIMEOUT" or reason == "TimeLimit":
        return JobState(Cause.TIME_LIMIT, ended=True)
    # COMPLETING hides whether a cancel came on top of these two. The next job can see, and checks.
    if node_lost or preempted:
        return JobState(Cause.NODE_LOST if node_lost else Cause.PREEMPTED, ended=True)
    return JobState(Cause.CANCELLED, ended=True)


class SlurmAllocation:
    """The `Allocation` as a Slurm job sees it from inside."""

    has_queue = True

    def __init__(self, run: RunFolder, spec: JobSpec) -> None:
        self.job_id, self.key = this_allocation()
        self._slurm_job, self._host_suffix = self.job_id, spec.host_suffix
        self._log = run.job_log(self.job_id)
        self._log_start = self._log.stat().st_size if self._log.exists() else 0
        self.suspended_seconds = 0.0
        self._began: float | None = None  # on the monotonic clock
        self._cpus = os.environ.get("SLURM_CPUS_PER_TASK")
        if spec.task_per_gpu and self._cpus and self.has_queue:  # the launcher gets what all of a node's tasks would
            self._cpus = str(int(self._cpus) * spec.ranks_per_node)
            os.environ.pop("SLURM_TRES_PER_TASK", None)
            os.environ["SLURM_CPUS_PER_TASK"] = self._cpus
        self._step_options: list[str] = []
        if spec.command:  # its shell starts steps of its own, and its ranks get the cores that those have
            self._cpus, self._step_options = None, ["--overlap", "--cpu-bind=none"]
            for name in ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK"):
                os.environ.pop(name, None)
        # Asked for in any way but --gres, GPUs may not pass from the job to its steps.
        if os.environ.get("SLURM_GPUS_PER_NODE"):
            self._step_options.append(f"--gpus-per-node={os.environ['SLURM_GPUS_PER_NODE']}")
        self.ranks_per_node = spec.ranks_per_node
        self.notices: list[str] = []
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
        self._ends_at, self._was_preempted = time.monotonic() + spec.time, False
        job = self._show_job() or {}
        # After ssh to a job's node, only the job's id is in the environment.
        self.hosts = host_names(os.environ.get("SLURM_JOB_NODELIST") or job["NodeList"])[: spec.allocated_nodes]
        self.spare_nodes, self._has_left_out = max(len(self.hosts) - spec.nodes, 0), False
        self.can_requeue = job.get("Requeue", "1") != "0"
        self.started_at = time.time() - (parse_duration(job.get("RunTime", "")) or 0)
        config, partition = _show("config"), parse_fields(_show("partition", job.get("Partition", "")))
        kill_wait = re.search(r"^KillWait\s*= (\d+)", config, re.MULTILINE)
        grace, mode = int(partition.get("GraceTime", 0)), partition.get("PreemptMode", "")
        if "preempt/qos" in config:
            grace, mode = _preemption_of_qos(job.get("QOS", ""), config)
        # A job that has lost a node is not requeued; see `release`.
        self.needs_successor = not self.can_requeue or "cancel" in mode.lower() or self.spare_nodes > 0
        self.time_limit = parse_duration(job.get("TimeLimit", "")) or spec.time
        is_shortened = job.get("TimeMin", "N/A") != "N/A" and self.time_limit < spec.time
        # Each new job would mail its failure, or wait for its own beginning.
        repeats = spec.mail or spec.sbatch.keys() & {"mail-type", "begin", "hold"}
        is_sooner = spec.prefer_successor and not repeats and parse_requeue_delay(config) >= LONG_REQUEUE_DELAY
        # A limit that Slurm has shortened stays so through a requeue.
        self.prefers_successor = self.has_queue and (is_sooner or is_shortened)
        self.warning_seconds: float | None = grace + (int(kill_wait[1]) if kill_wait else DEFAULT_KILL_WAIT)
        # We must notice a dead node before Slurm does, to save before it ends the job.
        slurms = re.search(r"^SlurmdTimeout\s*= ([1-9]\d*)", config, re.MULTILINE)
        seconds = min(KEEPALIVE_SECONDS, max(int(slurms[1]) // 2, SHORTEST_KEEPALIVE)) if slurms else KEEPALIVE_SECONDS
        self.keepalive_seconds = seconds if self.has_queue and self.hosts[1:] else None
        local_disk = re.search(r"^TmpFS\s*= (/.*)", config, re.MULTILINE)
        self._signals_only_tasks = "proctrack/cgroup" in config and not re.search(_SIGNALS_CHILDREN, config)
        self.local_disk = local_disk[1].strip() if local_disk and local_disk[1].strip() != "/tmp" else None

    def _show_job(self) -> dict[str, str] | None:
        try:
            job = parse_fields(call("scontrol", "show", "job", self._slurm_job, timeout=20))
        except SchedulerError:
            return None
        if "ResizeTime" in job and self._began:
            self.can_requeue = False
        limit, used = parse_duration(job.get("TimeLimit", "")), parse_duration(job.get("RunTime", ""))
        if job.get("JobState") == "RUNNING" and used is not None:
            self._ends_at = math.inf if limit is None else time.monotonic() + limit - used
            # RunTime leaves out the time for which the job was suspended.
            self._began = self._began or time.monotonic() - used
            if job.get("SuspendTime", "None") != "None":
                self.suspended_seconds = max(time.monotonic() - used - self._began, self.suspended_seconds)
        return job

    def address_of(self, host: str) -> str:
        return host + self._host_suffix

    def _srun(self, hosts: Sequence[str], *arguments: str) -> list[str]:
        nodes = len(hosts)
        # Some versions do not pass the job's CPU count on to its steps.
        cpus = [f"--cpus-per-task={self._cpus}"] if self._cpus else []
        # From 26.05, any other distribution may order the tasks by topology, and task 0 must be on the first host.
        layout = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--distribution=cyclic"]
        if self._has_left_out or hosts != self.hosts or not self.has_queue:
            # A step that touches a dead node keeps its resources until Slurm notices.
            layout += [f"--nodelist={','.join(hosts)}", "--overlap"]
        return ["srun", *layout, *cpus, *self._step_options, "--export=ALL", *arguments]

    def launch(
        self, command: Sequence[str], env: Mapping[str, str], srun_options: Sequence[str] = ()
    ) -> list[subprocess.Popen[bytes]]:
        srun = self._srun(self.hosts, *_OUTLIVE_A_NODE, "--input=all", *srun_options, *command)
        env = {**env, ONLY_TASKS_SIGNALLED: "1" if self._signals_only_tasks else ""}
        pipe = subprocess.PIPE
        return [subprocess.Popen(srun, env={**env, **_STEP_VARIABLES}, stdin=pipe, stdout=pipe, stderr=pipe)]

    def ended_tasks(self, error_line: bytes) -> list[int]:
        return parse_ended_tasks(error_line)

    def run_beside(self, command: Sequence[str], host: str) -> None:
        """Start `command` on that node, to run until the job ends."""
        srun, nothing = self._srun([host], *_OUTLIVE_A_NODE, "--overlap", *command), subprocess.DEVNULL
        subprocess.Popen(srun, env=os.environ | _STEP_VARIABLES, stdin=nothing, stdout=nothing, stderr=nothing)

    def leave_out(self, host: str) -> None:
        self.hosts, self._has_left_out = [each for each in self.hosts if each != host], True

    def release(self, hosts: Sequence[str]) -> list[str]:
        """srun ends our step if a dead node of the job comes back, and the job cannot end until it does.

        A job that has shrunk is not requeued, as Slurm would go on billing it for its smaller size.
        """
        released = []
        self.can_requeue = False
        self.forbid_requeue()
        with ignoring(SchedulerError, OSError):
            job = self._show_job() or {}
            has = host_names(job["NodeList"]) if job.get("JobState") == "RUNNING" else []
            released = [host for host in hosts if has and host not in has]
            kept = [host for host in has if host not in hosts or host == job.get("BatchHost")]
            if kept != has:
                with tempfile.TemporaryDirectory() as folder:  # scontrol leaves scripts there
                    change = (f"JobId={self.job_id}", f"NodeList={','.join(kept)}")
                    call("scontrol", "update", *change, timeout=20, folder=folder)
                released = [host for host in hosts if host not in kept]
        return released

    def sharing(self) -> Sharing:
        return Sharing()

    def seconds_left(self) -> float:
        return self._ends_at - time.monotonic()

    def job_state(self, terminated: bool) -> JobState:
        job = self._show_job()
        if job is None:
            # With no answer to go by, leave it to a following job to find out what happened.
            return JobState(Cause.PREEMPTED if terminated else None, ended=terminated, answered=False)
        job_state = read_job_state(job, self._restarts)
        self._was_preempted |= job_state.cause is Cause.PREEMPTED
        if job_state.requeued and job_state.cause is Cause.PREEMPTED:
            return JobState(self._cause_in_log() or Cause.PREEMPTED, requeued=True)
        return job_state

    def _cause_in_log(self) -> Cause | None:
        """The controller shows a dead node, `scontrol requeue` and a preemption alike. The log does not."""
        with ignoring(OSError), self._log.open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - (1 << 20)))
            if found := _ENDED_DUE_TO.search(log.read()):
                return _BY_LOG[found[1]]
        return None

    def nodes_answer(self, hosts: Sequence[str]) -> bool:
        try:
            srun = self._srun(hosts, "--overlap", "true")
            return subprocess.run(srun, stdin=subprocess.DEVNULL, timeout=30).returncode == 0
        except subprocess.TimeoutExpired:
            return False

    def requeue(self) -> bool:
        # A plain requeue would revive a job that was just cancelled. This form does not, but it
        # reports success even when it did nothing, so look at the result.
        with ignoring(SchedulerError):
            call("scontrol", "requeue", "Incomplete", self.job_id)
        return self.job_state(terminated=False).requeued

    def forbid_requeue(self) -> None:
        # Slurm 24.05 to 25.x requeues a job that was once preempted with a grace time, whenever it exits.
        if (self._restarts or self._has_left_out or self._was_preempted) and self.has_queue:
            with ignoring(SchedulerError):
                call("scontrol", "update", f"JobId={self.job_id}", "Requeue=0", timeout=20)


class BorrowedAllocation(SlurmAllocation):
    """The user's own interactive job. We start steps in it, and never requeue or end it."""

    has_queue = False

    def __init__(self, run: RunFolder, spec: JobSpec) -> None:
        super().__init__(run, spec)
        self.needs_successor = False
        self.job_id, self.started_at, self.can_requeue = str(os.getpid()), time.time(), False
        # What `srun --pty bash` set for its own step would shape ours.
        for name in [name for name in os.environ if name.startswith(_OF_A_STEP)]:
            del os.environ[name]
        allocated = parse_allocated(_show("job", self._slurm_job))
        # Unlike the job's totals, this leaves out threads that steps may not use, and shows uneven nodes.
        usable = re.findall(r"(?:^|,)([0-9]+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        self._cpus = str(min(map(int, usable), default=allocated.cpus))
        # A step that names no GPUs would get the job's share for one task.
        self._step_options = [f"--gpus-per-node={allocated.gpus}"] if allocated.gpus else []
        self._step_options += ["--overlap"] if spec.command else []

    def job_state(self, terminated: bool) -> JobState:
        is_ending = terminated or super().job_state(terminated).cause or self.seconds_left() < 30
        return JobState(Cause.CANCELLED if is_ending else None)

    def requeue(self) -> bool:
        return False


def _show(*what: str) -> str:
    try:
        return call("scontrol", "show", *what)
    except SchedulerError:
        return ""


def _preemption_of_qos(name: str, config: str) -> tuple[int, str]:
    """Return its grace time and its PreemptMode."""
    grace = mode = ""
    with ignoring(SchedulerError):
        row = call("sacctmgr", "-nP", "show", "qos", name, "format=GraceTime,PreemptMode", timeout=10)
        grace, _, mode = row.strip().partition("|")
    of_cluster = re.search(r"^PreemptMode\s*= (.*)", config, re.MULTILINE)
    return parse_duration(grace) or 0, of_cluster[1] if of_cluster and mode in ("", "cluster") else mode
