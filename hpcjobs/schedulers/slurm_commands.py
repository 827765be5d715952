"""Calling Slurm's commands, and parsing the delimited text that is the same in every version."""

import os
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from hpcjobs import files, package
from hpcjobs.debug import debug, ignoring
from hpcjobs.errors import SchedulerError
from hpcjobs.spec.resources import NodeKind

# A user's or an enclosing job's variables would change a command's output or corrupt a new job.
_MEDDLING = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SCONTROL_")
_OF_THIS_JOB = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "TMPDIR"),
    *("PMI_", "PMIX_", "SUBMITIT_", "TORCHELASTIC_", "HPCJOBS_RUN_DIR", "WANDB_SERVICE", "PL_GLOBAL_SEED"),
    *("HPCJOBS_ENVIRONMENT_FD", "HPCJOBS_PACKED_CODE"),
)
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
DEFAULT_REQUEUE_DELAY = 120


class CommandFailed(SchedulerError):
    def __init__(self, command: str, message: str) -> None:
        super().__init__(f"{command} failed: {message}")
        self.message = message

    @property
    def unanswered(self) -> bool:
        signs = "timed out|unable to contact|connection (refused|reset|failure)|zero bytes|standby mode"
        return bool(re.search(signs, self.message, re.IGNORECASE))


def clean_environment(environment: Mapping[str, str] | None = None) -> dict[str, str]:
    meddling = _MEDDLING + _OF_THIS_JOB * ("SLURM_JOB_ID" in os.environ or "HPCJOBS_RUN_DIR" in os.environ)
    given = package.for_another_job(environment or os.environ)
    return {k: v for k, v in given.items() if k in _NEEDED or not k.startswith(meddling)}


def call(*command: str, **how: Any) -> str:
    return call_for_both(*command, **how)[0]


def call_for_both(
    *command: str, timeout: float = 60, environment: Mapping[str, str] | None = None, folder: str | None = None
) -> tuple[str, list[str]]:
    """Return its output, and the lines of its messages."""
    # Times come as seconds since 1970. sbatch would pass the variable on to the job.
    in_seconds = {} if command[0] == "sbatch" else {"SLURM_TIME_FORMAT": "%s"}
    try:
        result = subprocess.run(
            command,
            env=clean_environment(environment) | in_seconds,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="surrogateescape",
            timeout=timeout,
            umask=files.careful_umask() if command[0] == "sbatch" else -1,  # Slurm makes the job's log with it
        )
    except subprocess.TimeoutExpired:
        raise CommandFailed(command[0], f"timed out after {timeout:g} s") from None
    except OSError as error:
        raise CommandFailed(command[0], str(error.strerror)) from None
    debug("%s exited with %d: %s", " ".join(command), result.returncode, result.stderr.strip())
    prefix = rf"^({command[0]}|slurm\w*): (error: )?"
    lines = list(filter(None, (re.sub(prefix, "", line).strip() for line in result.stderr.splitlines())))
    if result.returncode != 0:
        raise CommandFailed(command[0], "; ".join(lines) or f"exit status {result.returncode}")
    return result.stdout, lines


def host_names(node_list: str) -> list[str]:
    """scontrol expands the list without asking the controller."""
    return call("scontrol", "show", "hostnames", node_list).split()


def parse_requeue_delay(config: str) -> int:
    """Return the seconds for which a requeued job may not start, from `scontrol show config`."""
    for setting, name in (("SchedulerParameters", "requeue_delay"), ("AuthInfo", "cred_expire")):
        if found := re.search(rf"^{setting} *= (?:.*,)?{name}=([0-9]{{1,9}})", config, re.MULTILINE):
            return int(found[1])
    return DEFAULT_REQUEUE_DELAY


def parse_ended_tasks(line: bytes) -> list[int]:
    """Parse srun's `error: n[2-4]: tasks 1-3: Killed`."""
    found = re.search(rb"\bsrun: error: \S+: tasks? ([0-9]{1,6}(?:[,-][0-9]{1,6})*): ", line)
    spans = [part.split(b"-") for part in found[1].split(b",")] if found else []
    return [task for span in spans for task in range(int(span[0]), int(span[-1]) + 1)]


def parse_duration(text: str) -> int | None:
    """Return the seconds in Slurm's [days-][hours:]minutes:seconds, or None for UNLIMITED and the like."""
    match = re.fullmatch(r"(?:(\d{1,9})-)?(?:(\d{1,9}):)?(\d{1,9}):(\d{1,9})", text, re.ASCII)
    if match is None:
        return None
    days, hours, minutes, seconds = (int(part) for part in match.groups(default="0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def parse_fields(text: str) -> dict[str, str]:
    """Parse `scontrol show`'s Key=Value pairs.

    Job names and paths are free text that may look like pairs, so the name's line is skipped
    and, for the rest, the first of two equal keys wins.
    """
    body = re.sub(r"JobName=.*", "", text)
    return dict(reversed(re.findall(r"(?:^|\s)([A-Za-z]+)=(\S*)", body)))


_REQUEST = {
    "Account": "account",
    "QOS": "qos",
    "Partition": "partition",
    "TimeLimit": "time",
    "Nice": "nice",
    "Reservation": "reservation",
    "Features": "constraint",
    "ExcNodeList": "exclude",
    "TimeMin": "time-min",
}


def parse_request(text: str) -> dict[str, str]:
    """Return what `scontrol update` can change of a job and sbatch can ask for, by sbatch's names."""
    fields = parse_fields(text)
    request = {name: re.sub(r"^(\(null\)|N/A)$", "", fields.get(field, "")) for field, name in _REQUEST.items()}
    return request if "JobState" in fields else {}


SINFO_FORMAT = "%P|%D|%c|%m|%l|%G|%h"
_COUNT = r"([0-9]{1,12})\+?"


def _parse_usable(nodes: str) -> dict[tuple[str, ...], Counter[tuple[int, int]]]:
    """Count the nodes that reserve CPUs or memory, by what `sinfo` says of them and then by what is left for jobs."""
    usable: dict[tuple[str, ...], Counter[tuple[int, int]]] = defaultdict(Counter)
    for line in nodes.split("\n"):
        line = line.partition(" BootTime=")[0]  # free text follows
        if line.startswith("NodeName=") and re.search(" (CoreSpecCount|CPUSpecList|MemSpecLimit)=", line):
            node = parse_fields(line)
            with ignoring(KeyError, ValueError):
                left = int(node["CPUEfctv"]), int(node["RealMemory"]) - int(node.get("MemSpecLimit", 0))
                for partition in node["Partitions"].split(","):
                    usable[partition, node["CPUTot"], node["RealMemory"], node["Gres"]][left] += 1
    return usable


def parse_node_kinds(text: str, nodes: str = "") -> list[NodeKind]:
    """Parse `sinfo`. It counts what is reserved for the system too, which `nodes`, from `scontrol show node`, tells."""
    kinds, usable = [], _parse_usable(nodes)
    for line in text.splitlines():
        if match := re.fullmatch(rf"([^|]+?)(\*?)\|{_COUNT}\|{_COUNT}\|{_COUNT}\|([^|]*)\|([^|]*)(.*)", line.strip()):
            gpus = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(?:no_consume:)?([0-9]{1,4})(?=$|[,(])", match[7])
            sizes = usable.pop(match.group(1, 4, 5, 7), Counter())
            sizes[int(match[4]), int(match[5])] += int(match[3]) - sizes.total()
            kinds += [
                NodeKind(
                    cpus=cpus,
                    mem=mem,
                    gpus=sum(int(count) for _, count in gpus),
                    gpu_models=tuple(model for model, _ in gpus if model),
                    time_limit=parse_duration(match[6]),
                    count=nodes_of_size,
                    partition=match[1],
                    is_default=bool(match[2]),
                    is_exclusive=match[8] == "|EXCLUSIVE",
                )
                for (cpus, mem), nodes_of_size in (+sizes or sizes).items()  # an empty partition is still listed
            ]
    return kinds


def parse_allocated(text: str) -> NodeKind:
    """Return the share of each node that a job has, from `scontrol show job`."""
    fields = parse_fields(text)
    resources = fields.get("AllocTRES") or fields.get("TRES", "")  # the name changed in 23.02
    counts = {name: int(count) for name, count in re.findall(r"(?:^|,)([\w/]+)=([0-9]{1,9})(?=,|$)", resources)}
    nodes = counts.get("node") or 1
    # Sites that do not account for GPUs list them only as they were asked for.
    asked = re.search(r"gpu(?:[:=][\w.-]+)??[:=]([0-9]{1,3})(?:,|$)", fields.get("TresPerNode", ""))
    gpus = counts.get("gres/gpu", 0) // nodes or (int(asked[1]) if asked else 0)
    return NodeKind(cpus=max(counts.get("cpu", 1) // nodes, 1), mem=0, gpus=gpus, count=nodes)
