"""Slurm from the login node."""

import functools
import os
import re
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hpcjobs import files, words
from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError, QueueFull, SchedulerError
from hpcjobs.runs.events import read_events
from hpcjobs.runs.folder import RunFolder
from hpcjobs.schedulers import slurm_limits
from hpcjobs.schedulers.base import Allocation, Job, JobPhase
from hpcjobs.schedulers.slurm_commands import (
    SINFO_FORMAT,
    CommandFailed,
    call,
    call_for_both,
    host_names,
    parse_fields,
    parse_node_kinds,
    parse_request,
)
from hpcjobs.spec import places
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.resources import NodeKind
from hpcjobs.spec.values import format_walltime

_CONFIG_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_CLUSTER_NAME = re.compile(r"^\s*ClusterName\s*=\s*([\w.-]+)", re.MULTILINE | re.IGNORECASE)
_ACCOUNTED = (
    *("JobIDRaw", "State", "ExitCode", "Submit", "Start", "End", "ElapsedRaw", "Timelimit", "Partition"),
    *("Account", "QOS", "NodeList", "AllocTRES", "MaxRSS", "WorkDir"),
)
# Linux takes no argument that could name many more.
_MOST_JOBS = 10_000
_QUEUE_FULL = re.compile(r"(Max|Grp)Submit|temporarily (unable|unavailable)|MaxJobCount", re.IGNORECASE)
_SLOW_SUBMIT_SECONDS = 10
_JOB_ID = re.compile(r"^(\d+)(?:;\S+)?\s*$", re.MULTILINE)
# A state that is not listed counts as running: to call a live job dead could start its run twice.
# REVOKED is such a state: in a federation, a sibling cluster runs the job.
_PHASES = {
    **dict.fromkeys(("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED"), JobPhase.QUEUED),
    **dict.fromkeys(("RESV_DEL_HOLD", "SPECIAL_EXIT", "EXPEDITING"), JobPhase.QUEUED),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), JobPhase.ENDING),
    **dict.fromkeys(("COMPLETED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"), JobPhase.OVER),
    **dict.fromkeys(("OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"), JobPhase.OVER),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), JobPhase.SUSPENDED),
    "CANCELLED": JobPhase.CANCELLED,
}


def parse_jobs(text: str) -> dict[tuple[str, str], Job]:
    """Parse `id|state|reason|start|working folder` lines, keyed by run id and job id.

    Slurm reuses job ids, so a job is a run's only if it also works in that run's folder.
    """
    jobs = {}
    for line in text.split("\n"):
        if match := re.fullmatch(r"\s*([0-9]+)\|([A-Z_]+)[^|]*\|([^|]*)\|(?:([0-9]{1,11})|[^|]*)\|(.*)", line):
            reason = "" if match[3] == "None" else match[3]
            job = Job(_PHASES.get(match[2], JobPhase.RUNNING), match[2], reason, (match[4] and float(match[4])) or None)
            jobs[os.path.basename(match[5]), match[1]] = job
    return jobs


def parse_accounting(text: str, wanted: Collection[tuple[str, str]]) -> list[dict[str, str]]:
    """Return the rows of the wanted pairs of run id and job id. A job's steps follow it, and name no folder."""
    rows, is_ours = [], False
    for line in text.split("\n"):
        row = dict(zip(_ACCOUNTED, line.split("|", len(_ACCOUNTED) - 1), strict=False))
        if "WorkDir" in row and "." not in row["JobIDRaw"]:
            is_ours = (os.path.basename(row["WorkDir"]), row["JobIDRaw"]) in wanted
        if "WorkDir" in row and is_ours:
            rows.append(row)
    return rows


def _sacct(job_ids: Sequence[str], *options: str) -> str:
    try:
        jobs = f"--jobs={','.join(job_ids[-_MOST_JOBS:])}"
        return call("sacct", "-nP", "-S1971-01-01", jobs, *options, timeout=20) if job_ids else ""
    except CommandFailed:
        return ""  # many sites have no accounting


def _sbatch(*arguments: str, environment: Mapping[str, str] | None) -> str:
    """sbatch keeps trying for two minutes when the cluster's queue is full."""
    text = "Slurm has yet to take the job; its queue may be full, or its controller busy. Still waiting."
    timer = threading.Timer(_SLOW_SUBMIT_SECONDS, lambda: print(f"hpcjobs: {text}", file=sys.stderr))
    timer.start()
    try:
        answer, messages = call_for_both("sbatch", "--parsable", *arguments, timeout=180, environment=environment)
    finally:
        timer.cancel()
    for line in (*messages, *_JOB_ID.sub("", answer).splitlines()):
        _pass_on(line.strip())
    return answer


@functools.cache  # once for all the runs of a sweep
def _pass_on(line: str) -> None:
    """What a site says at submit may be that it has cut the time limit, or what the job costs."""
    if re.search(r"\w", line):
        with ignoring(OSError):
            print(f"Slurm says: {words.plain(line)}", file=sys.stderr)


class Slurm:
    """The `Scheduler` for Slurm, through its commands."""

    def cluster_name(self, ask: bool = True, remember: bool = True) -> str | None:
        remembered = places.index_folder().parent / "clusters" / os.uname().nodename
        for path in filter(None, [os.environ.get("SLURM_CONF"), *_CONFIG_FILES, remembered]):
            with ignoring(OSError):
                if found := _CLUSTER_NAME.search(Path(path).read_text(errors="replace")):
                    return found[1].lower()
        with ignoring(SchedulerError):
            if ask and (found := _CLUSTER_NAME.search(call("scontrol", "show", "config"))):
                if remember:
                    with ignoring(OSError):
                        files.write_text(remembered, found[0])
                return found[1].lower()
        return None

    def is_configured(self) -> bool:
        """Return whether a cluster is set up here, whether or not its controller answers."""
        if os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER") or self.cluster_name(ask=False):
            return True
        try:
            call("scontrol", "ping")
        except CommandFailed as error:
            # With no file, Slurm's commands look for a controller in the DNS. They say this only if it names none.
            return "DNS SRV lookup failed" not in error.message
        return True

    @functools.cached_property
    def _node_kinds(self) -> list[NodeKind]:
        summary, nodes = call("sinfo", "--all", "--exact", "-h", "-o", SINFO_FORMAT), ""
        with ignoring(SchedulerError):  # most nodes reserve nothing, so sinfo's figures are the best guess
            nodes = summary and call("scontrol", "--all", "--oneliner", "show", "node", timeout=20)
        return parse_node_kinds(summary, nodes)

    def node_kinds(self) -> list[NodeKind]:
        return self._node_kinds

    def submit(
        self,
        run: RunFolder,
        after: str | None = None,
        held: bool = False,
        options: Mapping[str, str] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> str:
        if (named := os.environ.get("SLURM_CLUSTERS")) and named.lower() != self.cluster_name():
            raise InputError(
                f"$SLURM_CLUSTERS is {named}, but hpcjobs submits to this cluster alone; log in there, or unset it."
            )
        flags = [*([f"--dependency=afterany:{after}"] if after else []), *(["--hold"] if held else [])]
        flags += [f"--{name}={value}" for name, value in (options or {}).items()]
        try:
            answer = _sbatch(*flags, str(run.batch_script), environment=environment)
        except CommandFailed as error:
            if _QUEUE_FULL.search(error.message):
                raise QueueFull(
                    f"Slurm takes no more jobs just now ({error.message.rstrip('.')}). Wait for some to end; "
                    "`sacctmgr show qos` and `sacctmgr show associations` list the limits."
                ) from None
            if not error.unanswered:
                advice = self._advice(run.read_spec(), error.message)
                raise InputError(f"Slurm rejected the request: {error.message.rstrip('.')}. {advice}") from None
            # A request that timed out may have been taken all the same.
            if taken := self._await_job_of(run):
                return taken
            raise
        # Sites' wrappers print their own lines around the answer.
        ids = _JOB_ID.findall(answer)
        if not ids:
            raise SchedulerError(f"sbatch answered {answer!r} instead of a job id; check `squeue --me`.")
        return str(ids[-1])

    def _advice(self, spec: JobSpec, refusal: str) -> str:
        if (longest := self.longest_time(spec)) and spec.time > longest:
            return (
                f"Its QOS or account allows {format_walltime(longest)}; ask for that --time, and the run takes as "
                "many turns as it needs."
            )
        if "task" in refusal.lower() and not spec.task_per_gpu:
            return "If the site demands a task for each GPU, add --set task_per_gpu=true, or put that in its profile."
        return "Compare it (--dry-run prints it) with what `sinfo` offers, and `sacctmgr show qos` allows."

    def longest_time(self, spec: JobSpec) -> int | None:
        return slurm_limits.longest_time(self.cluster_name(ask=False), spec.account, spec.qos)

    def request_of(self, job_id: str) -> dict[str, str]:
        with ignoring(SchedulerError):
            request = parse_request(call("scontrol", "show", "job", job_id, timeout=5))
            name = request.get("reservation")
            # Slurm puts a job into such a reservation unasked.
            is_magnetic = name and "MAGNETIC" in call("scontrol", "show", "reservation", name, timeout=5)
            return {**request, "reservation": ""} if is_magnetic else request
        return {}

    def _await_job_of(self, run: RunFolder) -> str | None:
        """A busy controller may get to the request only after it has answered later ones."""
        known = {event["job_id"] for event in read_events(run) if "job_id" in event}
        for pause in (0, 1, 2, 4):
            time.sleep(pause)
            with ignoring(SchedulerError):
                if new := [job_id for run_id, job_id in self._queue() if run_id == run.id and job_id not in known]:
                    return new[0]
        return None

    def release(self, job_ids: Sequence[str]) -> None:
        try:
            call("scontrol", "release", ",".join(job_ids))
        except CommandFailed as error:
            # Some have been cancelled, or started by another release. Slurm releases the rest all the same.
            if not re.search("already finished|no longer pending|invalid job id", error.message, re.IGNORECASE):
                raise

    def jobs(self, wanted: Sequence[tuple[RunFolder, str]]) -> dict[tuple[RunFolder, str], Job]:
        known = self._queue() if wanted else {}
        forgotten = [job_id for run, job_id in wanted if (run.id, job_id) not in known]
        if forgotten:
            known = self._accounted(forgotten) | known
        return {(run, job_id): known[run.id, job_id] for run, job_id in wanted if (run.id, job_id) in known}

    def jobs_in(self, runs: Sequence[RunFolder]) -> dict[str, tuple[RunFolder, Job]]:
        by_id, queue = {run.id: run for run in runs}, self._queue().items()
        return {job_id: (by_id[run_id], job) for (run_id, job_id), job in queue if run_id in by_id and job.alive}

    def _queue(self) -> dict[tuple[str, str], Job]:
        return parse_jobs(
            call("squeue", "--all", "-h", f"--user={os.getuid()}", "-tall", "-o%i|%T|%r|%S|%Z", timeout=20)
        )

    def _accounted(self, job_ids: list[str]) -> dict[tuple[str, str], Job]:
        jobs = parse_jobs(_sacct(job_ids, "-X", "--format=JobIDRaw,State,Reason,Start,WorkDir"))
        # The controller has forgotten these jobs, so a record that says otherwise is behind.
        return {key: job for key, job in jobs.items() if not job.alive}

    def accounting(self, jobs: Sequence[tuple[RunFolder, str]]) -> list[dict[str, str]]:
        text = _sacct([job_id for _, job_id in jobs], "--duplicates", f"--format={','.join(_ACCOUNTED)}")
        return parse_accounting(text, {(run.id, job_id) for run, job_id in jobs})

    def is_running(self, allocation: str) -> bool:
        """Return whether the allocation with this key still runs."""
        job_id, _, restarts = allocation.partition("-")
        job = parse_fields(call("scontrol", "show", "job", job_id, timeout=20))
        return job.get("JobState") == "RUNNING" and job.get("Restarts") == restarts

    def has_lost_first_node(self, job_id: str) -> bool:
        job = parse_fields(call("scontrol", "show", "job", job_id, timeout=20))
        has_shrunk = job.get("JobState") == "RUNNING" and {"ResizeTime", "BatchHost", "NodeList"} <= job.keys()
        return has_shrunk and job["BatchHost"] not in host_names(job["NodeList"])

    def ask_to_cancel(self, job_id: str) -> None:
        # scancel retries for minutes if the job has just gone back to the queue.
        call("scancel", "--batch", "--signal=USR2", job_id, timeout=10)

    def cancel(self, *job_ids: str) -> None:
        call("scancel", *job_ids)

    def requeue(self, job_id: str) -> bool:
        try:
            call("scontrol", "requeue", job_id)
        except CommandFailed as error:
            if error.unanswered:
                raise
            return False
        return True

    def allocation(self, run: RunFolder, spec: JobSpec) -> Allocation:
        from hpcjobs.schedulers.slurm_allocation import SlurmAllocation

        return SlurmAllocation(run, spec)
