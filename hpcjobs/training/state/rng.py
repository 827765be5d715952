"""Random generators: the three global ones, and those that objects hold."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def seed_cpu(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed would reseed the GPUs too, and takes far longer.
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    seed_cpu(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def capture(gpu: bool = True) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if gpu and torch.cuda.is_initialized():
        state["gpu"] = torch.cuda.get_rng_state()
    return state


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(_quick_to_read(state["numpy"]))
    torch.set_rng_state(state["torch"])
    if "gpu" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["gpu"])


def _quick_to_read(numpy_state: Any) -> Any:
    """NumPy reads the key item by item, which is several times quicker from a list. A step pays for this."""
    if not isinstance(numpy_state, tuple):  # the script has set another bit generator
        return numpy_state
    return (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:])


@contextlib.contextmanager
def fork(seed: int | None = None, gpu: bool = False) -> Iterator[None]:
    """Run a block, under `seed` if one is given, and leave the global streams as they were."""
    before = capture(gpu)
    if seed is not None:
        (seed_all if gpu else seed_cpu)(seed)
    try:
        yield
    finally:
        restore(before)


class PrivateRng:
    """Global generators of a stream's own: what it draws neither depends on nor moves the model's."""

    def __init__(self, seed: int) -> None:
        with fork(seed):
            self._state = capture(gpu=False)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with fork():
            restore(self._state)
            try:
                yield
            finally:
                self._state = capture(gpu=False)


def is_generator(value: object) -> bool:
    return isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
