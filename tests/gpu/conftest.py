"""`make test-gpu` runs the cases for `cuda`. Those for `cpu` show that the cases themselves are sound."""

import functools
import subprocess
import sys

import pytest

from support.user import User


@functools.cache
def has_cuda():
    """Asked in another process, so that the test's own holds no GPU memory."""
    ask = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", ask]).returncode == 0


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), "cpu"])
def device(request):
    if request.param == "cuda" and not has_cuda():
        pytest.skip("torch sees no CUDA device")
    return request.param


@pytest.fixture
def person(device, tmp_path):
    """Each emulated node has one rank, and all of them share the first GPU."""
    user = User(tmp_path, HPCJOBS_DEVICE=device, HPCJOBS_TEST_SHARE_GPU="1", OMP_NUM_THREADS="1")
    yield user
    user.end_everything()
