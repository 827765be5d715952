import pytest

from support.user import User

STEADY = ["steady.py", "--nodes", 2, "--gpus", 2, "--seed", 7, "--cpus", 1]


@pytest.fixture(scope="session")
def straight(tmp_path_factory):
    """Return steady.py's result when nothing happens to it."""
    results = {}

    def of(steps=150):
        if steps not in results:
            results[steps] = User(tmp_path_factory.mktemp("straight")).submit(*STEADY, args=[steps])
            results[steps].wait()
        return results[steps]

    return of


@pytest.fixture
def steady(researcher):
    """Start steady.py on two nodes of two ranks, and return once it trains."""

    def start(*options, steps=150, slow_attempts=1, **env):
        run = researcher.submit(*STEADY, *options, args=[steps], slow_attempts=slow_attempts, **env)
        run.until_training()
        return run

    return start
