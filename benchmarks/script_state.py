"""What it costs to read all of a script's state at each save."""

import json
import shutil
from pathlib import Path

from benchmarks.figures import against

SCRIPT = Path(__file__).with_name("scripts") / "large_state.py"
STATES = {
    "data": "a million records and 2 GiB of arrays",
    "numpy": "a replay buffer of 100,000 entries of NumPy arrays",
    "torch": "a replay buffer of 100,000 entries of tensors",
}


def result_in(output):
    return json.loads(output.partition("result ")[2].splitlines()[0])


def train(kind, user):
    return result_in(user.submit(SCRIPT.name, "--set", "memory_checkpoints=5steps", "--wait", args=[kind]).logs())


def measure(lab, user):
    shutil.copy(SCRIPT, user.project)
    for kind, what in STATES.items():
        result = train(kind, user)
        yield against(f"A save's stall with {what}", result["saves"], {"one plain pass": result["passes"]}, 1.5)
    ours, plain = train("chain", user), result_in(user.python(SCRIPT.name, "chain"))
    yield against(
        "Peak memory with a chain 15,000 deep", [ours["memory"]], {"python": [plain["memory"]]}, 1.2, unit=" MB"
    )
