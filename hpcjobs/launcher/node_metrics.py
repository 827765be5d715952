"""What the supervisor needs in order to tell a hang, and `status` to show a node's use."""

import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import psutil

from hpcjobs.debug import ignoring
from hpcjobs.launcher.devices import Devices
from hpcjobs.node import cgroups
from hpcjobs.node.binding import PCI_DEVICES
from hpcjobs.node.protocol import ActivitySummary, Usage
from hpcjobs.node.shared_state import Phase, RankRecord

# Processes are looked at only once training has stood still for this long, and then this often.
QUIET_SECONDS = 2
BUSY_CORES = 0.2


def is_frozen(process: psutil.Process) -> bool:
    with ignoring(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _waits_for_disk(pid: int) -> bool:
    """Any of its threads may be the one that the others wait for."""
    with ignoring(OSError):
        states = (Path(task, "stat").read_bytes().rpartition(b")")[2] for task in Path(f"/proc/{pid}/task").iterdir())
        return any(state.startswith(b" D") for state in states)
    return False


class ActivityMeter:
    """Tells work that takes long from waiting that will not end."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._busy_at = self._looked_at = clock()
        self._waits_for_disk = False
        self._cpu: dict[int, float] = {}
        self._frozen_since: float | None = None

    def summary(self, records: dict[int, RankRecord], output_at: float) -> ActivitySummary:
        """`records` are those of the ranks that still run, by process id."""
        now = self._clock()
        if not records:
            return {"quiet": 0, "idle": 0, "phases": [], "frozen": 0}
        quiet = now - max(record.progress_at for record in records.values())
        if quiet < QUIET_SECONDS:
            self._busy_at, self._frozen_since, self._waits_for_disk = now, None, False
        elif now - self._looked_at > min(max(QUIET_SECONDS, quiet / 20), 30):
            self._look({pid for pid, record in records.items() if now - record.spun_at < QUIET_SECONDS}, now)
        busy_at = max(self._busy_at, output_at, *(record.moved_at for record in records.values()))
        usual: dict[int, float] = {}
        for record in records.values():
            # The others will not join a rank that has raised, so it gets no more time than a step, even in a save.
            has_failed = record.has_failed_in_training and record.at_peers
            phase, seconds = (Phase.OWN_LOOP, 1) if has_failed else (record.phase, record.usual)
            usual[phase] = round(max(seconds, usual.get(phase, 0)), 6)
        return {
            "quiet": round(quiet, 1),
            "idle": round(min(now - busy_at, quiet), 1),
            "phases": list(usual.items()),
            "frozen": round(now - (self._frozen_since or now), 1),
            "waits_for_disk": self._waits_for_disk,
        }

    def _look(self, spinning: set[int], now: float) -> None:
        cpu, any_frozen, self._waits_for_disk = {}, False, False
        for process in psutil.Process().children(recursive=True):
            any_frozen |= is_frozen(process)
            self._waits_for_disk |= _waits_for_disk(process.pid)
            with ignoring(psutil.Error):
                cpu[process.pid] = sum(process.cpu_times()[:4])
        used = (seconds - self._cpu.get(pid, 0) for pid, seconds in cpu.items() if pid not in spinning)
        most = max(used, default=0)
        if most > BUSY_CORES * (now - self._looked_at):
            self._busy_at = now
        self._cpu, self._looked_at = cpu, now
        self._frozen_since = (self._frozen_since or now) if any_frozen else None


class UsageMeter:
    """The node's use of memory and GPUs."""

    def __init__(self, devices: Devices, memory_limit: int | None) -> None:
        self._device, self._addresses, self._memory_limit = devices.kind, devices.pci_addresses, memory_limit
        self._query: subprocess.Popen[bytes] | None = None
        self._gpus: list[list[int | None]] = []

    def measure(self) -> Usage:
        limited = min(cgroups.limits(), key=lambda pair: pair[1], default=None)
        if limited and "slurm" in cgroups.MEMBERSHIP.read_text():
            used, limit = limited
        else:
            used, limit = _resident_bytes(), self._memory_limit or psutil.virtual_memory().total
        gpus = self._nvidia() if self._device == "cuda" else _amd(self._addresses) if self._device == "rocm" else []
        return Usage(kind="usage", memory=used, memory_limit=limit, gpus=gpus[:16])

    def _nvidia(self) -> list[list[int | None]]:
        """Return the answer to the last question, and ask the next: a sick GPU makes nvidia-smi hang."""
        if self._query and self._query.poll() is not None:
            self._gpus, self._query = parse_nvidia_smi(self._query.communicate()[0].decode(errors="replace")), None
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        command = [
            "nvidia-smi",
            "--query-gpu=utilization.gpu,memory.used,memory.total",
            "--format=csv,noheader,nounits",
        ]
        with ignoring(OSError):
            self._query = self._query or subprocess.Popen(
                command + ([f"--id={visible}"] if visible else []), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
        return self._gpus


def parse_nvidia_smi(text: str) -> list[list[int | None]]:
    """Return each GPU's percentage of time busy, and its used and total MiB."""
    rows = re.findall(r"^(?:([0-9]{1,3})|\[.*\]), ([0-9]{1,9}), ([0-9]{1,9})\s*$", text, re.MULTILINE)
    return [[int(busy) if busy else None, int(used), int(total)] for busy, used, total in rows]


def _amd(addresses: list[str]) -> list[list[int | None]]:
    """The node may have other users' GPUs too."""
    gpus: list[list[int | None]] = []
    for card in [PCI_DEVICES / each for each in addresses] or sorted(Path("/sys/class/drm").glob("renderD*/device")):
        with ignoring(OSError, ValueError):
            busy, used, total = (
                int((card / name).read_text())
                for name in ("gpu_busy_percent", "mem_info_vram_used", "mem_info_vram_total")
            )
            gpus.append([busy, used >> 20, total >> 20])
    return gpus


def _resident_bytes() -> int:
    """Pages that forked processes share are counted for each, so this errs on the high side."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with ignoring(psutil.Error):
            info = process.memory_info()
            total += info.rss - getattr(info, "shared", 0)
    return total
