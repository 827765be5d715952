"""Random generators: the global ones, and those that objects hold."""

import contextlib
import ctypes
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class _Data:
    has_gpu = True  # whether loaders get a stream of their own there too


def has_cudnn_dropout(model: torch.nn.Module) -> bool:
    recurrent = (part for part in model.modules() if isinstance(part, torch.nn.RNNBase))
    return torch.backends.cudnn.enabled and any(each.dropout and each.num_layers > 1 for each in recurrent)


def note_model(model: torch.nn.Module) -> None:
    """cuDNN sets up its dropout anew, which is slow, whenever the GPU's generator has been set."""
    _Data.has_gpu = not has_cudnn_dropout(model)


def _uses_gpu(for_data: bool) -> bool:
    return (_Data.has_gpu or not for_data) and torch.cuda.is_initialized()  # never in a forked worker


def seed_all(seed: int, for_data: bool = False) -> None:
    random.seed(seed)
    _Numpy.seed(seed)
    # torch.manual_seed would reseed every GPU, and takes far longer.
    torch.default_generator.manual_seed(seed)
    if _uses_gpu(for_data):
        torch.cuda.manual_seed(seed)


class _Numpy:
    """NumPy takes 50 µs to give and take its state, which each batch needs. Through its memory that takes 5.

    That memory lacks one thing, a spare normal variate, so it stands only for states that have none.
    """

    _known: tuple[bytes, Any] | None = None  # the state that was last set, as memory and as NumPy gives it
    _seeded: bytes | None = None
    _SIZE = 4 * 625  # the key, and the position in it

    @staticmethod
    def _address() -> int | None:
        bits = getattr(np.random, "get_bit_generator", lambda: None)()  # from NumPy 1.24 on
        return bits.ctypes.state_address if isinstance(bits, np.random.MT19937) else None

    @classmethod
    def _memory(cls) -> bytes:
        return ctypes.string_at(address, cls._SIZE) if (address := cls._address()) else b""

    @classmethod
    def seed(cls, seed: int) -> None:
        np.random.seed(seed)
        cls._seeded = cls._memory()

    @classmethod
    def get_state(cls) -> Any:
        return cls._known[1] if cls._known and cls._known[0] == cls._memory() else np.random.get_state()

    @classmethod
    def set_state(cls, state: Any) -> None:
        if cls._known and state is cls._known[1] and cls._seeded == cls._memory() and (address := cls._address()):
            ctypes.memmove(address, cls._known[0], cls._SIZE)
        elif isinstance(state, tuple):
            np.random.set_state((state[0], state[1].tolist(), *state[2:]))  # it reads a list several times quicker
            cls._known = (memory, state) if not state[3] and (memory := cls._memory()) else None
        else:  # the script has set another bit generator
            np.random.set_state(state)


def capture(for_data: bool = False) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": _Numpy.get_state(), "torch": torch.get_rng_state()}
    if _uses_gpu(for_data):
        state["gpu"] = torch.cuda.get_rng_state()
    return state


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    _Numpy.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "gpu" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["gpu"])


@contextlib.contextmanager
def fork(seed: int | None = None, for_data: bool = True) -> Iterator[None]:
    """Run a block, under `seed` if one is given, and leave the global streams as they were."""
    before = capture(for_data)
    if seed is not None:
        seed_all(seed, for_data)
    try:
        yield
    finally:
        restore(before)


class PrivateRng:
    """Global generators of a stream's own: what it draws neither depends on nor moves the model's."""

    def __init__(self, seed: int) -> None:
        with fork(seed):
            self._state = capture(for_data=True)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with fork():
            restore(self._state)
            try:
                yield
            finally:
                self._state = capture(for_data=True)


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


def set_state_if_generator(value: object, state: Any) -> None:
    if is_generator(value):
        set_state(value, state)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
