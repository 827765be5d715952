import pytest

from support.user import User

STEADY = ["steady.py", "--nodes", 2, "--gpus", 2, "--seed", 7, "--cpus", 1]


@pytest.fixture(scope="session")
def straight(tmp_path_factory):
    """steady.py, when nothing happens to it."""
    run = User(tmp_path_factory.mktemp("straight")).submit(*STEADY)
    run.wait()
    return run


@pytest.fixture
def steady(researcher):
    """Start steady.py on two nodes of two ranks, and return once it trains."""

    def start(*options, slow_attempts=1, **env):
        run = researcher.submit(*STEADY, *options, slow_attempts=slow_attempts, **env)
        run.until_training()
        return run

    return start
