"""Calling Slurm's commands, and parsing the delimited text that is the same in every version."""

import os
import re
import subprocess

from hpcjobs.errors import SchedulerError
from hpcjobs.spec.resources import NodeKind

# A user's or an enclosing job's variables would change a command's output or corrupt a new job.
_MEDDLING = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class CommandFailed(SchedulerError):
    def __init__(self, command: str, message: str) -> None:
        super().__init__(f"{command} failed: {message}")
        self.message = message

    @property
    def unanswered(self) -> bool:
        return bool(re.search("timed out|unable to contact", self.message, re.IGNORECASE))


def clean_environment() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k in _NEEDED or not k.startswith(_MEDDLING)}


def call(*command: str, timeout: float = 60) -> str:
    try:
        result = subprocess.run(
            command,
            env=clean_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="surrogateescape",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise CommandFailed(command[0], f"timed out after {timeout:g} s") from None
    except OSError as error:
        raise CommandFailed(command[0], str(error.strerror)) from None
    if result.returncode != 0:
        lines = (re.sub(r"^\w+: (error: )?", "", line).strip() for line in result.stderr.splitlines())
        raise CommandFailed(command[0], "; ".join(filter(None, lines)) or f"exit status {result.returncode}")
    return result.stdout


def parse_duration(text: str) -> int | None:
    """Return the seconds in Slurm's [days-][hours:]minutes:seconds, or None for UNLIMITED and the like."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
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


SINFO_FORMAT = "%P|%c|%m|%l|%G"


def parse_node_kinds(text: str, partition: str | None) -> list[NodeKind]:
    """Return the kinds of node in the named partitions, or in the default one."""
    kinds = []
    for line in text.splitlines():
        match = re.fullmatch(r"([^|]+?)(\*?)\|(\d+)\+?\|(\d+)\+?\|([^|]*)\|(.*)", line.strip())
        if match is None or not (match[1] in partition.split(",") if partition else match[2]):
            continue
        gpus = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?=$|[,(])", match[6])
        kinds.append(
            NodeKind(
                cpus=int(match[3]),
                mem=int(match[4]),
                gpus=sum(int(count) for _, count in gpus),
                gpu_models=tuple(model for model, _ in gpus if model),
                time_limit=parse_duration(match[5]),
            )
        )
    return kinds
