"""Notice a loss that is not finite, without making a step wait for the device."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from hpcjobs.errors import NonFiniteLoss
from hpcjobs.training.values.tensors import is_dense, local_part

# A gradient scaler skips such steps. If this many in a row do not help, the scale is not the trouble.
SKIPS_IN_A_ROW = 30


class NanGuard:
    """Stops a fit that has diverged, with its last healthy checkpoint intact."""

    def __init__(
        self, enabled: bool, on_loss: Callable[[float, int, int], None], on_capture: Callable[[], None]
    ) -> None:
        """`on_loss` gets each loss once it has reached the host, with the two counts that came with it."""
        self._enabled, self._on_loss, self._on_capture = enabled, on_loss, on_capture
        self._on_their_way: deque[tuple[Any, torch.Tensor, tuple[int, int, bool]]] = deque()
        self._in_a_row = 0

    def note(self, loss: object, steps_passed: int, step: int, is_scaled: bool) -> None:
        if not (isinstance(loss, torch.Tensor) and loss.is_floating_point()):
            return None
        if loss.is_cuda and torch.cuda.is_current_stream_capturing():  # it has no value, and no event may be asked
            return self._on_capture()
        loss = loss if loss.ndim == 0 else loss.detach().float().mean()
        if not loss.is_cuda:
            return self._judge(loss.item(), steps_passed, step, is_scaled)
        on_host, arrived = loss.detach().to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()
        self._on_their_way.append((arrived, on_host, (steps_passed, step, is_scaled)))
        return self._check(wait=False)

    def check_before_saving(self, model: torch.nn.Module, step: int) -> None:
        """A save must not keep what a bad step has left."""
        self._check(wait=True)
        if self._enabled and has_nan(model):
            raise NonFiniteLoss(f"the weights hold NaN after step {step}")

    def _check(self, wait: bool) -> None:
        while self._on_their_way and (wait or self._on_their_way[0][0].query()):
            arrived, on_host, details = self._on_their_way.popleft()
            arrived.synchronize()
            self._judge(on_host.item(), *details)

    def _judge(self, loss: float, steps_passed: int, step: int, is_scaled: bool) -> None:
        self._on_loss(loss, steps_passed, step)
        self._in_a_row = 0 if math.isfinite(loss) or not self._enabled else self._in_a_row + 1
        if self._in_a_row >= (SKIPS_IN_A_ROW if is_scaled else 1):
            how_often = f", {self._in_a_row} times in a row" if is_scaled else ""
            raise NonFiniteLoss(f"the loss is {loss} at step {step}{how_often}")


def has_nan(module: torch.nn.Module) -> bool:
    """A step whose loss was finite may still have had gradients that were not."""
    trained = [local_part(p) for p in module.parameters() if p.requires_grad and p.is_floating_point()]
    dense = [p.detach() for p in trained if is_dense(p) and p.numel()]
    # NaN gradients spread through whole rows and layers, so a sample of each tensor shows them.
    samples = [p.view(-1)[:: max(p.numel() // 61, 1) | 1] if p.is_contiguous() else p for p in dense]
    return any(bool(flag) for flag in [sample.isnan().any() for sample in samples])
