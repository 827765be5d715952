"""The simulated GPU must be strict where a real one is, or the tests that run on it could not fail."""

import subprocess
import sys

import pytest

from support.simulated import give_gpus

pytestmark = pytest.mark.simulated_gpu
STRICT = """
import os, subprocess, pytest, simulated_gpu, torch, torch.distributed as dist

first, second = torch.ones(4, device="cuda"), torch.ones(4, device="cuda:1")
for wrong in (lambda: first + second, lambda: first + torch.ones(4), first.numpy):
    pytest.raises((RuntimeError, TypeError), wrong)

states = lambda: [torch.get_rng_state(), *torch.cuda.get_rng_state_all()[:2]]
before = states()
second.normal_()
assert list(map(torch.equal, before, states())) == [True, True, False]

waits, on_host = simulated_gpu.waits(), first.to("cpu", non_blocking=True)
assert on_host.sum() != 4 and simulated_gpu.waits() == waits
torch.cuda.synchronize()
assert on_host.sum() == 4 and simulated_gpu.waits() == waits + 1

if not os.fork():
    try:
        first + 1
    except RuntimeError:
        os._exit(7)
    os._exit(0)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7

used, large = torch.cuda.memory_allocated(), torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
assert torch.cuda.memory_allocated() == used + (1 << 20)
pytest.raises(torch.OutOfMemoryError, torch.empty, 1 << 31, device="cuda")

square = torch.randn(8, 8, device="cuda")
products = lambda: len({(square @ square).sum().item() for _ in range(30)})
assert products() > 1
torch.use_deterministic_algorithms(True)
assert products() == 1

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(first)
dist.all_reduce(first.long(), dist.ReduceOp.AVG)
pytest.raises(RuntimeError, dist.all_reduce, on_host).match("No backend type associated with device type cpu")
simulated_gpu.inject("network")
pytest.raises(dist.DistBackendError, dist.all_reduce, first).match("ncclSystemError")

assert subprocess.run(["nvidia-smi"]).returncode == 0
simulated_gpu.inject("lost")
pytest.raises(RuntimeError, first.add, 1).match("CUDA error: unspecified launch failure")
assert subprocess.run(["nvidia-smi"]).returncode != 0 and len(simulated_gpu.visible()) == 3
"""


def test_it_is_strict_where_a_real_gpu_is(user):
    subprocess.run([sys.executable, "-c", STRICT], env=give_gpus(user).env | {"SIMULATED_GPU_NOISE": "1"}, check=True)
