"""Runs that write the same files give their nodes back while they wait."""

from pathlib import Path

from support.user import until

SAVES = """\
import os, pathlib, sys, time
pathlib.Path("model").write_text(sys.argv[-1])
while not os.path.exists(os.environ["GO"]):
    time.sleep(0.05)
"""


def test_a_sweep_with_a_fixed_path_takes_turns_in_the_queue(researcher, lab):
    researcher.without_torch().write("saves.py", SAVES)
    options = ["--sweep", "value=1,2,3", "--gpus", 1, "--cpus", 1]
    runs = researcher.submit_group("saves.py", *options, go=(go := researcher.folder / "go"))

    def queue():
        return sorted(lab.slurm("squeue", "-h", "-o%T %r").splitlines())

    until(lambda: queue() == ["PENDING JobHeldUser"] * 2 + ["RUNNING None"], "two runs to be held")
    assert sum("write the same files" in run.status()["reason"] for run in runs) == 2
    go.touch()
    for run in runs:
        run.wait()
    outputs = [Path(path) for run in runs for path in run.status()["outputs"]]
    assert [(path / "model" if path.is_dir() else path).read_text() for path in outputs] == ["1", "2", "3"]
    until(lambda: not queue(), "an empty queue")
