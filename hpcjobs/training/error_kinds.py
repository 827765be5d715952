"""Whose fault an error is, going by what torch, NCCL and the system print. They offer nothing but their text."""

import re
import signal

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by|Dist(Network|Store)Error|gloo/transport|ncclRemoteError|ncclSystemError"
    r"|Watchdog caught collective operation timeout|NCCL communicator was aborted"
    r"|DataLoader worker \(pid.*(killed by signal|exited unexpectedly)"
)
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
_CRASHES = (signal.SIGSEGV, signal.SIGFPE, signal.SIGILL)


def is_lost_peer(error: str) -> bool:
    return bool(_LOST_PEER.search(error))


def is_transient(error: str) -> bool:
    return bool(_TRANSIENT.search(error))


def judge_signal(number: int, last_output: str) -> tuple[str, str]:
    """Return the kind of fault, and its description, for a rank that a signal killed."""
    name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
    if number != signal.SIGABRT:
        return "error" if number in _CRASHES else "killed", f"was killed by {name}"
    # NCCL's watchdog aborts a rank for that rank's own CUDA error, and also for waiting on one that has failed.
    if bug := _KERNEL_BUG.search(last_output):
        return "error", f"was aborted by {bug[0]}"
    if is_lost_peer(last_output):
        return "lost_peer", "was aborted by NCCL, as a collective timed out or lost a peer"
    return "aborted", f"was killed by {name}"
