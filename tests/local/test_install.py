"""Installed away from the checkout, on a machine with no Slurm."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.user import ROOT, until


def source_for(kind, folder):
    copy = folder / "source"
    for name in ("hpcjobs", "hydra_plugins", "job_templates", "examples"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if kind == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", copy], check=True)
        return next(copy.glob("dist/*.whl"))
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
        subprocess.run([*git, *command], check=True)
    return f"git+file://{copy}"


@pytest.mark.parametrize(
    ("kind", "layout"), [("wheel", ["--nodes", 2]), pytest.param("git", ["--gpus", 4], marks=pytest.mark.thorough)]
)
def test_the_main_job(user, tmp_path, kind, layout):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # It borrows the test environment's packages, but not the link from there to the checkout.
    [packages] = venv.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([venv / "bin/python", "-m", "pip", *install, source_for(kind, tmp_path)], check=True)
    shutil.rmtree(tmp_path / "source")

    (venv / "bin/bash").symlink_to(shutil.which("bash"))
    user.env["PATH"] = str(venv / "bin")
    del user.env["HPCJOBS_DEVICE"]
    user.command = ["hpcjobs"]
    [run] = json.loads(user.run("submit", "onset", *layout, "--set", "steps=6", "--wait", "--json").stdout)
    assert (run["state"], run["step"]) == ("completed", 6) and "val/p_error_s" in run["metrics"]
    assert "SYNTHETIC" in user.run("logs", "last").stdout
    assert json.loads(Path(run["dir"], "spec.json").read_text())["script"].startswith(str(packages))
    until(lambda: not user.processes(), "the last process to leave", timeout=20)
