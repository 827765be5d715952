import datetime
import hashlib
import socket
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image

from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.script_state.packing import pack, unpack


@dataclass
class Batch:
    inputs: object


class Ordinary:
    __slots__ = ("inputs",)

    def __init__(self, inputs):
        self.inputs = inputs


WRAPPERS = [lambda value: value, lambda value: [value, 1], lambda value: {"a": {"b": (value,)}}, Batch, Ordinary]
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
    ({1, 2}, {1, 3}),
    (torch.zeros(2, 3), torch.zeros(3, 2)),
    (torch.eye(2).to_sparse(), torch.ones(2, 2).to_sparse()),
    (datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)),
    (Image.new("L", (2, 2), 0), Image.new("L", (2, 2), 1)),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(("one", "other"), NEIGHBOURS)
def test_the_smallest_difference_shows(wrap, one, other):
    assert digest(wrap(one)) != digest(wrap(other))
    assert digest(wrap(one)) == digest(wrap(unpack(pack(one, {}), {}, torch.device("cpu"))))


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("unknown", [hashlib.sha1(), (number for number in range(3)), socket.socket()], ids=type)
def test_what_cannot_be_read_has_no_digest(wrap, unknown):
    assert digest(wrap(unknown)) is None


def test_memory_layout_and_the_order_of_a_set_do_not():
    matrix = torch.arange(6.0).reshape(2, 3)
    assert digest(matrix.t().contiguous().t()) == digest(matrix.clone().requires_grad_()) == digest(matrix)
    assert list({0, 8}) != list({8, 0}) and digest({0, 8}) == digest({8, 0})


def test_live_objects_are_packed_by_name():
    then, now = object(), object()
    assert unpack(pack({"by": then}, {"strategy": then}), {"strategy": now}, torch.device("cpu")) == {"by": now}
