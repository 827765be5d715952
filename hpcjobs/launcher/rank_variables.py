"""The environment that ranks run in: torchrun's variables, a rendezvous port and thread counts."""

import contextlib
import os
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcjobs.debug import ignoring
from hpcjobs.node.protocol import Start
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.snapshot import CodeSnapshot
from hpcjobs.spec import staging
from hpcjobs.spec.job import JobSpec


@dataclass(frozen=True)
class Layout:
    """This node's place in the job."""

    node: int
    nodes: int
    ranks_per_node: int
    emulated: bool  # every "node" is this machine

    @classmethod
    def of_this_node(cls, nodes: int, ranks_per_node: int) -> "Layout":
        os.environ.pop("SLURM_PTY_PORT", None)  # it is meant for srun alone
        local_node = os.environ.pop("HPCJOBS_LOCAL_NODE", None)
        return cls(int(local_node or os.environ["SLURM_PROCID"]), nodes, ranks_per_node, local_node is not None)

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    def rank(self, local_rank: int) -> int:
        return self.node * self.ranks_per_node + local_rank


def usable_cpus() -> int:
    """Return the CPUs that this process can really use, which may be fewer than Slurm advertises."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ignoring(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cpus = min(cpus, int(quota) // int(period))
    return max(cpus, 1)


def threads_per_rank(cpus: int, ranks_sharing: int, asked_for: int | None) -> int:
    return max(1, min(cpus // ranks_sharing, asked_for or cpus))


def gpu_kind() -> str | None:
    """Without torch, which a job with a command may have only in an environment of its own."""
    return "cuda" if os.path.exists("/dev/nvidiactl") else "rocm" if os.path.exists("/dev/kfd") else None


def prepare_environment(run: RunFolder, spec: JobSpec, local_dir: Path) -> None:
    os.environ["HPCJOBS_LOCAL_DIR"] = str(local_dir)
    for name in spec.env.keys() & os.environ.keys():
        os.environ[name] = staging.on_this_node(os.environ[name], spec, run.id, str(local_dir))
    os.environ["PYTHONUNBUFFERED"] = "1"
    # wandb would keep a copy of each artifact in the home.
    os.environ.setdefault("WANDB_DATA_DIR", str(run.wandb_synced.parent))
    os.environ.setdefault("WANDB_CACHE_DIR", str(run.cache / "wandb"))
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if spec.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def prepare_for_torch(run: RunFolder, spec: JobSpec, layout: Layout, code: CodeSnapshot) -> None:
    """Set what torch, its libraries and imports read once, as they load."""
    sharing = layout.world_size if layout.emulated else layout.ranks_per_node
    # A sum's order follows the thread count, so it must not change with the node that an attempt gets.
    fitting = threads_per_rank(usable_cpus(), sharing, spec.cpus)
    threads = choose_once(run, Choice.THREADS, sharing, spec.cpus, value=fitting)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    if entries := os.environ.get("PYTHONPATH"):
        # Python made these absolute in the run folder, but they were written for the user's folder.
        meant = [code.import_path(os.path.join(spec.workdir, entry)) for entry in entries.split(os.pathsep)]
        os.environ["PYTHONPATH"] = os.pathsep.join(meant)
        sys.path[1:1] = meant


@contextlib.contextmanager
def reserve_port() -> Iterator[int]:
    """Hold a free port, so that the kernel gives it to no other job on this node.

    The socket never listens, and so does not keep rank 0 from binding the same port.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # elsewhere the second bind would fail
            holder.close()
        yield port


def torchrun_variables(run: RunFolder, spec: JobSpec, layout: Layout, start: Start) -> dict[str, str]:
    variables = {
        "MASTER_ADDR": start["host"],
        "MASTER_PORT": start["port"],
        "WORLD_SIZE": layout.world_size,
        "ROLE_WORLD_SIZE": layout.world_size,
        "LOCAL_WORLD_SIZE": layout.ranks_per_node,
        "GROUP_RANK": layout.node,
        "NODE_RANK": layout.node,
        "GROUP_WORLD_SIZE": layout.nodes,
        "TORCHELASTIC_RUN_ID": run.id,
        "TORCHELASTIC_RESTART_COUNT": start["attempt"] - 1,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "HPCJOBS_RUN_DIR": run.path,
        "HPCJOBS_ATTEMPT": start["attempt"],
        "HPCJOBS_SCRATCH": spec.scratch,
        "PWD": spec.workdir,
    }
    of_nodes = node_variables(layout, start["hosts"]) if "hosts" in start else {}
    return {name: str(value) for name, value in variables.items()} | of_nodes


def node_variables(layout: Layout, hosts: Sequence[str]) -> dict[str, str]:
    """Return what Slurm would set differently if the job had only the nodes that train, in this order."""
    lists = ("SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST")
    counts = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES")
    variables = dict.fromkeys(lists, ",".join(hosts)) | dict.fromkeys(counts, str(layout.nodes))
    if cpus := os.environ.get("SLURM_CPUS_ON_NODE"):
        variables["SLURM_JOB_CPUS_PER_NODE"] = f"{cpus}(x{layout.nodes})" if layout.nodes > 1 else cpus
    return variables | {"SLURM_NODEID": str(layout.node)}


def of_rank(layout: Layout, local_rank: int) -> dict[str, str]:
    rank = layout.rank(local_rank)
    variables: dict[str, object] = {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local_rank}
    if not layout.emulated:
        # Scripts written for one srun task a GPU read these.
        variables |= _task_variables(layout, local_rank)
    return {name: str(value) for name, value in variables.items()}


def _task_variables(layout: Layout, local_rank: int) -> dict[str, object]:
    """Return what srun would set differently if each rank were a task. Call this in the rank's own process."""
    rank, each = layout.rank(local_rank), layout.ranks_per_node
    per_node = f"{each}(x{layout.nodes})" if layout.nodes > 1 else each
    variables: dict[str, object] = {
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": local_rank,
        "SLURM_TASK_PID": os.getpid(),
        "SLURM_GTIDS": ",".join(str(layout.rank(number)) for number in range(each)),
        "SLURM_DISTRIBUTION": "block",
        "SLURM_NTASKS_PER_NODE": each,
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), layout.world_size),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), per_node),
    }
    where_set: dict[str, object] = {"PMI_RANK": rank, "PMI_SIZE": layout.world_size}
    if (of_node := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        cpus = where_set["SLURM_CPUS_PER_TASK"] = where_set["SRUN_CPUS_PER_TASK"] = max(int(of_node) // each, 1)
        resources = os.environ.get("SLURM_TRES_PER_TASK", "")
        where_set["SLURM_TRES_PER_TASK"] = re.sub(r"\b(cpu[=:])\d+", rf"\g<1>{cpus}", resources)
    return variables | {name: value for name, value in where_set.items() if name in os.environ}
