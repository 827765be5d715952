import contextlib
import os
import pwd
import signal
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support.user")

from support.lab import Lab, why_unavailable  # noqa: E402
from support.user import ROOT, User  # noqa: E402

# CI has time for only these tests on an older version of a library.
IN_CI_ON = {"oldest": ("early_stopping",), "transformers4": ("-mlm-", "-stream-")}

# A shell ignores SIGINT in what it starts in the background, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """There is one lab cluster a machine, so its tests share one worker. They go first, as they take longest."""
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker(pytest.mark.slurm)
            item.add_marker(pytest.mark.xdist_group("lab"))
        for version, names in IN_CI_ON.items():
            if version in item.name and not any(name in item.name for name in names):
                item.add_marker(pytest.mark.thorough)
    items.sort(key=lambda item: ("lab" not in item.fixturenames, "linuxproc" in item.name, "gang" in item.name))


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("resume"):
        metafunc.parametrize("user", ["installed", "oldest"], indirect=True)


@pytest.fixture
def user(tmp_path, request):
    env = {}
    if getattr(request, "param", None) == "oldest":
        env["PYTHONPATH"] = os.environ.get("OLDEST_LIGHTNING") or pytest.skip("`make test` installs Lightning 2.2")
    person = User(tmp_path, **env)
    yield person
    person.end_everything()


@pytest.fixture(scope="session")
def cluster():
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
    started = Lab()
    yield started
    started.control("down")


@pytest.fixture
def lab(cluster, request):
    cluster.ensure(getattr(request, "param", "cgroup"))
    return cluster


@pytest.fixture
def researcher(lab, tmp_path):
    """A user of the lab cluster."""
    person = User(tmp_path, **lab.env)
    yield person
    person.end_everything()


@pytest.fixture
def ordinary_researcher(lab):
    """A user of the lab cluster who is not root, and has a careless umask."""
    account = pwd.getpwnam("daemon")
    with tempfile.TemporaryDirectory() as folder:
        person = User(Path(folder), **lab.env, HOME=folder, LOGNAME=account.pw_name, USER=account.pw_name)
        person.account = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": [], "umask": 0}
        subprocess.run(["chown", "-R", f"{account.pw_uid}:{account.pw_gid}", folder], check=True)
        if python := python_for(person):
            person.command[0] = python
        else:
            person.account = {"umask": 0}
            warnings.warn("only root can run this Python or read this checkout, so root runs the job", stacklevel=1)
        yield person
        person.end_everything()


def python_for(person):
    """Root's own interpreter may be in its home. The system's then borrows our packages."""
    venv = person.folder / "venv"
    for base in (sys.executable, f"/usr/bin/python{sysconfig.get_python_version()}"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            options = {**person.account, "umask": 0o022, "check": True, "cwd": person.folder}
            subprocess.run([base, "-m", "venv", "--without-pip", venv], **options)
            [packages] = venv.glob("lib/python*/site-packages")
            (packages / "borrowed.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
            subprocess.run([venv / "bin/python", "-c", "import hpcjobs, click"], **options)
            return str(venv / "bin/python")
    return None
