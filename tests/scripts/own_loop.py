"""A hand-written loop that saves and rotates its own checkpoints. It loads one only with --resume.

Its first argument says how it saves. $FAULTS lists the step at which each attempt kills itself, or `wait`s for that.
"""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

style, out = sys.argv[1], Path(os.environ["OUT"])
attempt, rank = int(os.environ["HPCJOBS_ATTEMPT"]), int(os.environ["RANK"])
fault = [*os.environ.get("FAULTS", "").split(","), *[""] * attempt][attempt - 1]
if style == "file":
    torch = __import__("torch")  # an import statement would make every launcher of these tests load torch
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)


def saved():
    return sorted(out.glob("checkpoint-*"), key=lambda folder: int(folder.name.rpartition("-")[2]))


def save(step):
    if style == "file":
        torch.save({"step": step}, out / "net.pt")
        return
    (draft := out / f"tmp-checkpoint-{step}").mkdir()
    (draft / "model.safetensors").write_text(f"step {step} of attempt {attempt}")
    (draft / "trainer_state.json").write_text(json.dumps({"step": step}))
    shutil.rmtree(out / f"checkpoint-{step}", ignore_errors=True)
    draft.rename(out / f"checkpoint-{step}")
    for old in sorted(saved(), key=lambda folder: folder.stat().st_mtime_ns)[:-2]:
        shutil.rmtree(old)
    time.sleep(0.02)  # the disk's clock must tick between saves


step = 0
if "--resume" in sys.argv and style == "file":
    step = torch.load(out / "net.pt")["step"]
elif "--resume" in sys.argv:
    step = json.loads(((saved() or [out / "checkpoint"])[-1] / "trainer_state.json").read_text())["step"]
print(f"attempt {attempt} starts at {step} with {sys.argv[2:]}")
while step < 60:
    step += 1
    if style == "file":
        optimizer.step()
    if step % 10 == 0 and rank == 0:
        save(step)
    if fault == f"wait@{step}":
        if not os.environ.get("USES_GRACE"):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        print("waiting")
        time.sleep(600)
    if fault == str(step):
        os.kill(os.getpid(), signal.SIGKILL)
