"""The usual options of torchrun, read without it. Its own import of torch would add half to the time of a start."""

import argparse
import os
import re
import sys
from typing import NoReturn

from hpcjobs.node.requests import LOCAL_RANK, Job

NAMES = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
# We choose where the ranks meet, and keep their logs.
_OF_NO_EFFECT = """master-addr master-port node-rank local-addr rdzv-backend rdzv-endpoint rdzv-id rdzv-conf
    monitor-interval tee local-ranks-filter"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def variables(role: str, max_restarts: object) -> dict[str, str]:
    """Return those that torchrun gives its ranks, beyond their places."""
    handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    return {
        "ROLE_NAME": role,
        "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": handling,
    }


def read(job: Job, name: str, words: list[str]) -> tuple[list[str], int, int, dict[str, str]] | None:
    """Return the ranks' command, their number on each node, the nodes and the variables.

    With None, torchrun must read this line itself.
    """
    parser, is_older = _Parser(add_help=False, allow_abbrev=False), name == "torch.distributed.launch"
    defaults = {"nproc-per-node": "1", "nnodes": "1", "max-restarts": "0", "role": "default"}
    for option, default in {**dict.fromkeys(_OF_NO_EFFECT.split()), **defaults}.items():
        parser.add_argument(*sorted({f"--{option}", f"--{option.replace('-', '_')}"}), default=default)
    for switches in (["--standalone"], ["--module", "-m"], *([["--use-env", "--use_env"]] if is_older else [])):
        parser.add_argument(*switches, action="store_true")
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER)
    try:
        given = parser.parse_args(words)
    except ValueError:
        return None
    each, visible = given.nproc_per_node, os.environ.get("CUDA_VISIBLE_DEVICES")
    if each in ("gpu", "auto"):
        each = str(len(visible.split(",")) if visible else job["gpus"])
    counts = re.fullmatch(r"([1-9]\d*) (?:\d+:)?([1-9]\d*)", f"{each} {given.nnodes}")
    if not counts or any(variable.startswith(("PET_", "PYTHON_EXEC")) for variable in os.environ):
        return None
    own = [f"--local-rank={LOCAL_RANK}"] if is_older and not given.use_env else []
    command = [sys.executable, *["-m"] * given.module, given.script, *own, *given.args]
    return command, int(counts[1]), int(counts[2]), variables(given.role, given.max_restarts)
