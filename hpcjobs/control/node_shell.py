"""A shell, or one command, beside a running run: on one of its nodes, with its set-up and its variables."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from hpcjobs import words
from hpcjobs.errors import InputError
from hpcjobs.runs.event_types import AllocationStarted
from hpcjobs.runs.history import State
from hpcjobs.schedulers.render import in_job_environment
from hpcjobs.schedulers.slurm_commands import clean_environment
from hpcjobs.spec.job import JobSpec
from hpcjobs.status.run_status import RunStatus


def enter(status: RunStatus, node: str, command: Sequence[str]) -> NoReturn:
    """Replace this process. `node` is a host's name, or its number in the run, from 0."""
    host, spec = _host(status, node), status.run.read_spec()
    inside = in_job_environment(spec, command or [os.environ.get("SHELL") or "bash"])
    folder = spec.workdir if os.path.isdir(spec.workdir) else status.entry.dir
    job_id = status.job_id if spec.scheduler == "slurm" else spec.allocation
    if job_id:
        env = clean_environment()
        inside = [*_srun(spec, job_id, host), *inside]
    else:
        env = dict(os.environ)
    os.chdir(folder)
    os.execvpe(inside[0], inside, env | {"HPCJOBS_RUN_DIR": status.entry.dir, "PWD": folder})


def _host(status: RunStatus, node: str) -> str:
    run_id, allocations = status.entry.id, status.history.in_this_generation(AllocationStarted)
    if status.state.ended:
        raise InputError(f"Run {run_id} {status.phrase}, so it has no node. Its files are in {status.entry.dir}.")
    if status.stale:
        raise InputError(f"Run {run_id} cannot be reached from here, as {status.stale}.")
    if status.state is not State.RUNNING or status.suspended or not allocations or status.job_id is None:
        raise InputError(f"Run {run_id} is not running just now: {status.reason}. Try again when it is.")
    attempts = [each for each in status.history.attempts if each.started_at >= allocations[-1]["time"]]
    hosts = [*attempts[-1].hosts, *status.history.standing_by] if attempts else allocations[-1]["hosts"]
    by_name = {str(number): host for number, host in enumerate(hosts)} | {host: host for host in hosts}
    if node not in by_name:
        raise InputError(
            f"Run {run_id} has no node {node!r}; give a number from 0 to {len(hosts) - 1}, "
            f"or a name: {words.some(dict.fromkeys(hosts))}."
        )
    return by_name[node]


def _srun(spec: JobSpec, job_id: str, host: str) -> list[str]:
    # Without --overlap, the step would wait for the CPUs and GPUs that the ranks hold.
    options = [f"--jobid={job_id}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}", "--export=ALL"]
    if spec.scheduler == "slurm" and spec.cpus:
        options.append(f"--cpus-per-task={spec.cpus * spec.ranks_per_node}")
    # Asked for in any way but --gres, GPUs may not pass from the job to its steps.
    if spec.gpus and (spec.gpu_option != "gres" or spec.allocation):
        options.append(f"--gpus-per-node={spec.gpus}")
    if sys.stdin.isatty() and sys.stdout.isatty():
        options.append("--pty")
    return ["srun", *options]
