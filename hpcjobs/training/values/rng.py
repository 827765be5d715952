"""Random generators: the global ones, and those that objects hold."""

import contextlib
import ctypes
import marshal
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hpcjobs.training.rank.rank import Rank

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
States = dict[str, bytes]  # of the global generators


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed would reseed every GPU, and takes far longer.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        (torch.cuda.manual_seed_all if has_several_gpus() else torch.cuda.manual_seed)(seed)


def has_several_gpus() -> bool:
    return Rank.current is not None and Rank.current.has_spare_gpus


class _Numpy:
    """NumPy takes 20 µs to give its state, which each batch of a stream needs twice. Its memory shows a change in 1."""

    _known = b"", b""  # the memory, and the state
    _SIZE = 4 * 625  # the key, and the position in it

    @classmethod
    def state(cls) -> bytes:
        bits = getattr(np.random, "get_bit_generator", lambda: None)()  # from NumPy 1.24 on
        memory = ctypes.string_at(bits.ctypes.state_address, cls._SIZE) if type(bits) is np.random.MT19937 else None
        if memory == cls._known[0]:
            return cls._known[1]
        state: Any = np.random.get_state(legacy=False)
        pickled = pickle.dumps(state, 4)
        if memory and not state["has_gauss"]:  # a spare normal variate is drawn with no change of that memory
            cls._known = memory, pickled
        return pickled

    @classmethod
    def set_state(cls, pickled: bytes) -> None:
        cls._known = b"", b""
        np.random.set_state(pickle.loads(pickled))


def capture() -> States:
    python = marshal.dumps(random.getstate(), 2)  # a pickler that looks at each object would meet 625
    state = {"python": python, "numpy": _Numpy.state(), "torch": torch.get_rng_state().numpy().tobytes()}
    if torch.cuda.is_initialized():  # never in a forked worker
        state["gpu"] = torch.cuda.get_rng_state().numpy().tobytes()
        others = set(range(torch.cuda.device_count())) - {torch.cuda.current_device()} if has_several_gpus() else ()
        state |= {f"gpu{index}": torch.cuda.get_rng_state(index).numpy().tobytes() for index in sorted(others)}
    return state


def restore(states: States) -> None:
    """Set those that are given."""
    for name, state in states.items():
        if name == "python":
            random.setstate(marshal.loads(state))
        elif name == "numpy":
            _Numpy.set_state(state)
        elif name == "torch":
            torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif torch.cuda.is_initialized() and int(name[3:] or 0) < torch.cuda.device_count():
            torch.cuda.set_rng_state(
                torch.frombuffer(bytearray(state), dtype=torch.uint8), int(name[3:]) if name[3:] else "cuda"
            )


@contextlib.contextmanager
def fork(seed: int | None = None) -> Iterator[None]:
    """Run a block, under `seed` if one is given, and leave the global streams as they were."""
    before = capture()
    if seed is not None:
        seed_all(seed)
    try:
        yield
    finally:
        # cuDNN sets up its dropout anew whenever the GPU's generator has been set.
        restore({name: before[name] for name, now in capture().items() if before.get(name, now) != now})


def is_generator(value: object) -> bool:
    return issubclass(type(value), GENERATOR_TYPES) and not issubclass(type(value), random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        spawned = getattr(getattr(generator.bit_generator, "seed_seq", None), "n_children_spawned", 0)
        return {**generator.bit_generator.state, "spawned": spawned}
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def pickled_state(generator: Any) -> bytes:
    state = state_of(generator)
    return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state, 4)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        if (behind := state.get("spawned", 0) - state_of(generator)["spawned"]) > 0:
            generator.spawn(behind)
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(torch.as_tensor(state, device="cpu") if isinstance(generator, torch.Generator) else state)


def set_state_if_generator(value: object, state: Any) -> None:
    if is_generator(value):
        set_state(value, state)
