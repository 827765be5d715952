import os
import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support.user")

from support.accounts import ordinary_user  # noqa: E402
from support.lab import Lab, why_unavailable  # noqa: E402
from support.user import User  # noqa: E402

# CI has time for only these tests on an older version of a library.
IN_CI_ON = {"oldest": ("early_stopping",), "transformers4": ("-mlm-", "-stream-")}

# A shell ignores SIGINT in the background, and nohup SIGHUP. The commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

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
    kinds = ("linuxproc", "gang", "[site", "[limits")  # each needs the lab to be started anew
    items.sort(key=lambda item: ("lab" not in item.fixturenames, *(kind in item.name for kind in kinds)))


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
    yield cluster
    cluster.clear()


@pytest.fixture
def researcher(lab, tmp_path):
    """A user of the lab cluster, who is not root."""
    person = ordinary_user(tmp_path, **lab.env)
    yield person
    person.end_everything()
