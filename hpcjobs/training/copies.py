"""Notice a script that is written for one process, but runs on several ranks, or that trains in a child process.

Ranks with no process group cannot talk. So each claims the digest of its weights in the run folder, and the second to
claim a digest knows that it is a copy. No rank waits for another.
"""

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.patching import around
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.event_types import Notice
from hpcjobs.runs.history import History
from hpcjobs.training import children
from hpcjobs.training.rank.among_commands import note_training
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.script_state.digests import digest

STEPS = 20
# Kernels that are not deterministic set copies apart by a little. This is a share of how far the weights have moved.
NEARLY_EQUAL = 0.01
_FIX = (
    "Submit with --gpus 1 on one node, or call init_process_group and use DistributedDataParallel. If copies are what "
    "you want, add --set allow_copies=true."
)


def watch_training(rank: Rank | None) -> None:
    """`rank` is None in a process that the script has started."""
    register_optimizer_step_post_hook(_Steps(rank).note)
    if not dist.is_available():
        return

    @around(resolve("torch", "distributed.distributed_c10d"), "rendezvous")
    def note_group(meet: Callable[..., Any], url: str, number: int = -1, size: int = -1, **kwargs: Any) -> Any:
        with ignoring(OSError, KeyError, ValueError):
            place = (
                int(os.environ["RANK"]) if number < 0 else number,
                int(os.environ["WORLD_SIZE"]) if size < 0 else size,
            )
            if rank is None or os.getpid() != rank.pid:
                children.note_group(*place)
            else:
                rank.has_other_group = place != (rank.number, rank.world_size)
        return meet(url, number, size, **kwargs)


class _Steps:
    """Follows a process's first optimizer steps."""

    def __init__(self, rank: Rank | None) -> None:
        self._begin(rank)
        os.register_at_fork(after_in_child=lambda: self._begin(None))

    def _begin(self, rank: Rank | None) -> None:
        self._rank, self._count = rank, STEPS if rank and rank.world_size == 1 else 0
        self._optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # in a fixed order
        self._at_first_step: Any = None  # a sample of the weights

    def note(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._count < STEPS:
            torch.compiler.disable(self._note)(optimizer)  # the script may have compiled its optimizer's step

    def _note(self, optimizer: torch.optim.Optimizer) -> None:
        self._count += 1
        with ignoring(Exception):  # whatever an unusual optimizer or weight may raise
            self._optimizers[optimizer] = None
            if self._count == 1 and self._rank is None:
                self._rank = _rank_that_trains_here()
            if self._count == 1 and self._rank and not _has_group():
                self._at_first_step = _sample(optimizer)
            if self._count == STEPS and self._rank and _may_be_a_copy(self._rank):
                self._compare(self._rank)
                self._compare_roughly(self._rank)

    def _compare(self, rank: Rank) -> None:
        held = digest([(type(each).__name__, each.param_groups) for each in self._optimizers])
        if held is None:
            return
        first = choose_once(rank.run, Choice.WEIGHTS, held, rank.config.attempt, value=rank.number)
        if first != rank.number:
            children.stop_run(
                rank,
                f"Ranks {first} and {rank.number} are copies of one training: they have no process group, and equal "
                f"weights after {STEPS} steps. {_FIX}",
                ErrorCode.COPIES,
            )

    def _compare_roughly(self, rank: Rank) -> None:
        """Ranks that differ on purpose may be this close too, so it is only a notice."""
        optimizer = next(iter(self._optimizers))
        moved = _sample(optimizer) - self._at_first_step
        settings = digest([len(moved), *({**group, "params": None} for group in optimizer.param_groups)])
        own = rank.number, moved.tolist()
        first, theirs = choose_once(rank.run, Choice.WEIGHTS, settings, rank.config.attempt, value=own)
        apart, has_moved = (moved - moved.new_tensor(theirs)).abs(), moved != 0
        is_near = first != rank.number and (apart < NEARLY_EQUAL * moved.abs())[has_moved].float().mean() > 0.5
        if is_near and choose_once(rank.run, Choice.WEIGHTS, "nearly", 0, value=rank.number) == rank.number:
            rank.notice(
                f"Ranks {first} and {rank.number} have no process group, and nearly equal weights after {STEPS} steps. "
                f"They are probably copies of one training. {_FIX}",
                from_any_rank=True,
            )


def _sample(optimizer: torch.optim.Optimizer) -> torch.Tensor:
    weights = [each.detach().flatten() for group in optimizer.param_groups for each in group["params"]]
    return torch.cat([each[:: len(each) // 16 + 1].double().cpu() for each in weights[:: len(weights) // 32 + 1]])


def _has_group() -> bool:
    # Not `is_initialized`, which is hidden while one device evaluates alone.
    group = dist.group.WORLD if dist.is_available() else None
    return group is not None and group.size() > 1


def _rank_that_trains_here() -> Rank | None:
    """Return this child's rank, unless that trains by itself and the child only helps."""
    rank = None if torch.utils.data.get_worker_info() else children.parent_rank()
    if rank is None or rank.record.trained or rank.record.stop_aware:
        return None
    if (
        rank.world_size == 1
        and not (rank.command or rank.spec.is_submitits or rank.spec.allow_copies)
        and children.is_spawned()
    ):
        children.go_on_as_command(rank)
    note_training(rank)
    if rank.number == 0 and choose_once(rank.run, Choice.CHILD, rank.config.attempt, value=rank.pid) == rank.pid:
        text = (
            "The training runs in a process that the script has started, where hpcjobs cannot resume it. It can if "
            "that is started by mp.spawn or torchrun, or if you submit its script, or a shell script that runs it."
        )
        rank.say(text)
        rank.events.write(Notice, text=text, outside_fit=True)
    return rank


def _may_be_a_copy(rank: Rank) -> bool:
    if rank.world_size == 1 or rank.spec.allow_copies or _has_group():
        return False
    # After a restart, ranks that did differ may have loaded the same checkpoint.
    earlier = History.of(rank.run).attempts if rank.config.attempt > 1 else []
    return not any(each.trained and each.world_size != 1 and each.code != ErrorCode.COPIES for each in earlier)
