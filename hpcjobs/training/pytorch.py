"""Make torch ready for the script: its seed, its device, and sums in a fixed order."""

import dataclasses
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from hpcjobs.debug import ignoring
from hpcjobs.libraries.internals import mismatch, resolve
from hpcjobs.libraries.patching import around
from hpcjobs.node.rank_config import VISIBLE_DEVICES
from hpcjobs.node.stack_sampler import Sampler
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.copies import watch_training
from hpcjobs.training.rank import build_locks
from hpcjobs.training.rank.own_training import OwnTraining
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.takeover import launchers, spawning


def set_up_torch(rank: Rank, given: Mapping[str, str], sampler: Sampler, own: OwnTraining) -> None:
    """`given` is the environment in which the script started."""
    for name in VISIBLE_DEVICES if rank.has_variables or rank.spec.device == "cpu" else ():
        if os.environ.get(name) != given.get(name):
            rank.notice(f"The script sets {name}; the job's allocation overrides that.")
            os.environ.pop(name, None)
            os.environ.update({name: given[name]} if name in given else {})
    if rank.command:
        _set_up_command(rank)
    if rank.on_gpu and rank.has_variables:
        torch.cuda.set_device(rank.local_rank)
        torch.cuda.init()
        sampler.gpu_is_busy = functools.partial(_has_work, torch.cuda.default_stream())
        _watch_allocator_settings(rank)
    elif rank.on_gpu:  # the script chooses its device, and may fork before it does
        register_optimizer_step_post_hook(lambda *_: None if sampler.gpu_is_busy else _watch_gpu(sampler))
    torch.manual_seed(rank.seed)
    launchers.install()
    _report_own_seeding(rank)
    if rank.spec.deterministic:
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
    problem = mismatch("torch")
    if not problem:
        watch_training(rank)  # first, as the other hooks record that the rank has trained

    def note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        rank.timer.own_step()
        own.on_optimizer_step(optimizer)

    register_optimizer_step_post_hook(torch._disable_dynamo(note_step))  # the script may have compiled the step
    own.watch_torch(torch)
    if problem:  # nothing is resumed then
        rank.lower(Reason.UNTESTED_LIBRARY, problem=problem)
        return
    with ignoring(ImportError):  # without NumPy, no adapter runs either
        from hpcjobs.training.loaders import iterators

        iterators.install()
    build_locks.install(resolve("torch", "utils.file_baton"))
    if rank.nodes > 1 and rank.has_variables:
        _keep_rendezvous_address(rank, given["MASTER_ADDR"])
    around(DistributedDataParallel, "register_comm_hook")(_keep_comm_hook)
    if rank.world_size > 2:
        _fix_gradient_buckets()
    elif rank.world_size == 2:  # a sum of two is the same in any layout, but a hook may keep a state for each bucket
        around(DistributedDataParallel, "register_comm_hook")(_with_final_buckets)


def _set_up_command(rank: Rank) -> None:
    """Its launcher knows nothing of this torch."""
    spec = rank.spec
    has_gpus = spec.device != "cpu" and spec.gpus > 0 and torch.cuda.is_available()
    kind = ("rocm" if torch.version.hip else "cuda") if has_gpus else "cpu"
    rank.config = dataclasses.replace(rank.config, device=kind)
    if (
        not has_gpus
        and spec.device != "cpu"
        and spec.gpus
        and os.environ.get("CUDA_VISIBLE_DEVICES")
        and spec.scheduler == "slurm"
    ):
        rank.notice(f"The job has GPUs, but torch {torch.__version__} in {sys.prefix} sees none.")
    if "OMP_NUM_THREADS" not in os.environ:
        # A sum's order follows the thread count, so it must not change with the node that an attempt gets.
        key = rank.world_size // rank.nodes, spec.cpus
        threads = choose_once(rank.run, Choice.TORCH_THREADS, *key, value=torch.get_num_threads())
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
    spawning.install(rank, torch)


def _watch_gpu(sampler: Sampler) -> None:
    if torch.cuda.is_initialized():
        sampler.gpu_is_busy = functools.partial(_has_work, torch.cuda.default_stream())


def _keep_rendezvous_address(rank: Rank, address: str) -> None:
    """Scripts written for one machine name localhost, where the other nodes' ranks would wait in vain for rank 0."""

    @around(resolve("torch", "distributed.rendezvous"), "_create_c10d_store")
    def at_first_node(
        create: Callable[..., Any], host: str, port: int, number: int, size: int, *args: Any, **kwargs: Any
    ) -> Any:
        if (number, size) == (rank.number, rank.world_size) and host != address:
            rank.notice(f"The script's MASTER_ADDR, {host}, was overridden by the job's first node, {address}.")
            host = address
        return create(host, port, number, size, *args, **kwargs)


def _report_own_seeding(rank: Rank) -> None:
    def seed_and_report(seed: Callable[[], int]) -> int:
        rank.lower(Reason.SYSTEM_SEED)
        return seed()

    for module in (torch, torch.random):
        around(module, "seed")(seed_and_report)


def _has_work(stream: torch.cuda.Stream) -> bool:
    try:
        return not stream.query()
    except RuntimeError:
        return True


def _watch_allocator_settings(rank: Rank) -> None:
    """Under plain Python, CUDA would start later, and so still read them."""

    def settings() -> dict[str, str]:
        return {name: text for name, text in os.environ.items() if re.fullmatch(r"PYTORCH_\w*ALLOC_CONF", name)}

    def check() -> None:
        for name, _text in settings().items() - at_start.items():
            rank.notice(f"{name} was set after CUDA had started, and has no effect. Set it in the job's `env`.")

    at_start, steps = settings(), itertools.count()
    register_optimizer_step_post_hook(lambda *_: None if next(steps) else check())


def _fix_gradient_buckets() -> None:
    """Give DDP its final gradient buckets from the start.

    Left alone, it sums the first step of each process in one layout and the later ones in another.
    From three ranks up the layout decides the order of the additions, so a resumed step would
    differ in its last bits. The rebuild that we force takes the parameters as listed, so they are
    listed last to first: about the order in which their gradients arrive, which keeps
    communication overlapping with the backward pass. So the indices in DDP's error about unused parameters count
    from the last parameter.
    """

    @around(DistributedDataParallel, "_build_params_for_reducer")
    def last_to_first(build: Callable[..., Any], ddp: Any) -> Any:
        parameters, expect_sparse = build(ddp)
        return (parameters, expect_sparse) if ddp.find_unused_parameters else (parameters[::-1], expect_sparse[::-1])

    around(DistributedDataParallel, "__init__")(_with_final_buckets)


def _keep_comm_hook(register: Callable[..., None], ddp: Any, state: Any, hook: Any) -> None:
    """Before torch 2.3, only compiled code holds the hook's state, where no checkpoint would find it."""
    register(ddp, state, hook)
    vars(ddp).setdefault("_comm_hooks", [(hook, state)])


def _with_final_buckets(method: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
    method(ddp, *args, **kwargs)
    if hasattr(ddp, "reducer") and not ddp._has_rebuilt_buckets:
        ddp.reducer._push_all_rebuilt_params()
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
