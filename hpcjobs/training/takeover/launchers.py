"""Other launchers read their options and their config files themselves. We step in where they would start processes."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hpcjobs.libraries.patching import around
from hpcjobs.node import requests
from hpcjobs.training import children
from hpcjobs.training.rank.import_hooks import when_imported
from hpcjobs.training.takeover import proxy, torchrun

if TYPE_CHECKING:
    from hpcjobs.training.rank.rank import Rank


@functools.cache
def install() -> None:
    when_imported("torch.distributed.launcher.api", _take_over_torchrun)
    when_imported("accelerate.utils.launch", _take_over_accelerate)
    when_imported("deepspeed.launcher.runner", _take_over_deepspeed)


def begin(job: requests.Job, program: str, args: list[str]) -> None:
    """A launcher is about to run. If it must, the ranks' torch is imported while it imports its own."""
    if program in torchrun.NAMES and (line := torchrun.read(job, program, args)):
        try:
            as_torchrun(*line)
        except SystemExit as request:
            proxy.exit_as(int(request.code or 0))
        proxy.exit_as(0)
    place, env = proxy.tasks_of_step(), dict(os.environ)
    if not program.startswith(("deepspeed", "ds")) and max(job["gpus"], job["tasks"]) > 1:
        env.setdefault("OMP_NUM_THREADS", "1")
    connection = proxy.connect(job)
    if place.task == 0:
        spreads = place.step is None and job["nodes"] > 1
        warm = requests.Warm(kind="warm", caller=proxy.caller(), python=[sys.executable], env=env, spreads=spreads)
        requests.send(connection, warm)
    connection.detach()  # while it is open, the job does not end


def launch(command: list[str], env: dict[str, str], each: int, nodes: int, adds: dict[str, str]) -> None:
    """Run a Python command as ranks, as many as a launcher asks for or the user's settings say.

    It returns once they have finished, and raises LeftAlone if the launcher has to start them after all.
    """
    job, (python, words) = requests.this_job(), proxy.split_command(command)
    if job is None:
        children.note_launcher()
    if job is None or requests.LEFT_ALONE in os.environ:
        raise proxy.LeftAlone
    try:
        if not words or not os.path.basename(python[0]).startswith("python"):
            raise proxy.LeftAlone("its launcher is told to start something other than a Python script")
        place, spreads = proxy.tasks_of_step(), False
        if place.nodes == 1 and job["nodes"] > 1 and (nodes > 1 or (job["uses_all_nodes"] and place.step is None)):
            # The shell either starts a step on each node, or has only this one.
            spreads = place.step is None
            place = place._replace(step="of each node", node=None, nodes=job["nodes"])
        ours = job["processes"] or each
        if (ours, place.nodes) != (each, nodes) and place.task == 0 and not place.node:
            from hpcjobs.training.takeover.bookkeeping import tell

            tell(job, f"The launcher asks for {nodes} x {each} processes, and gets the job's {place.nodes} x {ours}.")
        ranks = ours if ours * place.nodes > 1 or adds else None
        env = {name: value for name, value in env.items() if name != children.PARENT}
        status = proxy.run(job, [word for word in python if word != "-u"], words, env, place, ranks, adds, spreads)
    except proxy.LeftAlone as why:
        proxy.leave_alone(job, words or command, why)
        raise
    if status:
        sys.exit(status)


def as_torchrun(command: list[str], each: int, nodes: int, adds: dict[str, str]) -> None:
    job = requests.this_job()
    threads = {"OMP_NUM_THREADS": "1"} if ((job and job["processes"]) or each) > 1 else {}
    launch(command, {**threads, **os.environ}, each, nodes, adds)


def start_again_as_ranks(rank: "Rank", each: int, nodes: int) -> None:
    """For a framework that would start the other ranks itself. This returns only if the process stays the only one."""
    from hpcjobs.node.shared_state import Ending

    assert rank.command
    if (job := requests.this_job()) and (job["processes"] or each) * min(nodes, job["nodes"]) > rank.world_size:
        with contextlib.suppress(proxy.LeftAlone):
            launch([sys.executable, *rank.command["words"]], dict(os.environ), each, nodes, {})
            rank.record_ending(Ending.FINISHED)
            os._exit(0)


def _take_over_torchrun(api: ModuleType) -> None:
    """torch.distributed.launch, Accelerate and Fabric end here too."""

    @around(api, "launch_agent")
    def as_ranks(
        start: Callable[..., Any], config: Any, entrypoint: Any, args: list[Any], *more: Any, **named: Any
    ) -> Any:
        # --run-path gives a function that runs the script.
        is_a_script = getattr(entrypoint, "__name__", "") == "run_script_path"
        try:
            command = [sys.executable if is_a_script else str(entrypoint), *map(str, args)]
            as_torchrun(
                command, config.nproc_per_node, config.max_nodes, torchrun.variables(config.role, config.max_restarts)
            )
        except proxy.LeftAlone:
            return start(config, entrypoint, args, *more, **named)
        return {}


def _take_over_accelerate(utils: ModuleType) -> None:
    """Where it finds no GPUs or was not told of several, it starts one plain process. Our flags may ask for more."""

    @around(utils, "prepare_simple_launcher_cmd_env")
    def as_ranks(prepare: Callable[..., Any], args: Any) -> Any:
        command, env = prepare(args)
        try:
            launch(command, env, 1, args.num_machines or 1, {})
        except proxy.LeftAlone:
            return command, {**env, requests.LEFT_ALONE: "1"}
        sys.exit(0)


def _take_over_deepspeed(runner: ModuleType) -> None:
    """It would count the machine's devices, and reach other nodes by ssh."""

    @around(runner, "main")
    def as_ranks(main: Callable[..., Any], given: list[str] | None = None) -> Any:
        args, job, env = runner.parse_args(given), requests.this_job(), dict(os.environ)
        if job is None:
            children.note_launcher()
        if job is None or args.autotuning:
            return main(given)
        hosts = runner.fetch_hostfile(args.hostfile) or {}
        listed = args.include.partition("localhost:")[2].split(",") if "localhost:" in args.include else []
        if listed and not job["processes"]:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(listed)
        visible = len(env["CUDA_VISIBLE_DEVICES"].split(",")) if env.get("CUDA_VISIBLE_DEVICES") else job["gpus"]
        each = args.num_gpus if args.num_gpus > 0 else len(listed) or min(hosts.values(), default=visible) or 1
        python = [] if args.no_python else [sys.executable, *["-m"] * args.module]
        own = [] if args.no_local_rank else [f"--local_rank={requests.LOCAL_RANK}"]
        adds = {"LOCAL_SIZE": "${each}", "CROSS_RANK": "${node}", "CROSS_SIZE": "${nodes}"}
        try:
            command = [*python, args.user_script, *own, *args.user_args]
            return launch(command, env, each, args.num_nodes if args.num_nodes > 0 else len(hosts) or 1, adds)
        except proxy.LeftAlone:
            return main(given)
