"""`mp.spawn` starts its processes as always, with whatever they share. Each then joins the launcher as a rank."""

import inspect
import itertools
import json
import multiprocessing.connection
import os
import pkgutil
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.patching import around, assign, temporarily
from hpcjobs.node import requests
from hpcjobs.node.rank_config import RankConfig
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.takeover import proxy


def install(rank: Rank, torch: ModuleType) -> None:
    module, parts = resolve("torch", "multiprocessing.spawn"), itertools.count(1)

    @around(module, "start_processes")
    def as_ranks(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        (call := inspect.signature(start).bind(*args, **kwargs)).apply_defaults()
        given, job = call.arguments, requests.this_job()
        # The processes of a rank that trains are its helpers.
        is_a_parent = rank.world_size == rank.nodes and not (rank.record.trained or rank.record.stop_aware)
        if not job or not is_a_parent or given["start_method"] != "spawn" or os.getpid() != rank.pid:
            return start(*args, **kwargs)
        part, numbers = next(parts), itertools.count()
        key, connection, start_one = f"{rank.pid}.{part}", proxy.connect(job), BaseProcess.start
        requests.send(
            connection, requests.Spawn(kind="spawn", key=key, parent=rank.pid, count=given["nprocs"], part=part)
        )

        def start_as_rank(process: BaseProcess) -> None:
            os.environ[requests.SPAWNED] = json.dumps(requests.Attach(kind="attach", key=key, index=next(numbers)))
            try:
                start_one(process)
            finally:
                del os.environ[requests.SPAWNED]

        with temporarily(BaseProcess, "start", start_as_rank):
            context = start(**{**given, "fn": _call, "args": (given["fn"], *given["args"]), "join": False})

        def join(timeout: float | None = None, grace_period: float | None = None) -> bool:
            """A rank that we have stopped exits with 0 too, and the script must not go on then."""
            if connection.fileno() >= 0:
                if not multiprocessing.connection.wait([connection], timeout):
                    return False
                if status := proxy.await_result(connection)["status"]:
                    raise SystemExit(status)
                connection.close()
            for process in context.processes:  # how an interpreter then shuts down is no verdict on the script
                process.join()
            return True

        context.join = join
        if given["join"]:
            join()
        return None if given["join"] else context

    assign(torch.multiprocessing, "start_processes", module.start_processes)


def attach(job: requests.Job, request: str) -> RankConfig:
    """In a new process, before it imports the script."""
    with proxy.connect(job) as connection:
        requests.send(connection, json.loads(request))
        answer, descriptors = requests.receive(connection)
    for own, given in zip((1, 2), answer["outputs"], strict=True):
        os.dup2(descriptors[given], own)
    for given in set(answer["outputs"]):
        os.close(descriptors[given])
    return RankConfig.from_json(answer["config"]).renumbered(descriptors)


def _call(index: int, function: Callable[..., Any], *args: Any) -> None:
    pkgutil.resolve_name("hpcjobs.training.run_script:run_spawned")(lambda: function(index, *args))
