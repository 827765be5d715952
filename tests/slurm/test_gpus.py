"""Jobs on simulated GPUs, and those GPUs' faults. Two nodes train, and the last rank meets the faults."""

import pytest
import torch

from support.simulated import give_gpus
from support.user import User, assert_identical

thorough = pytest.mark.thorough
pytestmark = pytest.mark.simulated_gpu
JOB = ["loop_cases.py", "--nodes", 2, "--gpus", 1, "--seed", 7, "--deterministic", "--checkpoint-every", "30m"]
JOB += ["--cpus", 1, "--set", "memory_checkpoints=2steps"]


@pytest.fixture
def person(researcher):
    return give_gpus(researcher)


@pytest.fixture(scope="module")
def left_alone(tmp_path_factory):
    user = give_gpus(User(tmp_path_factory.mktemp("straight"), HPCJOBS_TEST_SHARE_GPU="1"))
    return user.submit(*JOB, args=["usual"], hpcjobs_device="cuda")


def meet(person, left_alone, fault, *options, **env):
    run = person.submit(*JOB, *options, args=["usual"], faults=f"{fault}@usual:10", hpcjobs_device="cuda", **env)
    status = run.wait()
    left_alone.wait()
    assert_identical(run, left_alone, ranks=2, every_batch=False)
    assert status["exactness"] == "bitwise" and status["steps_redone"] <= 3
    return run, [event["hosts"] for event in run.events("attempt_started")]


def test_a_spare_takes_the_place_of_a_node_whose_gpu_is_lost(person, left_alone):
    run, hosts = meet(person, left_alone, "lost", "--spare-nodes", 1)
    assert run.causes() == ["bad_node", "finished"] and hosts == [["n1", "n2"], ["n1", "n3"]]
    assert len(run.events("allocation_started")) == 1 and run.events("fit_started")[-1]["from_memory"]


@thorough
def test_without_a_spare_the_next_job_leaves_out_a_node_with_an_ecc_error(person, left_alone):
    run, hosts = meet(person, left_alone, "ecc")
    assert run.causes() == ["bad_node", "finished"] and hosts == [["n1", "n2"], ["n1", "n3"]]
    assert (run.why()["cause"], run.why()["host"]) == ("bad_node", "n2") and "ECC" in run.why()["detail"]


@thorough
@pytest.mark.parametrize(("fault", "cause"), [("ecc", "transient"), ("network", "transient"), ("hang", "hung")])
def test_a_fault_that_passes_costs_no_node(person, left_alone, fault, cause):
    run, hosts = meet(person, left_alone, fault, "--hang-timeout", "15s", passing=1)
    assert run.causes() == [cause, "finished"] and hosts == [["n1", "n2"]] * 2


@thorough
@pytest.mark.parametrize("spares", [0, 1])
def test_a_network_that_stays_down_is_waited_for_and_then_left(person, left_alone, spares):
    run, hosts = meet(person, left_alone, "network", "--spare-nodes", spares)
    assert run.causes() == ["transient"] * 3 + ["finished"] and hosts[-2:] == [["n1", "n2"], ["n1", "n3"]]
    assert all(each["delay"] >= 5 for each in run.events("decided")[:2])
    assert "the network failed" in run.why()["summary"]


@thorough
@pytest.mark.timeout(1500)
def test_onset_on_eight_gpus_is_preempted_and_ends_exactly(lab, person):
    command = ["onset", "--nodes", 2, "--gpus", 4, "--seed", 1, "--deterministic", "--set", "steps=60"]
    run = person.submit(*command)
    run.until(lambda: run.step > 10, "training")
    run.until(lambda: "87%" in person.run("status", run.id).stdout, "what nvidia-smi says")
    lab.preempt()
    status = run.wait()
    assert run.causes() == ["preempted", "finished"] and "on cuda" in run.logs()
    assert (status["step"], status["exactness"], status["notices"]) == (60, "bitwise", [])
    straight = person.submit(*command)
    straight.wait()
    ours, theirs = (
        torch.load(max(each.folder.glob("checkpoints/*")), "cpu", weights_only=False)["state_dict"]
        for each in (run, straight)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@thorough
def test_the_doctor_trains_stops_and_resumes_on_the_gpus(person):
    verdict = person.json("doctor")[-1]
    assert (verdict["name"], verdict["result"]) == ("verdict", "ok")
    assert "2 ranks on 2 nodes (Simulated GPU) over NCCL" in verdict["found"] and "the same bits" in verdict["found"]


@thorough
def test_the_doctor_notices_gpus_whose_bits_differ(person):
    verdict = person.json("doctor", "--set", "deterministic=false", env={"SIMULATED_GPU_NOISE": "1"}, status=1)[-1]
    assert verdict["result"] == "fail" and "with other weights" in verdict["found"]


@pytest.mark.parametrize(
    ("submit", "args", "device"),
    [
        (["several_gpus.py", "--ranks-per-node", 1], [], "cuda:1"),
        pytest.param(["python"], ["several_gpus.py"], "cuda:1", marks=thorough),
        pytest.param(["python"], ["several_gpus.py", "--ddp"], "cuda:0", marks=thorough),
        (["python"], ["-m", "torch.distributed.run", "--nproc-per-node=gpu", "several_gpus.py", "--ddp"], "cuda:0"),
    ],
)
def test_one_process_or_its_own_launcher_uses_two_gpus(person, submit, args, device):
    results = []
    for fault in ("", 5):
        run = person.submit(*submit, "--gpus", 2, "--cpus", 1, "--deterministic", args=args, fault=fault)
        status = run.wait()
        results += [line for line in run.logs().splitlines() if line.startswith(f"result {{'{device}'}}")]
    assert (status["attempts"], status["exactness"]) == (2, "bitwise"), status["notices"]
    assert len(results) == 2 and results[0] == results[1]
