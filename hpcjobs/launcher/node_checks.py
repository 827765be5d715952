"""Is this node fit to train? `devices.py` checks its GPUs; here are its shared disk and its network."""

import datetime
import os
import socket
import time
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode, NodeFault
from hpcjobs.launcher.rank_variables import Layout
from hpcjobs.node.processes import in_throwaway
from hpcjobs.runs.folder import RunFolder

TIMEOUT = 30


def check_folder(run: RunFolder) -> None:
    trial = files.temporary_beside(run.logs / "trial")
    try:
        run.spec_file.stat()
        trial.touch()
        trial.unlink()
    except OSError as error:
        raise NodeFault(f"it cannot write to the run folder: {error.strerror}", code=ErrorCode.RUN_FOLDER) from None


def check_collective(layout: Layout, host: str, port: int) -> dict[str, Any]:
    """Sum over all nodes. A failure names its `stage`: the earlier, the more surely it is this node's."""
    timeout = TIMEOUT + layout.nodes / 10
    # The rest is for importing torch, where ranks are not forked.
    result = in_throwaway(lambda: _sum(layout, host, port, timeout), 3 * timeout + 300)
    return {"stage": "alone", "detail": "a collective crashed or froze"} if result is None else result


def _sum(layout: Layout, host: str, port: int, seconds: float) -> dict[str, Any]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        import torch
        import torch.distributed as dist
    except Exception:
        return {}  # the script will meet the same error, and show it
    if not (dist.is_available() and dist.is_gloo_available()):
        return {}
    timeout = datetime.timedelta(seconds=seconds)
    stage, detail = "alone", "gloo cannot use its network"
    try:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
        stage, detail = ("reach", f"it cannot reach {host}:{port}") if layout.node else ("alone", "it cannot listen")
        if layout.node:
            _await_listener(host, port, seconds)
        store = dist.TCPStore(host, port, is_master=layout.node == 0, timeout=timeout)
        stage, detail = "together", "a sum over all nodes failed"
        dist.init_process_group("gloo", store=store, rank=layout.node, world_size=layout.nodes, timeout=timeout)
        total = torch.ones(1)
        dist.all_reduce(total)
        return {} if total.item() == layout.nodes else {"stage": stage, "detail": "a sum over all nodes was wrong"}
    except Exception as error:
        return {"stage": stage, "detail": f"{detail}: {str(error).strip().partition(os.linesep)[0][-200:]}"}


def _await_listener(host: str, port: int, timeout: float) -> None:
    """torch would wait up to a second between its tries."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with ignoring(OSError):
            return socket.create_connection((host, port), 5).close()
        time.sleep(0.01)
    return socket.create_connection((host, port), 1).close()
