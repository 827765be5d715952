"""The numbers that a loop shows without being asked: its losses, and what it sends to a logger."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from typing import Any

import torch

from hpcjobs.libraries.patching import temporarily
from hpcjobs.training.frameworks.loop import marks


@contextlib.contextmanager
def noting_losses(note: Callable[[torch.Tensor], None]) -> Iterator[None]:
    backward = torch.Tensor.backward

    @functools.wraps(backward)
    def note_and_backward(loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        note(loss)
        return backward(loss, *args, **kwargs)

    # A compiled step is split at `backward` anyway, and must not be split again inside of this.
    with temporarily(torch.Tensor, "backward", torch.compiler.disable(note_and_backward)):
        yield


@contextlib.contextmanager
def noting_scaled(note: Callable[[Any, Any], None]) -> Iterator[None]:
    """`note` gets a loss with a gradient scaler's factor, and as the user knows it."""
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    scale = scaler.scale

    def scale_and_note(own: Any, outputs: Any) -> Any:
        scaled = scale(own, outputs)
        if not marks.is_compiling():
            note(scaled, outputs)
        return scaled

    with temporarily(scaler, "scale", scale_and_note):
        yield


def numbers_in(metrics: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{name}.")
        elif isinstance(value, Number) or (torch.is_tensor(value) and value.numel() == 1):
            yield f"{prefix}{name}", value if torch.is_tensor(value) or type(value) is int else float(value)  # type: ignore[arg-type]
