"""Find the node's devices. Only a throwaway process touches CUDA, which would not survive a fork."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hpcjobs.errors import ErrorCode, HpcjobsError, NodeFault
from hpcjobs.node.processes import in_throwaway
from hpcjobs.spec.job import JobSpec

TIMEOUT, PAUSE_SECONDS = 300, 3


@dataclass(frozen=True)
class Devices:
    kind: str  # cuda, rocm or cpu
    has_bf16: bool = True
    notices: list[str] = field(default_factory=list)
    pci_addresses: list[str] = field(default_factory=list)  # by local rank; empty where torch does not tell


def choose_devices(spec: JobSpec, ranks: int, fork: bool, known: Devices | None = None) -> tuple[Devices, bool]:
    """Return the devices for this node's ranks, and whether those may still be forked."""
    devices = known or Devices("cpu")
    if spec.device != "cpu" and 0 < spec.gpus < ranks:  # submitit tasks that share GPUs divide them by themselves
        return devices, False
    if not known and spec.device != "cpu" and (spec.gpus or spec.device != "auto"):
        found = (in_throwaway(_probe, TIMEOUT) if fork else None) or {"count": 0}
        if not found["count"] and not found.get("everywhere") and (found := _probe_afresh())["count"]:
            fork = False
        devices = judge(found, spec, ranks)
    if devices.kind == "cpu":
        # Keeps a script's own `torch.cuda.is_available()` in line with where its Trainer runs.
        # torch counts an empty ROCR_VISIBLE_DEVICES as one device, but HIP's variable overrules it.
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    return devices, fork


def what_has_failed(devices: Devices, ranks: int, fork: bool, still_busy: Callable[[], None]) -> str | None:
    """Probe again. The error that a dead GPU causes in the script seldom says what it is."""
    if devices.kind == "cpu":
        return None
    for pause in (0, PAUSE_SECONDS):  # the driver may still be clearing up after the ranks
        time.sleep(pause)
        found = in_throwaway(_probe if fork else _probe_afresh, TIMEOUT, still_busy)
        if found is None:
            found = {"count": 0, "why": "asking them crashed or froze the process"}
        # A torch that cannot be imported just now, or a GPU that someone has filled, says nothing of the hardware.
        if found.get("everywhere") or found.get("is_full"):
            return None
        # When one is gone, the next gets its number, though it may be another job's.
        if found["count"] >= ranks and found["pci"][: len(devices.pci_addresses)] == devices.pci_addresses:
            return None
    assert found
    return "one of its GPUs is gone" if found["count"] else f"a GPU failed ({found['why']})"


def judge(found: dict[str, Any], spec: JobSpec, ranks: int) -> Devices:
    if found["count"] >= ranks:
        if spec.device not in ("auto", found["kind"]):
            raise HpcjobsError(f"--device is {spec.device}, but torch is built for {found['kind']}; drop --device")
        return Devices(found["kind"], found["has_bf16"], pci_addresses=found.get("pci", [])[:ranks])
    if spec.scheduler == "local" and spec.device == "auto":
        return Devices("cpu", notices=["This machine has no GPU that torch can use, so the ranks run on its CPUs."])
    raise (HpcjobsError if found.get("everywhere") else NodeFault)(
        f"the job needs {ranks} GPUs a node, but torch sees {found['count']} ({found['why']}). Install a torch "
        "built for these GPUs or load their driver's module in `setup`; --device cpu runs without them",
        code=ErrorCode.NO_GPUS,
    )


def _probe() -> dict[str, Any]:
    try:
        from concurrent.futures import ThreadPoolExecutor

        import torch

        if not (torch.version.cuda or torch.version.hip):
            return {"count": 0, "why": f"torch {torch.__version__} is built without GPU support", "everywhere": True}
        torch.cuda.init()
        count = torch.cuda.device_count()
        # Side by side, as making a context takes each device a while.
        with ThreadPoolExecutor(count) as pool:
            if list(pool.map(lambda i: torch.ones(8, device=f"cuda:{i}").sum().item(), range(count))) != [8] * count:
                return {"count": 0, "why": "one of them adds wrongly"}
        # is_bf16_supported() says yes to older cards too, which only emulate it.
        has_bf16 = bool(torch.version.hip) or all(torch.cuda.get_device_capability(i)[0] >= 8 for i in range(count))
        kind = "rocm" if torch.version.hip else "cuda"
        cards: list[Any] = [torch.cuda.get_device_properties(i) for i in range(count)]
        pci = [
            f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
            for card in cards
            if hasattr(card, "pci_bus_id")
        ]
        return {"count": count, "kind": kind, "has_bf16": has_bf16, "pci": pci, "why": "the others are hidden from it"}
    except (ImportError, OSError) as error:
        return {"count": 0, "why": str(error)[:200], "everywhere": True}
    except Exception as error:
        why = str(error).strip().partition("\n")[0][:200]
        return {"count": 0, "why": why, "is_full": "out of memory" in why}


def _probe_afresh() -> dict[str, Any]:
    try:
        output = subprocess.run([sys.executable, "-m", __name__], stdout=subprocess.PIPE, timeout=TIMEOUT).stdout
        return dict(json.loads(output.splitlines()[-1]))
    except subprocess.TimeoutExpired:
        return {"count": 0, "why": f"they gave no answer in {TIMEOUT} s"}
    except (IndexError, ValueError):
        return {"count": 0, "why": "asking it crashed the process"}


if __name__ == "__main__":
    print(json.dumps(_probe()))
