"""What is drawn aside never shows in the global streams."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hpcjobs.training.values import rng

STEPS = {
    "nothing": lambda: None,
    "uniform": np.random.rand,
    "normal": np.random.randn,
    "a whole block": lambda: np.random.rand(312).sum(),
    "reseed": lambda: np.random.seed(3),
}


@pytest.mark.skipif(not hasattr(np.random, "set_bit_generator"), reason="the test needs NumPy 1.24")
@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("aside", ["nothing", "normal", "a whole block"])
@given(names=st.lists(st.sampled_from(list(STEPS)), max_size=12))
@example(names=["normal", "normal", "nothing", "normal"])
@example(names=["uniform", "a whole block", "uniform"])
def test_numpys_stream_goes_on_as_if_nothing_was_drawn_aside(bits, aside, names):
    def draws(between):
        np.random.set_bit_generator(bits(1))
        return [(between(), STEPS[name]())[1] for name in [*names, "normal"]]

    def draw_aside():
        with rng.fork(seed=9):
            STEPS[aside]()

    original = np.random.get_bit_generator()
    try:
        assert draws(draw_aside) == draws(lambda: None)
    finally:
        np.random.set_bit_generator(original)
