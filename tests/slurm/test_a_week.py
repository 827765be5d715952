"""docs/guides/a-week.md: a Hydra project is swept from a laptop and preempted; its winner is exported and extended."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from support.docs import blocks
from support.laptop import laptop_of
from support.user import ROOT, Run

PROJECT = ROOT / "tests/fixtures/hydra_project"
# The project's place for one machine's settings. Here they give the test time to preempt.
LOCAL_CONFIG = "# @package _global_\ncallbacks: {slow: {_target_: slow.Slow}}\n"
SLOW = """import lightning, os, time
class Slow(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        for _ in range(20 if trainer.global_step > 5 else 0):
            time.sleep(0.1 * os.path.exists(os.path.expanduser("~/slow")))
"""


def weights(path):
    saved = torch.load(path, weights_only=False)
    return {name: value.tolist() for name, value in saved.get("state_dict", saved).items()}


def test_a_hydra_project_is_swept_exported_and_extended_over_ssh(lab, researcher):
    pytest.importorskip("rootutils")
    typed = re.findall(r"(?m)^\$ hpcjobs (.*)", "".join(blocks(ROOT / "docs/guides/a-week.md", "console")))
    sweep, wait, report, export, extend, status = map(shlex.split, typed)

    with laptop_of(researcher) as laptop:

        def do(words):
            result = laptop.run(*words)
            print(f"$ hpcjobs {shlex.join(words)}\n{result.stderr}{result.stdout}")  # `pytest -s` shows the guide's
            return result.stderr + result.stdout

        def runs(name):
            listed = json.loads(laptop.run("status", name, "--json").stdout)
            return [Run(researcher, each["id"], Path(each["dir"]), None, {}) for each in listed]

        shutil.copytree(PROJECT, laptop.project, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        laptop.git("init", "-q"), laptop.git("add", "."), laptop.git("commit", "-qm", "First")
        laptop.write("configs/local/default.yaml", LOCAL_CONFIG), laptop.write("slow.py", SLOW)
        (slow := laptop.cluster_home / "slow").touch()

        do(sweep)
        loser, winner = runs("grid")
        for run in (loser, winner):
            run.until(lambda run=run: run.step > 5, "training")
        lab.preempt()
        for run in (loser, winner):
            run.until(run.causes, "the preemption")
        slow.unlink()
        do(wait)
        assert loser.causes() == winner.causes() == ["preempted", "finished"]
        assert re.search(rf"{winner.id} \(model.optimizer.lr=0.02\)", do(report))
        do(export)
        assert weights(laptop.project / "winner.pt") == weights(winner.folder / "best.ckpt")

        laptop.run("submit", "--from", winner.id, "--name", "straight", "--", "trainer.max_epochs=4")
        do([winner.id if word.startswith("grid-") else word for word in extend])
        do(status)
        [longer], [straight] = runs("longer"), runs("straight")
        ended, _ = longer.wait(), straight.wait()
        assert (ended["exactness"], ended["step"], longer.events("fit_started")[0]["step"]) == ("unverified", 80, 40)
        for link in ("final.ckpt", "best.ckpt"):
            assert weights(longer.folder / link) == weights(straight.folder / link)
        assert laptop.logins == 1

        curves = [list(csv.DictReader(path.open())) for path in researcher.home.rglob("csv/*/metrics.csv")]
        epochs = sorted([int(row["epoch"]) for row in rows if row["train/loss"]] for rows in curves)
        # The longer run starts just before the end of epoch 1.
        assert epochs == [[0, 1], [0, 1], [0, 1, 2, 3], [1, 2, 3]], "one curve for each run, with each epoch once"


@pytest.mark.thorough
def test_the_project_rehearses_as_exact(user):
    shutil.copytree(PROJECT, user.project, dirs_exist_ok=True)
    assert user.run("rehearse", "src/train.py", "--local", "--gpus", 1).stdout.startswith("exact")
