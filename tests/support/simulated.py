"""Give a user's processes the simulated GPU of tests/simulated_gpu."""

import functools
import importlib.metadata
import os
import shutil
import subprocess
import sys

import pytest

from support.user import ROOT

FOLDER = ROOT / "tests" / "simulated_gpu"
# It fills places inside torch, which move from release to release.
TORCH = "2.13.0+cpu"


@functools.cache
def _build():
    subprocess.run([sys.executable, FOLDER / "simulated_gpu" / "build.py"], check=True)


def give_gpus(user):
    if importlib.metadata.version("torch") != TORCH or not shutil.which("g++"):
        pytest.skip(f"the simulated GPU needs g++ and torch {TORCH}")
    _build()
    del user.env["HPCJOBS_DEVICE"]
    user.env["SIMULATED_GPU_FAULTS"] = str(user.make_folder(user.folder / "gpu-faults"))
    for name, path in {"PYTHONPATH": FOLDER, "PATH": FOLDER / "bin"}.items():
        user.env[name] = os.pathsep.join(filter(None, [str(path), user.env.get(name)]))
    return user
