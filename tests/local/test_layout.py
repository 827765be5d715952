"""Scripts that do not expect one process on each GPU: copies, launchers, unsplit data and torchrun's variables."""

import json

import pytest

from support.shards import write_shards
from support.user import SCRIPTS, with_transformers

thorough = pytest.mark.thorough


@pytest.fixture
def person(user):
    user.without_torch().write("alone.py", (SCRIPTS / "alone.py").read_text())
    return user


def test_copies_on_two_nodes_are_stopped_until_they_are_allowed(person):
    run = person.submit("alone.py", "--nodes", 2, "--gpus", 1, args=["copies", "end"])
    status = run.wait("failed")
    assert status["attempts"] == 1 and "copies of one training" in status["reason"]
    assert "--gpus 1" in status["reason"] and status["reason"].endswith("--set allow_copies=true.")
    assert run.why()["cause"] == "copies"
    run.resume("--set", "allow_copies=true")
    run.wait()


@thorough
@pytest.mark.parametrize("case", ["copies", "wrapping_copies"])
def test_copies_are_stopped_again_after_a_plain_resume(person, case):
    run = person.submit("alone.py", "--gpus", 2, args=[case])
    run.wait("failed")
    run.resume()
    assert run.wait("failed")["attempts"] == 2 and run.why()["cause"] == "copies"


def test_ranks_that_differ_in_data_or_settings_go_on(person):
    assert "copies" not in str(person.submit("alone.py", "--gpus", 4, args=["differing"]).wait()["notices"])


@thorough
def test_ranks_that_are_nearly_equal_go_on_with_one_notice(person):
    notices = person.submit("alone.py", "--gpus", 3, args=["noisy_copies"]).wait()["notices"]
    assert sum("probably copies" in each for each in notices) == 1


def test_a_script_that_spawns_on_each_of_several_nodes_is_stopped(person):
    run = person.submit("alone.py", "--nodes", 2, "--gpus", 1, args=["spawning"])
    status = run.wait("failed")
    assert status["attempts"] == 1 and "srun" in status["reason"] and run.why()["cause"] == "nested_launch"


@thorough
def test_training_in_a_child_process_says_why_it_cannot_be_resumed(person):
    [notice] = person.submit("alone.py", "--gpus", 2, args=["wrapping"]).wait()["notices"]
    assert "a process that the script has started" in notice


def test_one_process_can_run_as_under_plain_python(person):
    person.write(
        "shows.py",
        "import os, subprocess, sys\n"
        "print('has', sorted({'RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'MASTER_ADDR'} & set(os.environ)))\n"
        "print('child:', subprocess.getoutput(f'{sys.executable} -c pass'))",
    )
    for options, fix in (
        (["--set", "env.RANK=-1"], "--ranks-per-node 1"),
        (["--set", "torchrun_variables=false", "--gpus", 2], "--gpus 1"),
    ):
        assert fix in person.run("submit", "shows.py", "--local", *options, status=2).stderr
    path = f"{person.project / 'site'}:{person.env.get('PYTHONPATH', '')}"
    person.write("site/sitecustomize.py", "import sys\nif sys.argv == ['-c']: print('the environment has one too')")
    run = person.submit("shows.py", "--set", "torchrun_variables=false", pythonpath=path)
    run.wait()
    assert "has []\n" in run.logs() and "child: the environment has one too\n" in run.logs()


def test_several_nodes_meet_at_the_first_whatever_the_script_names(person):
    [notice] = person.submit("alone.py", "--nodes", 2, "--gpus", 1, args=["on_localhost"]).wait()["notices"]
    assert "MASTER_ADDR, 127.0.0.2, was overridden" in notice


def batch_size(run):
    return json.loads((run.folder / "attempts/001/progress.json").read_text())["batch_size"]


def test_an_unsplit_stream_is_named_and_a_test_on_one_device_sees_all_shards(user):
    samples = write_shards(user.project / "data", [8] * 4)
    run = user.submit("unsplit.py", "--gpus", 2, args=["lightning"])
    same, overridden = run.wait()["notices"]
    assert "get the same batches" in same and "the global batch size is 4." in overridden
    for rank in (0, 1):
        [tested] = run.records("tested", rank)
        assert (tested["samples"], tested["rank_after"]) == (list(range(samples)), str(rank))


@thorough
@pytest.mark.parametrize(
    ("cases", "is_named", "size"),
    [
        (["stream"], True, 4),
        (["drawn"], True, 0),
        (["split_drawn", "split_stream"], False, 8),
        (["huggingface"], True, 4),
    ],
)
def test_the_other_adapters_name_ranks_that_get_the_same_batches(user, cases, is_named, size):
    user.env |= with_transformers(5) if cases == ["huggingface"] else {}
    run = user.submit("unsplit.py", "--gpus", 2, args=cases)
    assert ["get the same batches" in notice for notice in run.wait()["notices"]] == [True] * is_named
    assert batch_size(run) == size
