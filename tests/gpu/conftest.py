"""`make test-gpu` runs each case on a real GPU, and `make test-simulated-gpu` on the simulated one.

On the CPU, a case shows that it is sound itself.
"""

import functools
import subprocess
import sys

import pytest

from support.simulated import give_gpus
from support.user import User


@functools.cache
def has_cuda():
    """Asked in another process, so that the test's own holds no GPU memory."""
    ask = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", ask]).returncode == 0


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("simulated", marks=pytest.mark.simulated_gpu),
        pytest.param("cpu", marks=pytest.mark.thorough),
    ]
)
def hardware(request):
    if request.param == "cuda" and not has_cuda():
        pytest.skip("torch sees no CUDA device")
    return request.param


@pytest.fixture
def device(hardware):
    return "cpu" if hardware == "cpu" else "cuda"


@pytest.fixture
def person(hardware, device, tmp_path):
    """Each emulated node has one rank, and all of them share the first GPU."""
    user = User(tmp_path, HPCJOBS_TEST_SHARE_GPU="1", OMP_NUM_THREADS="1")
    if hardware == "simulated":
        give_gpus(user)
    user.env["HPCJOBS_DEVICE"] = device
    yield user
    user.end_everything()
