"""Hydra scripts: the launcher, sweepers that want results, and one output folder for a run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.user import until

pytest.importorskip("hydra")

CONFIG = """
x: 0
tag: plain
stamp: ${now:%H-%M-%S-%f}
"""
SCRIPT = """
import hydra, json, os, pathlib, signal
from hydra.core.hydra_config import HydraConfig

@hydra.main(config_path="conf", config_name="base", version_base="1.3")
def main(config):
    own = HydraConfig.get()
    place = f"{os.environ['RANK']}-{os.environ['HPCJOBS_ATTEMPT']}"
    seen = {"x": config.x, "tag": config.tag, "stamp": config.stamp, "code": "as submitted"}
    pathlib.Path(own.runtime.output_dir, f"{place}.json").write_text(json.dumps(seen))
    if config.tag == "dies" and place == "0-1":
        os.kill(os.getpid(), signal.SIGKILL)
    if config.tag == "edits":
        pathlib.Path("app.py").write_text("raise SystemExit('edited during the search')")
    assert config.x != 13, "unlucky"
    return (config.x - 2) ** 2

if __name__ == "__main__":
    main()
"""
LIGHTNING = """
import hydra, lightning as L, probe, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

class Model(BoringModel):
    def __init__(self, x):
        super().__init__()
        self.register_buffer("x", torch.tensor(x))

    def on_validation_epoch_end(self):
        self.log("val/gain", -abs(self.x - 2.0) - self.current_epoch)

@hydra.main(config_path="conf", config_name="base", version_base="1.3")
def main(config):
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    callbacks = [ModelCheckpoint(folder, monitor="val/gain", mode="max"), probe.callback(L, f"x{config.x}-")]
    logger = L.pytorch.loggers.CSVLogger(folder)
    trainer = L.Trainer(max_epochs=2, limit_train_batches=3, limit_val_batches=1, callbacks=callbacks, logger=logger)
    trainer.fit(Model(config.x))

main()
"""
LAUNCHER = ["hydra/launcher=hpcjobs", "hydra.launcher.local=true"]


@pytest.fixture
def person(user):
    user.without_torch().write("app.py", SCRIPT)
    user.write("conf/base.yaml", CONFIG)
    return user


def python(person, *arguments, status=0):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=person.project, env=person.env, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def written(folder):
    return {str(path.relative_to(folder)): json.loads(path.read_text()) for path in folder.rglob("?-?.json")}


def test_a_multirun_becomes_a_sweep_and_returns_at_once(person):
    person.write("conf/other.yaml", CONFIG)
    gate = "hydra.launcher.setup=['until test -e go; do sleep 0.1; done']"
    overrides = ["x=1e0,13", "tag='a b,$c'", "hydra.sweep.dir='it\\'s here'", "hydra.launcher.name=grid", gate]
    python(person, "app.py", "-m", *LAUNCHER, *overrides, "--config-name", "other")
    assert [run["label"] for run in person.json("status", "grid")] == ["x=1e0", "x=13"]
    person.write("go", "")
    person.run("wait", "grid", status=1)
    seen = written(person.project / "it's here")
    assert {name: (each["x"], each["tag"]) for name, each in seen.items()} == {
        "0/0-1.json": (1, "a b,$c"),
        "1/0-1.json": (13, "a b,$c"),
    }
    assert len({each["stamp"] for each in seen.values()}) == 1, "as under Hydra's own launcher"
    assert "(x=1e0), with return_value 1." in person.run("report").stdout


def test_a_search_with_optuna_gets_each_result(person):
    person.env["PYTHONPATH"] = os.environ.get("OPTUNA_SWEEPER") or pytest.skip("`make test` installs the sweeper")
    sweeper = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.direction=maximize"]
    sweeper += ["hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=2", "hydra.sweep.dir=search"]
    python(person, "app.py", "-m", *LAUNCHER, *sweeper, "x=choice(1,2,5)", "tag=edits")
    found = (person.project / "search/optimization_results.yaml").read_text()
    assert "x: 5" in found and "best_value: 9" in found
    runs = person.json("report")
    assert sorted(run["best"]["return_value"] for run in runs) == [0, 1, 9]
    assert len({json.loads(Path(run["dir"], "spec.json").read_text())["seed"] for run in runs}) == 1
    assert "(x=5), with return_value 9." in person.run("report").stdout


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        (["hydra.launcher.time=720"], 2, "needs a unit"),
        pytest.param(["hydra.launcher.gpus=many"], 2, "like 4", marks=pytest.mark.thorough),
        pytest.param(["hydra.launcher.wait=true", "x=13"], 1, "-0 has failed: rank 0", marks=pytest.mark.thorough),
    ],
)
def test_mistakes(person, overrides, status, message):
    result = python(person, "-m", "app", "-m", *LAUNCHER, *overrides, status=status)
    assert message in result.stderr and (status == 1 or "Traceback" not in result.stderr)


def test_the_launcher_does_not_take_a_laptop_for_its_cluster(person):
    person.env["HPCJOBS_HOST"] = "cluster"
    assert "--sweep" in python(person, "app.py", "-m", "hydra/launcher=hpcjobs", "x=1,2", status=2).stderr
    assert not list(person.home.glob("runs/*"))


@pytest.mark.thorough
def test_a_search_can_itself_be_a_run(person):
    person.env["PYTHONPATH"] = os.environ.get("OPTUNA_SWEEPER") or pytest.skip("`make test` installs the sweeper")
    sweeper = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1", "hydra.sweep.dir=search"]
    driver = person.submit("app.py", "--name", "driver", args=["-m", *LAUNCHER, *sweeper, "x=choice(1,5)"])
    assert driver.wait()["notices"] == []
    assert "best_value: 1" in (person.project / "search/optimization_results.yaml").read_text()
    assert [run["label"] for run in person.json("report", "app", "--sort", "return_value")] == ["x=1", "x=5"]


def test_each_run_has_one_output_folder_of_its_own(person):
    """They start together, and each is restarted at least a second later."""
    runs = person.submit_group("app.py", "--gpus", 2, "--sweep", "x=1,2", args=["tag=dies"])
    until(lambda: all(run.events("ended") for run in runs), "the runs")
    folders = [written(folder) for folder in person.project.glob("outputs/*/*")]
    assert sorted(seen["0-1.json"]["x"] for seen in folders) == [1, 2]
    for seen in folders:
        assert {"0-1.json", "0-2.json", "1-2.json"} <= seen.keys() and len(set(map(str, seen.values()))) == 1


def exported_x(user, *arguments):
    import torch

    said = user.run("export", *arguments, "--best", "--out", "best.pt").stderr
    return torch.load(user.project / "best.pt", weights_only=True)["x"].item(), said


def test_a_multirun_in_one_run_says_so_and_its_best_is_of_all_trials(user):
    user.write("app.py", LIGHTNING)
    user.write("conf/base.yaml", CONFIG)
    run = user.submit("app.py", args=["-m", "x=1,2,5"], faults="term@x5-batch:4")
    status = run.wait()
    assert status["attempts"] == 2 and any("hydra/launcher=hpcjobs" in text for text in status["notices"])
    assert len(list(user.project.glob("multirun/**/metrics.csv"))) == 3
    assert exported_x(user, run.id)[0] == 2 and user.json("report")[0]["best"]["val/gain"] == 0


def test_the_winner_of_a_sweep_is_exported(user):
    user.write("app.py", LIGHTNING)
    user.write("conf/base.yaml", CONFIG)
    user.run("submit", "app.py", "--local", "--sweep", "x=5,1", "--wait")
    x, said = exported_x(user, "app")
    assert x == 1 and "highest val/gain, as the script ranks it" in said and "may not have" not in said
    assert "add --best" in user.run("export", "app", "--out", "x.pt", status=2).stderr


def test_the_runs_of_a_multirun_can_share_a_job(person):
    python(person, "app.py", "-m", *LAUNCHER, "x=1,2,3", "hydra.launcher.pack=2", "hydra.launcher.wait=true")
    assert sorted(each["x"] for each in written(person.project / "multirun").values()) == [1, 2, 3]
    assert len({run["job_id"] for run in person.json("status", "last")}) == 1
