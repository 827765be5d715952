"""Versions of other libraries that are untested, or known to fail."""

import importlib.metadata
import importlib.util
import re
import shutil
from pathlib import Path

import pytest

from hpcjobs.libraries import versions
from support.user import ROOT

OLD_WANDB = "__version__ = '0.18.7'\ndef init():\n    raise TypeError('Please use update()')\n"


def test_the_declared_bounds_are_the_tested_ones():
    declared = dict(
        re.findall(r'"([\w-]+)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text().partition("[project.opt")[0])
    )
    tested = dict(re.findall(r"(?m)^([\w-]+)==([\d.]+)", (ROOT / "tests/versions/oldest.txt").read_text()))
    del declared["hatchling"]
    assert [name for name, bound in declared.items() if not f"{tested[name]}.".startswith(f"{bound}.")] == []
    for name in declared.keys() & versions.LIBRARIES.keys():
        assert versions.release(declared[name]) == versions.LIBRARIES[name].oldest


def test_a_wandb_that_is_known_to_fail_is_refused_only_where_it_is_used(user):
    user.without_torch().write("old/wandb/__init__.py", OLD_WANDB)
    user.write("old/wandb-0.18.7.dist-info/METADATA", "Name: wandb\nVersion: 0.18.7\n")
    user.write("tracking.py", "import wandb\nwandb.init()\n")
    user.write("uses.py", "import tracking\n")
    user.write("does_not.py", "import wandb  # wandb.init()\n")
    old = {"PYTHONPATH": f"{user.project}/old:{user.env.get('PYTHONPATH', '')}"}
    message = "wandb 0.18.7 is too old for hpcjobs: wandb.init fails. Run `pip install 'wandb>=0.31.3'`"
    assert message in user.run("submit", "uses.py", "--local", env=old, status=2).stderr
    assert message in user.run("submit", "uses.py", "--local", "--set", "env.PYTHONPATH=old", status=2).stderr
    assert not user.json("status")
    user.submit("does_not.py", **old).wait()
    assert message in user.submit("uses.py", "--set", "setup=true", **old).wait("failed")["reason"]


def test_a_newer_lightning_runs_with_a_notice_and_is_not_called_bitwise(user):
    user.write(
        "future/sitecustomize.py",
        "import sys\nif 'hpcjobs.launcher' in sys.orig_argv:\n"
        "    import lightning\n    lightning.__version__ = lightning.pytorch.__version__ = '2.99.0'\n",
    )
    path = f"{user.project}/future:{user.env.get('PYTHONPATH', '')}"
    status = user.submit("steady.py", args=[2], pythonpath=path).wait()
    assert "Lightning 2.99.0 is newer" in status["notices"][0] and status["exactness"] == "unverified"


@pytest.mark.thorough
def test_a_renamed_private_attribute_that_we_only_assign_gets_one_clear_message(user):
    installed = Path(importlib.util.find_spec("pytorch_lightning").origin).parent
    copy = shutil.copytree(installed, user.folder / "changed/pytorch_lightning", ignore=shutil.ignore_patterns("*.pyc"))
    for path in copy.rglob("*.py"):
        path.write_text(path.read_text().replace("_combined_loader_states_to_load", "_pending_loader_states"))
    env = {"PYTHONPATH": f"{copy.parent}:{user.env.get('PYTHONPATH', '')}"}
    version = importlib.metadata.version("pytorch_lightning")
    message = f"Lightning {version} has no _FitLoop._combined_loader_states_to_load, which hpcjobs relies on"
    run = user.submit("kinds.py", args=["shuffle", "pytorch_lightning"], **env)
    checks = user.json("doctor", "--local", "--no-job", env=env, status=1)
    assert [check for check in checks if message in str(check)]
    status = run.wait()
    assert f"{message}. Run `pip install 'pytorch_lightning==2.6.*'`" in status["notices"][0]
    assert status["exactness"] == "unverified" and "fit_loop.py" in status["loop"] and "Traceback" not in run.logs()


def test_a_deepspeed_that_no_longer_fits_gets_a_notice_outside_lightning_too(user):
    user.without_torch().write("deepspeed/__init__.py", "__version__ = '0.20.0'\n")
    user.write("job.py", "import deepspeed\n")
    notices = user.submit("job.py").wait()["notices"]
    assert [text for text in notices if "DeepSpeed 0.20.0 has no deepspeed.initialize" in text]


def test_the_debug_log_shows_what_is_otherwise_ignored(user):
    user.without_torch().write("job.py", "from hpcjobs.debug import ignoring\nwith ignoring(KeyError):\n    {}['x']\n")
    quiet, verbose = user.submit("job.py"), user.submit("job.py", hpcjobs_debug=1)
    for run in (quiet, verbose):
        run.wait()
    assert "job.py:3: KeyError('x')" in verbose.logs() and "debug" not in quiet.logs()
