"""This machine as a scheduler: a job is a detached process, and its id is that process's."""

import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

import psutil

from hpcjobs import files, package
from hpcjobs.debug import ignoring
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Cause
from hpcjobs.schedulers import enclosing_job
from hpcjobs.schedulers.base import Allocation, Job, JobPhase, JobState, Process, Sharing
from hpcjobs.schedulers.slurm_commands import call, parse_allocated
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.resources import NodeKind

# The first shell returns at once, so the job is nobody's child. The second names the log by its own id.
# A held job is a stopped process.
_DETACH = """bash -c '[ -z "$3" ] || kill -STOP $$; exec bash "$0" >>"$1$$$2" 2>&1' "$@" >/dev/null 2>&1 & echo $!"""


class Local:
    """The `Scheduler` for this machine: a job is a detached process."""

    def cluster_name(self, ask: bool = True, remember: bool = True) -> str | None:
        return socket.gethostname()

    def node_kinds(self) -> list[NodeKind]:
        if job_id := enclosing_job():
            return [parse_allocated(call("scontrol", "show", "job", job_id))]
        return [NodeKind(cpus=os.cpu_count() or 1, mem=0, gpus=1)] if _has_gpu_driver() else []

    def submit(
        self,
        run: RunFolder,
        after: str | None = None,
        held: bool = False,
        options: Mapping[str, str] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> str:
        log_start, _, log_end = str(run.job_log("\0")).partition("\0")
        pid = subprocess.check_output(
            ["bash", "-c", _DETACH, "bash", str(run.batch_script), log_start, log_end, "held" if held else ""],
            stdin=subprocess.DEVNULL,
            env=package.for_another_job(environment or os.environ),
            start_new_session=True,
            umask=files.careful_umask(),
            text=True,
        ).strip()
        while held and psutil.Process(int(pid)).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
            time.sleep(0.002)
        return pid

    def release(self, job_ids: Sequence[str]) -> None:
        for job_id in job_ids:
            with ignoring(ProcessLookupError, PermissionError):
                os.kill(int(job_id), signal.SIGCONT)

    def jobs(self, wanted: Sequence[tuple[RunFolder, str]]) -> dict[tuple[RunFolder, str], Job]:
        return {(run, job_id): _job(job_id) for run, job_id in wanted if _serves(job_id, run)}

    def accounting(self, jobs: Sequence[tuple[RunFolder, str]]) -> list[dict[str, str]]:
        return []

    def jobs_in(self, runs: Sequence[RunFolder]) -> dict[str, tuple[RunFolder, Job]]:
        marks = {str(path): run for run in runs for path in (run.batch_script, run.path)}
        commands = {str(each.pid): each.info["cmdline"] or [""] for each in psutil.process_iter(["cmdline"])}
        ours = ((pid, words) for pid, words in commands.items() if words[0] == "bash" or "hpcjobs.supervisor" in words)
        return {pid: (marks[word], _job(pid)) for pid, words in ours for word in words if word in marks}

    def request_of(self, job_id: str) -> dict[str, str]:
        return {}

    def longest_time(self, spec: JobSpec) -> int | None:
        return None

    def has_lost_first_node(self, job_id: str) -> bool:
        return False

    def ask_to_cancel(self, job_id: str) -> None:
        with ignoring(ProcessLookupError):
            os.kill(int(job_id), signal.SIGUSR2)

    def cancel(self, *job_ids: str) -> None:
        for job_id in job_ids:
            with ignoring(ProcessLookupError):
                os.kill(int(job_id), signal.SIGKILL)

    def requeue(self, job_id: str) -> bool:
        return False

    def allocation(self, run: RunFolder, spec: JobSpec) -> Allocation:
        if spec.allocation and enclosing_job():
            from hpcjobs.schedulers.slurm_allocation import BorrowedAllocation

            return BorrowedAllocation(run, spec)
        return LocalAllocation(spec)


def _job(pid: str) -> Job:
    """A held job is a shell that has stopped itself."""
    with ignoring(psutil.Error):
        process = psutil.Process(int(pid))
        if process.status() == psutil.STATUS_STOPPED and process.cmdline()[:2] == ["bash", "-c"]:
            return Job(JobPhase.QUEUED, "HELD")
    return Job(JobPhase.RUNNING, "RUNNING")


def _serves(pid: str, run: RunFolder) -> bool:
    """Process ids are reused, so the command line must name the run too."""
    try:
        process = psutil.Process(int(pid))
        # The command line is empty for an instant during exec.
        command = process.cmdline()
        return any(run.id in word for word in command) or (not command and process.status() == "running")
    except psutil.Error:
        return False


def _has_gpu_driver() -> bool:
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))) or bool(shutil.which("nvidia-smi"))


def _count_gpus() -> int:
    if not _has_gpu_driver():
        return 0
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(count, capture_output=True, text=True).stdout.split()
    return int(answer[-1]) if answer else 0


class LocalAllocation:
    """The `Allocation` of a local run."""

    has_queue = False
    can_requeue = False
    needs_successor = prefers_successor = False
    spare_nodes = 0
    keepalive_seconds: int | None = None
    suspended_seconds = 0.0
    warning_seconds: float | None = None
    local_disk: str | None = None

    def __init__(self, spec: JobSpec) -> None:
        self.job_id = self.key = str(os.getpid())
        self.started_at, self.time_limit = time.time(), spec.time
        self.notices: list[str] = []
        nodes, self.ranks_per_node = spec.nodes, spec.ranks_per_node
        is_ours_to_divide = (
            spec.gpus and spec.device != "cpu" and not (spec.tasks_per_node or spec.command or spec.pack)
        )
        gpus = _count_gpus() if is_ours_to_divide else 0
        # The GPU tests run NCCL on one card, with each rank posing as a host.
        self._shares_gpu = "HPCJOBS_TEST_SHARE_GPU" in os.environ
        if gpus and not self._shares_gpu:
            # Ranks cannot share a GPU, and emulated nodes would all start from the first one.
            nodes, self.ranks_per_node = 1, min(gpus, spec.world_size)
            if gpus < spec.world_size:
                self.notices.append(f"This machine has {gpus} of the {spec.world_size} GPUs asked for; using those.")
        self.hosts = [socket.gethostname()] * nodes

    def address_of(self, host: str) -> str:
        return "127.0.0.1"

    def launch(self, command: Sequence[str], env: Mapping[str, str], srun_options: Sequence[str] = ()) -> list[Process]:
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        return [
            self._start(command, {**loopback, **env, "HPCJOBS_LOCAL_NODE": str(node), **self._as_own_host(node)})
            for node in range(len(self.hosts))
        ]

    def _start(self, command: Sequence[str], env: Mapping[str, str]) -> Process:
        return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ended_tasks(self, error_line: bytes) -> list[int]:
        return []

    def leave_out(self, host: str) -> None:
        pass

    def release(self, hosts: Sequence[str]) -> list[str]:
        return []

    def _as_own_host(self, node: int) -> dict[str, str]:
        return {"NCCL_HOSTID": f"node{node}", "NCCL_SOCKET_IFNAME": "lo"} if self._shares_gpu else {}

    def sharing(self) -> Sharing:
        return Sharing()

    def seconds_left(self) -> float:
        return math.inf

    def job_state(self, terminated: bool) -> JobState:
        return JobState(Cause.CANCELLED if terminated else None)

    def nodes_answer(self, hosts: Sequence[str]) -> bool:
        return True

    def requeue(self) -> bool:
        return False

    def forbid_requeue(self) -> None:
        pass
