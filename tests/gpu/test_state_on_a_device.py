"""What only a GPU has: graphs, moves between devices, a generator of its own, scarce memory, and a queue."""

import pytest

from support.user import assert_identical

thorough = pytest.mark.thorough
pytestmark = pytest.mark.parametrize(
    "hardware",
    [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("simulated", marks=pytest.mark.simulated_gpu)],
    indirect=True,
)


def submit(person, case, every="2steps", *options, **env):
    options = ["--gpus", 1, "--seed", 7, "--deterministic", "--checkpoint-every", every, *options]
    return person.submit("gpu_loops.py", *options, args=[case], **env)


def interrupted(person, case, **env):
    return submit(person, case, faults=f"term@{case}:2,kill@{case}:9", **env)


CASES = "graph_of_backward replaced_rate moved memory_bank draws_on_the_gpu augments_on_the_gpu"


@pytest.mark.parametrize("case", ["graph", *(pytest.param(case, marks=thorough) for case in CASES.split())])
def test_it_ends_as_if_left_alone(person, case):
    run, straight = interrupted(person, case), submit(person, case)
    status = run.wait()
    straight.wait()
    assert (status["attempts"], status["exactness"], status["notices"]) == (3, "bitwise", [])
    assert_identical(run, straight, 1)


@thorough
def test_a_graph_that_is_captured_in_the_loop_runs_and_is_not_called_exact(person):
    status = interrupted(person, "graph_in_loop").wait()
    assert status["exactness"] in ("unverified", "inexact") and "captured a CUDA graph" in str(status["notices"])


@thorough
def test_a_compiled_graphs_old_outputs_spoil_no_save(person):
    status = interrupted(person, "taken_back").wait()
    assert (status["attempts"], status["exactness"]) == (3, "bitwise") and status["metrics"]["loss"] > 0


@thorough
@pytest.mark.parametrize(("case", "notice"), [("benchmarked", "cudnn.benchmark"), ("warns_only", "a mere warning")])
def test_bits_are_not_promised_where_kernels_may_differ(person, case, notice):
    status = interrupted(person, case, simulated_gpu_noise=1).wait()
    assert status["exactness"] == "state" and notice in str(status["notices"])


def test_saves_leave_nothing_in_the_devices_memory(person):
    run = submit(person, "measured", "4steps", "--set", "memory_checkpoints=2steps")
    run.wait()
    memory = [each["memory"] for each in run.records("step")]
    assert len(run.events("checkpoint_saved")) > 9 and memory[40] == memory[2]  # after 20 saves, and after one
    assert max(memory[2:]) - min(memory[2:]) < 1024


@thorough
def test_a_step_does_not_wait_for_the_device(person, hardware):
    if hardware == "cuda":
        pytest.skip("only the simulation counts waits")
    run = submit(person, "measured", "1h", "--set", "memory_checkpoints=off")
    run.wait()
    waits = [each["waits"] for each in run.records("step")]
    assert waits[0] > 0 and set(waits[4:]) == {waits[4]}


@thorough
@pytest.mark.parametrize(("case", "verdict"), [("moved", "exact in state"), ("reseeds", "differs after a resume")])
def test_a_rehearsal_judges_what_is_free_of_rounding(person, hardware, case, verdict):
    if hardware == "cuda":
        pytest.skip("only the simulation's kernels are sure to differ")
    env = {"SIMULATED_GPU_NOISE": "1", "OUT": str(person.folder)}
    result = person.run("rehearse", "gpu_loops.py", "--local", "--gpus", 1, "--", case, env=env, status=None)
    assert result.stdout.startswith(verdict) and result.returncode == (case == "reseeds"), result.stdout


@thorough
def test_a_workstation_whose_one_gpu_dies_says_so(person, hardware):
    if hardware == "cuda":
        pytest.skip("only the simulated GPU can be made to fail")
    del person.env["HPCJOBS_TEST_SHARE_GPU"]
    options = ["--gpus", 2, "--set", "start_method=spawn"]
    run = person.submit("gpu_loops.py", *options, args=["moved"], faults="lost@moved:3", simulated_gpus=1)
    assert "has 1 of the 2 GPUs" in str(run.wait("failed")["notices"]) and run.why()["cause"] == "bad_node"
