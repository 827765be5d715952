"""Measure hpcjobs beside its peers on the lab cluster: `make bench`, or `make bench ARGS="saving data"`."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from support.lab import Lab, why_unavailable
from support.user import User

SUITES = ("command_line", "launching", "storm", "recovery", "saving", "in_memory", "on_paper", "sharded")
SUITES += ("script_state", "overhead", "marking", "file_record", "metadata", "data", "scale", "packing", "halving")

chosen = sys.argv[1:] or SUITES
if unknown := set(chosen) - set(SUITES):
    sys.exit(f"There is no benchmark {unknown.pop()}; there are {', '.join(SUITES)}.")
if reason := why_unavailable():
    sys.exit(reason)
lab = Lab()
print(f"{os.cpu_count()} cores. Each figure is a median, with the least and the most.\n")
print("| Measure | hpcjobs | Beside | Ratio | Target | |\n|---|---|---|---|---|---|", flush=True)
try:
    for name in chosen:
        lab.ensure("cgroup")
        with tempfile.TemporaryDirectory(prefix="hpcjobs-bench-", dir="/var/tmp") as folder:
            user = User(Path(folder), **lab.env).without_torch()
            user.only_on_disk = []  # as users have it
            user.env.pop("PYTHONDONTWRITEBYTECODE", None)
            try:
                for row in importlib.import_module(f"benchmarks.{name}").measure(lab, user):
                    print(row, flush=True)
            finally:
                user.end_everything()
finally:
    lab.control("down")
