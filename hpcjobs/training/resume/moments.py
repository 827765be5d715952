"""The state from which a part of the script ran, so that a resume can run it again: an epoch's start, or a loader's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from hpcjobs.training.resume.adapter import Adapter, Layout, State
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.storage import Tensors, tensors_of
from hpcjobs.training.resume.unwrapping import as_one
from hpcjobs.training.values import rng
from hpcjobs.training.values.in_place import fill_if_alike

# A call of a module can be seen, but not a plain read of a weight. So a small model's weights are kept in any case.
SMALL_MODEL = 8 << 20  # bytes
LARGEST_MODEL = 2 << 30


class Moments:
    def __init__(self, fit: Fit, adapter: Adapter) -> None:
        self._fit, self._adapter = fit, adapter

    def _weights(self) -> Tensors:
        is_whole = self._adapter.layout is Layout.REPLICATED
        return tensors_of(as_one(self._adapter.parts().modules)) if is_whole else {}

    def copy_of_weights(self, up_to: float = LARGEST_MODEL) -> Tensors:
        weights = self._weights()
        if sum(each.nbytes for each in weights.values()) > up_to:
            return {}
        return {name: each.detach().to("cpu", copy=True) for name, each in weights.items()}

    def now(self, with_weights_up_to: float) -> State:
        state, weights = self._fit.script_state.capture(for_data=True), self.copy_of_weights(with_weights_up_to)
        return {"state": state, "rng": rng.capture(), "weights": weights}

    @contextlib.contextmanager
    def noting(self, with_weights_up_to: int = 0) -> Iterator[State]:
        """Yield the moment at which a block begins. It also gets the weights if the block calls a module."""
        moment = self.now(with_weights_up_to)

        def keep_weights(*_: Any) -> None:
            hook.remove()
            moment["weights"] = self.copy_of_weights()

        with (
            contextlib.nullcontext() if moment["weights"] else (hook := register_module_forward_pre_hook(keep_weights))
        ):
            yield moment

    def go_back_to(self, moment: State) -> None:
        if moment["state"]:
            self._fit.load_script_state(moment["state"])
        self.put_weights(moment["weights"])
        rng.restore(moment["rng"])

    def put_weights(self, weights: Tensors) -> None:
        with torch.no_grad():
            for name, held in self._weights().items() if weights else ():
                fill_if_alike(held, weights.get(name))  # type: ignore[arg-type]
