"""A simulated GPU, for tests. torch loads it as a backend when the folder above is on PYTHONPATH.

SIMULATED_GPUS         how many each machine has (4)
SIMULATED_GPU_MIB      the memory of each (4096)
SIMULATED_GPU_NAME     their model
SIMULATED_GPU_NOISE    if set, products differ in their last bits, unless torch is told to be deterministic
SIMULATED_GPU_FAULTS   a folder for what a host's processes share: lasting faults, and each GPU's memory
"""

import ctypes
import os
import socket
from pathlib import Path

# What the CUDA runtime says when a GPU falls off the bus under a running process, and on a double-bit error.
ERRORS = {"lost": "unspecified launch failure", "ecc": "uncorrectable ECC error encountered"}


def memory_mib():
    return int(os.environ.get("SIMULATED_GPU_MIB", 4096))


def _note_of(number):
    return Path(os.environ.get("SIMULATED_GPU_FAULTS", "/nonexistent"), f"{socket.gethostname()}-{number}")


def open_memory(number):
    """By a call that hpcjobs does not watch, as the file is not the script's."""
    return ctypes.CDLL(None).open(
        os.fsencode(f"{_note_of(number)}.memory"), os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o666
    )


def fault_of(number):
    return _note_of(number).read_text() if _note_of(number).exists() else None


def visible():
    """Return the machine's numbers of the GPUs that a new process gets. As in CUDA, a wrong number ends the list."""
    present = [each for each in range(int(os.environ.get("SIMULATED_GPUS", 4))) if fault_of(each) != "lost"]
    if (wanted := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    found = []
    for word in wanted.split(","):
        if not word.isdecimal() or int(word) >= len(present):
            break
        found.append(present[int(word)])
    return found


def inject(fault, lasting=True):
    """Have this process's GPU be `lost`, have an `ecc` error or `hang`, or have NCCL's `network` fail."""
    from simulated_gpu import cuda, nccl

    if fault == "network":
        nccl.network_is_down = True
    elif fault == "hang":
        cuda.device.hang()
    else:
        cuda.device.set_error(ERRORS[fault].encode())
    if lasting and (fault in ERRORS or fault == "network") and "SIMULATED_GPU_FAULTS" in os.environ:
        _note_of("network" if fault == "network" else cuda.in_use[cuda.device.get_device()]).write_text(fault)


def waits():
    """Return how often this process has waited for its GPU."""
    from simulated_gpu import cuda

    return cuda.device.count_waits()
