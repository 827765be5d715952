"""The order of a restore, under an adapter with no framework, no model at first, and data of no known length."""

import pytest

from support import forked
from support.user import SCRIPTS

# At each moment, what is as it was saved.
WITHOUT_A_CHECKPOINTER = """
BUILT
make_loaders
BEFORE_START_HOOKS
hooks
set_counters weights
on_restored weights optimizer script data rng
READY weights optimizer script data rng
"""
WITH_ONE = """
BUILT weights
make_loaders weights optimizer
BEFORE_START_HOOKS weights optimizer
hooks
set_counters weights optimizer
on_restored weights optimizer script data rng
READY weights optimizer script data rng
"""


@pytest.mark.parametrize(
    ("args", "order"), [([], WITHOUT_A_CHECKPOINTER), (["checkpointer"], WITH_ONE)], ids=["without", "with"]
)
def test_each_thing_comes_back_at_its_moment(tmp_path, args, order):
    straight = forked.run(tmp_path / "a", SCRIPTS / "fake_framework.py", args)
    cut = forked.run(tmp_path / "b", SCRIPTS / "fake_framework.py", args, "term@step:3")
    moments = [line.removeprefix("moment ") for line in cut.log.splitlines() if line.startswith("moment ")]
    assert moments == order.strip().splitlines(), cut.log
    assert straight.digest and (cut.digest, cut.exactness, cut.notices) == (straight.digest, "bitwise", [])
