"""Copies from the device to shared memory, and what is resumed from them."""

import subprocess
import sys

import pytest
import torch

from support.user import ROOT, assert_identical

COPY = """
import os, sys, torch
from types import SimpleNamespace
from hpcjobs.node.memory_slots import Slot
from hpcjobs.training.checkpoints.memory import RankMemory
from hpcjobs.training.rank.cpu_group import CpuGroup

device = sys.argv[1]
config = SimpleNamespace(memory_slots=[Slot.create(1).descriptors] , memory_ran_out=False, rehearsal_pass=None)
spec = SimpleNamespace(memory_checkpoints="auto")
rank = SimpleNamespace(config=config, spec=spec, world_size=1, nodes=1, number=0, local_rank=0, now=lambda: 0)
rank.on_gpu = device == "cuda"
source = torch.zeros(1 << 24, device=device)
memory = RankMemory(rank, CpuGroup())
target = torch.frombuffer(memory.mapped(0, source.nbytes), dtype=source.dtype, count=len(source))
assert device == "cpu" or target.is_pinned()
for _ in range(200):  # on a GPU, these are still queued when the copy begins
    source += 1
memory.copy([(target, source)])
source += 1
assert bool((target == 200).all())
memory.close()
assert device == "cpu" or not target.is_pinned()
"""


def test_buffers_are_pinned_and_a_copy_holds_the_values_of_its_moment(person, device):
    subprocess.run([sys.executable, "-c", COPY, device], cwd=ROOT, env=person.env, check=True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("traits", "nodes", "from_memory"),
    [
        ("", 1, True),
        ("validates", 2, True),
        ("fsdp2 average sums", 2, True),
        ("tensor_parallel", 2, True),
        ("fsdp", 2, False),
    ],
)
def test_a_crash_goes_on_from_memory_and_a_stop_from_the_disk(person, device, traits, nodes, from_memory):
    command = ["wide.py", "--nodes", nodes, "--gpus", 1, "--seed", 7, "--deterministic", "--checkpoint-every", "4steps"]
    command += ["--set", "memory_checkpoints=2steps"]
    run = person.submit(*command, args=traits.split(), faults="raise@batch:8,term@batch:13")
    straight = person.submit(*command, args=traits.split())
    assert run.wait()["exactness"] == straight.wait()["exactness"] == "bitwise"
    crash, stop = ((event["step"], event["from_memory"]) for event in run.events("fit_started")[1:])
    assert crash == (6 if from_memory else 4, from_memory) and not stop[1]
    assert all(each["stall_seconds"] < each["seconds"] for each in straight.events("checkpoint_saved")[:-1])
    assert f"on {device}" in run.logs()
    assert_identical(run, straight, nodes, every_batch=False)
    for path in run.folder.glob("checkpoints/*/meta.pt"):  # each rank would put what is on a GPU on the first one
        script = "import sys, torch; ours = torch.load(sys.argv[1], weights_only=False)['hpcjobs']; "
        script += "assert not any(each.is_cuda for each in ours['tensors'].values())"
        subprocess.run([sys.executable, "-c", script, path], env=person.env, check=True)


@pytest.mark.thorough
def test_a_gpus_checkpoint_is_exported_and_resumed_where_there_is_none(person, tmp_path):
    run = person.submit("wide.py", "--gpus", 1, "--set", "max_attempts=1", faults="term@batch:5")
    run.wait("stopped")
    person.env["CUDA_VISIBLE_DEVICES"] = ""
    person.run("export", run.id, "--out", tmp_path / "weights.pt")
    assert torch.load(tmp_path / "weights.pt")["head.weight"].shape == (2, 128)
    run.resume("--device", "cpu")
    assert run.wait()["steps_redone"] == 0 and "on cpu" in run.logs()
