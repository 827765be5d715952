"""Fingerprints of what an adapter restores, or the script builds anew. A resume compares them, and changes nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hpcjobs.runs.exactness import Reason
from hpcjobs.training.process.rank import Rank
from hpcjobs.training.session.session import Session
from hpcjobs.training.state.rng import has_cudnn_dropout
from hpcjobs.training.state.script.comparing import Difference
from hpcjobs.training.state.tensors import is_dense, samples_of


@dataclass
class Structure:
    session: Session
    fingerprints: Callable[[], dict[str, Any]]

    def state_dict(self) -> dict[str, Any]:
        return self.fingerprints()

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        session, resumed = self.session, self.session.resume_point
        # A finished fit's hooks have not run in this attempt, and new code may well differ.
        if state and not (resumed.resized or resumed.final or session.script_state.code_is_new):
            now = self.fingerprints()
            session.checks.report_all([Difference(name, "structure") for name in state if now.get(name) != state[name]])


def of_module(label: str, module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for name, part in module.named_modules():
        kind = getattr(type(part), "cls_to_become", None) or type(part)  # a lazy module changes its class
        yield f"{label}.{name}".rstrip("."), (kind.__name__, part.training)
    weights = {name: each for name, each in module.named_parameters() if is_dense(each) and each.numel()}
    sharing = defaultdict(list)
    for name, weight in weights.items():
        sharing[weight.data_ptr()].append(name)
    for (name, weight), sample in zip(weights.items(), samples_of(weights.values()), strict=True):
        hooks = len(weight._backward_hooks or ())
        numbers = {key: each for key, each in vars(weight).items() if type(each) in (int, float)}
        yield f"{label}.{name}", (str(weight.dtype), sample, sharing[weight.data_ptr()][0], hooks, numbers)


def tensors_of(optimizer: Any) -> list[torch.Tensor]:
    states = (each for state in optimizer.state.values() if isinstance(state, dict) for each in state.values())
    return [each for each in states if is_dense(each) and each.ndim]


def of_optimizer(optimizer: Any) -> tuple[list[str], int]:
    hooks = len(getattr(optimizer, "_optimizer_step_pre_hooks", ()))
    hooks += len(getattr(optimizer, "_optimizer_step_post_hooks", ()))
    return sorted({str(each.dtype) for each in tensors_of(optimizer)}), hooks


def report_cudnn_dropout(rank: Rank, module: torch.nn.Module) -> None:
    if rank.on_gpu and has_cudnn_dropout(module):
        rank.lower(Reason.CUDNN_DROPOUT)
