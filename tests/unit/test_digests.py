from dataclasses import dataclass

import numpy as np
import pytest
import torch

from hpcjobs.training.state.digests import digest
from hpcjobs.training.state.packing import pack, unpack


@dataclass
class Batch:
    inputs: object


WRAPPERS = [lambda value: value, lambda value: [value, 1], lambda value: {"a": {"b": (value,)}}, Batch]
NEIGHBOURS = [
    (torch.ones(3), torch.nextafter(torch.ones(3), torch.tensor([1.0, 1.0, 2.0]))),
    (torch.tensor(0.0), torch.tensor(-0.0)),
    (torch.ones(2, dtype=torch.bfloat16), torch.tensor([1, 1.01], dtype=torch.bfloat16)),
    (torch.tensor([True, False]), torch.tensor([False, True])),
    (np.arange(3), np.array([0, 2, 1])),
    (np.array(["a", 1], dtype=object), np.array(["a", 2], dtype=object)),
    ([1, 23], [12, 3]),
    ((1, 23), (12, 3)),
    ({"a": 1, "b": 2}, {"a": 2, "b": 1}),
    (b"ab", b"ac"),
    ("1", 1),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(("one", "other"), NEIGHBOURS)
def test_the_smallest_difference_shows(wrap, one, other):
    assert digest(wrap(one)) != digest(wrap(other))
    assert digest(wrap(one)) == digest(wrap(unpack(pack(one, {}), {}, torch.device("cpu"))))


def test_memory_layout_and_the_order_of_keys_do_not():
    matrix = torch.arange(6.0).reshape(2, 3)
    assert digest(matrix.t().contiguous().t()) == digest(matrix.clone().requires_grad_()) == digest(matrix)
    assert digest({"a": 1, 2: 3}) == digest({2: 3, "a": 1})


def test_live_objects_are_packed_by_name():
    then, now = object(), object()
    assert unpack(pack({"by": then}, {"strategy": then}), {"strategy": now}, torch.device("cpu")) == {"by": now}
