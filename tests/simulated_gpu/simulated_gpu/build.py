"""Compile device.cpp for the torch that is installed. Run this file, with the Python of the tests."""

import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")


def library():
    key = hashlib.sha256(SOURCE.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()[:12]
    return SOURCE.parents[1] / "build" / f"device-{key}.so"


def build():
    if not (built := library()).exists():
        torch = Path(importlib.util.find_spec("torch").origin).parent
        built.parent.mkdir(exist_ok=True)
        new = built.with_suffix(f".{os.getpid()}")  # each test process may be building it
        options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include", "-L", torch / "lib"]
        subprocess.run(["g++", *options, SOURCE, "-lc10", "-ltorch_cpu", "-o", new], check=True)
        new.replace(built)


if __name__ == "__main__":
    build()
