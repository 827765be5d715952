"""For tests of batch files, wrappers and launchers, around scripts/launched.py."""

import socket
import sys
from pathlib import Path

from support.user import SCRIPTS


def with_launched(user):
    user.without_torch().write("launched.py", (SCRIPTS / "launched.py").read_text())
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        user.env["PORT"] = str(free.getsockname()[1])
    python, tools = Path(user.command[-3]), user.make_folder(user.folder / "tools")
    for name in ("torchrun", "accelerate", "deepspeed", "fabric"):  # the lab's users have a Python without them
        body = Path(sys.executable).with_name(name).read_text().partition("\n")[2]
        user.write(tools / name, f"#!{python}\n{body}").chmod(0o755)
    user.env["PATH"] = f"{tools}:{python.parent}:{user.env['PATH']}"
    return user


def weights(user, out="out"):
    return (user.project / out / "weights.txt").read_text()


def left_alone(user, command):
    """Return the weights that a shell command gives without hpcjobs."""
    records = user.make_folder(user.folder / "plain-records")
    # gloo's threads now and then abort a process as it exits, so the file shows whether it has finished.
    line = f"rm -rf plain; {command} --out plain; test -s plain/weights.txt"
    user.slurm("env", f"OUT={records}", "CUDA_VISIBLE_DEVICES=", "bash", "-c", line)
    return weights(user, "plain")


def steps_of(run, out="out"):
    return [record["step"] for record in run.records("batch") if record["out"] == out]


def assert_exact(run, expected, out="out", steps=30):
    status = run.wait()
    assert status["exactness"] == "bitwise", status["notices"]
    assert weights(run.user, out) == expected
    assert (run.user.project / out / "steps.txt").read_text().split() == list(map(str, range(1, steps + 1)))
    return status
