"""Interrupted against uninterrupted runs, and diagnoses, on the device that the `device` fixture names."""

import importlib.util

import pytest

from support.user import ROOT, assert_identical, with_transformers

thorough = pytest.mark.thorough


def submit(person, cases, ranks=1, script="gpu_cases.py", **env):
    options = ["--nodes", ranks, "--gpus", 1, "--seed", 7, "--deterministic", "--checkpoint-every", "2steps"]
    return person.submit(script, *options, args=cases, **env)


def both_ways(person, cases, ranks, script="gpu_cases.py", place="batch:"):
    """Each case is stopped in its first epoch, and killed in its second."""
    faults = ",".join(f"term@{case}:{place}3,kill@{case}:{place}10" for case in cases)
    run, straight = submit(person, cases, ranks, script, faults=faults), submit(person, cases, ranks, script)
    status = run.wait()
    straight.wait()
    assert status["attempts"] == 2 * len(cases) + 1
    return run, straight, status


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ("fp16", 1),
        pytest.param("script_state", 2, marks=thorough),
        pytest.param("moved", 1, marks=thorough),
        pytest.param("tensor_rate", 1, marks=thorough),
        pytest.param("bf16", 1, marks=thorough),
        pytest.param("fused_adamw", 1, marks=thorough),
        pytest.param("compile", 1, marks=thorough),
        pytest.param("default_device", 1, marks=thorough),
        pytest.param("ddp", 3, marks=thorough),
        pytest.param("fsdp", 2, marks=thorough),
        pytest.param("fsdp2", 2, marks=thorough),
        pytest.param("zero2", 2, marks=thorough),
        pytest.param("zero3", 2, marks=thorough),
    ],
)
def test_an_interrupted_run_ends_as_a_straight_one(person, device, case, ranks):
    if case == "fsdp" and device == "cpu":
        pytest.skip("Lightning's FSDPStrategy needs a GPU")
    if case.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    run, straight, status = both_ways(person, [case], ranks)
    assert_identical(run, straight, ranks, every_batch=False)
    assert status["exactness"] == "bitwise"
    used_device, backend = run.result()[case]["on"]
    assert used_device == device and (ranks == 1 or ("nccl" if device == "cuda" else "gloo") in backend)


def assert_exact(person, device, script, case, ranks):
    run, straight, status = both_ways(person, [case], ranks, script, place="")
    assert_identical(run, straight, ranks, every_batch=False)
    assert status["exactness"] == "bitwise" and run.result()[case]["on"] == device


TRAINERS = "mlm accumulation workers stream hub_stream early_stopping mixed_precision seq2seq lora sft"
SHARDED_TRAINERS = "zero2 zero3 zero_redundancy fsdp fsdp2"


@thorough
@pytest.mark.parametrize("major", [5, 4], ids="transformers{}".format)
@pytest.mark.parametrize("case", f"{TRAINERS} {SHARDED_TRAINERS}".split())
def test_an_interrupted_trainer_ends_as_a_straight_one(person, device, case, major):
    if case in ("zero2", "zero3") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    if case.startswith("fsdp") and device == "cpu":
        pytest.skip("Accelerate's FSDP needs a GPU")
    person.env |= with_transformers(major, person.env)
    assert_exact(person, device, "hf_cases.py", case, ranks=2)


@pytest.mark.parametrize(
    "case",
    [
        "usual",
        *(
            pytest.param(case, marks=thorough)
            for case in ("numbered", "accelerate", "fabric", "fsdp2", "fsdp", "fsdp_views", "zero")
        ),
    ],
)
def test_an_interrupted_loop_ends_as_a_straight_one(person, device, case):
    if case == "accelerate" and not importlib.util.find_spec("accelerate"):
        pytest.skip("Accelerate is not installed")
    assert_exact(person, device, "loop_cases.py", case, ranks=2)


@thorough
def test_an_lstm_with_dropout_is_exact_or_says_that_it_is_not(person, device):
    run, straight, status = both_ways(person, ["lstm"], 1)
    if device == "cuda":
        assert status["exactness"] == "inexact" and "cuDNN" in " ".join(status["notices"])
        assert run.records("batch")[-1]["data"] == straight.records("batch")[-1]["data"]
    else:
        assert status["exactness"] == "bitwise"
        assert_identical(run, straight, 1, every_batch=False)


@thorough
@pytest.mark.parametrize(
    ("case", "ranks", "causes"),
    [
        ("out_of_memory", 1, {"cuda": "gpu_memory", "cpu": "host_memory"}),
        ("device_assert", 2, {"cuda": "gpu_kernel", "cpu": "script_error"}),
    ],
)
def test_the_scripts_own_errors_are_named_and_not_blamed_on_the_node(person, device, case, ranks, causes):
    run = submit(person, [case], ranks)
    run.wait("failed")
    assert run.why()["cause"] == causes[device] and set(run.causes()) == {"script_error"}


@thorough
@pytest.mark.parametrize("template", ["onset", "mnist", "audio", "motion", "resnet"])
def test_a_template_trains_on_its_synthetic_data(person, device, template):
    needs = {"mnist": "torchinfo", "audio": "deepspeed"}.get(template, "torch")
    if not importlib.util.find_spec(needs):
        pytest.skip(f"{needs} is not installed")
    # The variants of `resnet` that ask for two GPUs then take the one that there is.
    del person.env["HPCJOBS_TEST_SHARE_GPU"]
    runs = person.submit_group(template, *([] if template == "resnet" else ["--gpus", 1]), "--deterministic")
    for run in runs:
        run.wait()
    assert f"on {device}" in runs[0].logs() and runs[0].status()["step"] > 0


@thorough
@pytest.mark.parametrize("example", ["gpt", "sharded"])
def test_an_example_needs_only_deterministic_kernels(person, example):
    run = person.submit(ROOT / "examples" / example / "train.py", "--gpus", 1, "--deterministic", args=["--steps=4"])
    assert run.wait()["exactness"] == "bitwise"
