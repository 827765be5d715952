"""Whose fault an error is, going by what torch, NCCL and the system print. They offer nothing but their text."""

import re
import signal

from hpcjobs.errors import ErrorCode
from hpcjobs.node.protocol import FaultKind

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by|Dist(Network|Store)Error|gloo/transport|ncclRemoteError|ncclSystemError"
    r"|Watchdog caught collective operation timeout|NCCL communicator was aborted"
)
_WORKER_DIED = re.compile(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)")
# Errors that the network, a file system or a device raises through the script, and may not raise again.
_TRANSIENT = re.compile(
    r"^(\w+\.)*(Connection(Reset|Aborted|Refused)?Error|(Read|Connect)?Timeout(Error)?|BrokenPipeError)\b"
    r"|Stale file handle|Input/output error|transport endpoint|Address already in use|Connection timed out"
    r"|uncorrectable (ECC|NVLink)|fallen off the bus|busy or unavailable|DistBackendError: NCCL.*(system|remote|cuda)",
    re.IGNORECASE,
)
_KERNEL_BUG = re.compile(
    r"(CUDA|HIP) error: (device-side assert triggered|an illegal (memory access|instruction) was encountered"
    r"|misaligned address|out of memory)"
)
GPU_MEMORY = r"(CUDA|HIP)( error:)? out of memory|\bOutOfMemoryError|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
GPU_IS_TAKEN = "busy or unavailable"  # in the compute mode EXCLUSIVE_PROCESS
_NOT_FOUND = re.compile(r"(?i)FileNotFound|no (valid|such)|not (be )?found|not exist|(can.?t|cannot|could not) find")
_OF_A_CHECKPOINT = re.compile(r"(?i)checkpoint|ckpt|state|\.(pt|pth|safetensors|bin|pkl|npz)\b")
_CRASHES = (signal.SIGSEGV, signal.SIGFPE, signal.SIGILL)


def is_lost_peer(error: str) -> bool:
    """Return whether it only says that another process died."""
    return bool(_LOST_PEER.search(error)) or is_dead_worker(error)


def is_dead_worker(error: str) -> bool:
    return bool(_WORKER_DIED.search(error))


def is_transient(error: str) -> bool:
    return bool(_TRANSIENT.search(error))


def is_missing_checkpoint(error: str) -> bool:
    return bool(_NOT_FOUND.search(error) and _OF_A_CHECKPOINT.search(error))


def judge_signal(number: int, last_output: str) -> tuple[FaultKind, ErrorCode | None, str]:
    """Return the kind of fault, its code and its description, for a rank that a signal killed."""
    name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
    if number != signal.SIGABRT:
        return FaultKind.ERROR if number in _CRASHES else FaultKind.KILLED, None, f"was killed by {name}"
    # NCCL's watchdog aborts a rank for that rank's own CUDA error, and also for waiting on one that has failed.
    if bug := _KERNEL_BUG.search(last_output):
        return FaultKind.ERROR, None, f"was aborted by {bug[0]}"
    if is_lost_peer(last_output):
        return FaultKind.LOST_PEER, None, "was aborted by NCCL, as a collective timed out or lost a peer"
    return FaultKind.KILLED, ErrorCode.ABORTED, f"was killed by {name}"
