"""A project's own environment, in which hpcjobs is not installed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = "import hpcjobs, sys; print('attempt', hpcjobs.context().attempt, 'in', sys.prefix)"


def test_a_uv_project_gets_its_environment_made_and_used(user):
    uv = pytest.importorskip("uv").find_uv_bin()
    user.without_torch().write("src/train.py", SCRIPT)
    user.write("pyproject.toml", '[project]\nname = "study"\nversion = "0"\nrequires-python = ">=3.10"\n')
    user.env |= {"UV_OFFLINE": "1", "UV_NO_CACHE": "1", "UV_NO_CONFIG": "1", "UV_PYTHON": sys.executable}
    subprocess.run([uv, "lock", "--quiet"], cwd=user.project, env=user.env, check=True)
    if not shutil.which("uv"):
        assert "Run `uv sync` there" in user.run("submit", "src/train.py", "--local", status=2).stderr
    run = user.submit("src/train.py", path=f"{Path(uv).parent}:{user.env['PATH']}")
    run.wait()
    assert f"attempt 1 in {user.project}/.venv" in run.logs()
    assert not list(user.project.glob(".venv/**/hpcjobs*"))


def test_a_relative_python_is_beside_its_job_file(user):
    user.without_torch().write("jobs/train.py", SCRIPT)
    user.write("jobs/job.yaml", "script: train.py\npython: env/bin/python\n")
    assert "jobs/env/bin/python does not exist" in user.run("submit", "jobs/job.yaml", "--local", status=2).stderr
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", user.project / "jobs/env"], check=True)
    run = user.submit("jobs/job.yaml")
    run.wait()
    assert f"attempt 1 in {user.project}/jobs/env" in run.logs()


def test_a_variable_that_the_job_lacks_fails_the_run_at_once(user):
    user.without_torch().write("show.py", "import os, sys\nprint('got', sys.argv[1], os.environ['A'])")
    user.write("job.yaml", "script: show.py\nargs: [$IN_ARGS/x]\nenv: {A: $IN_ENV}\n")
    run = user.submit("job.yaml")
    for missing, line in (("IN_ENV", "export IN_ENV=a"), ("IN_ARGS", "export IN_ARGS=b")):
        run.wait("failed")
        assert run.why()["cause"] == "unset_variable" and f"${missing}" in run.why()["summary"]
        run.resume("--set", f"setup={line}")
    assert run.wait()["attempts"] == 2 and "got b/x a" in run.logs()
