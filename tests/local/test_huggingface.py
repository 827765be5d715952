"""Hugging Face's Trainer, interrupted against uninterrupted. tests/gpu has the cases with several ranks."""

import json

import pytest
import torch

from support import forked
from support.user import ROOT, SCRIPTS, with_transformers

thorough = pytest.mark.thorough
# All attempts are forked from one process for each version.
pytestmark = pytest.mark.xdist_group("transformers")


@pytest.fixture(scope="module", params=[5, 4], ids=lambda major: f"transformers{major}")
def run_there(request):
    with forked.in_another_environment(["support.transformers_preload"], **with_transformers(request.param)) as run:
        yield run


@pytest.fixture
def run(run_there, tmp_path):
    def run_case(name, case, faults="", every="3steps", args=(), **env):
        """A fault is like `term@3`, for the case's third step."""
        faults = faults.replace("@", f"@{case}:")
        outcome = run_there(
            tmp_path / name,
            SCRIPTS / "hf_cases.py",
            [case] * ("continues" not in env) + [*args],
            faults,
            [f"checkpoint_every={every}"],
            **env,
        )
        assert outcome.digest and outcome.attempts == faults.count("@") + 1, outcome.log[-4000:]
        return outcome

    return run_case


def result(outcome):
    [state] = json.loads(outcome.digest).values()
    return state


@pytest.mark.parametrize(
    ("case", "faults"),
    [
        ("mlm", "term@1,term@5,term@6,kill@11,term@eval15,term@18,kill@end"),
        ("accumulation", "term@1,term@2,kill@8,term@14"),
        pytest.param("one_step_epochs", "term@1,term@4", marks=thorough),
        ("workers", "term@3,term@6,kill@14"),
        pytest.param("seeded_collator", "term@3,term@8", marks=thorough),
        ("stream", "term@2,term@6,term@7,kill@11"),
        pytest.param("hub_stream", "term@5,term@12,term@14", marks=thorough),
        ("early_stopping", "term@3,kill@saved8,term@14,kill@end"),
        pytest.param("subclass", "term@4,kill@11", marks=thorough),
        pytest.param("second_stage", "term@9", marks=thorough),
        ("seq2seq", "term@6,kill@11"),
        pytest.param("lora", "term@4,kill@11", marks=thorough),
        ("sft", "term@4,kill@11"),
    ],
)
def test_an_interrupted_trainer_ends_as_a_straight_one(run, case, faults):
    straight, cut = run("a", case), run("b", case, faults)
    assert result(cut) == result(straight)
    assert (cut.exactness, cut.notices) == ("bitwise", [])
    assert any(each.get("batch") for each in cut.checked)


def test_a_stopped_script_does_not_run_on(run, tmp_path):
    run("a", "subclass", "term@4")
    records = map(json.loads, (tmp_path / "a/out/rank-0.jsonl").read_text().splitlines())
    assert [each["left_at"] for each in records if "left_at" in each] == [18]


def test_a_kill_after_the_scripts_first_save_resumes_from_ours(run):
    straight, cut = run("a", "subclass", every="1h"), run("b", "subclass", "kill@saved8", every="1h")
    assert result(cut) == result(straight) and cut.exactness == "bitwise"
    assert "resuming at step 4" in cut.log


def test_the_scripts_own_checkpoint_starts_a_new_run_and_loads_in_transformers(run, tmp_path):
    run("first", "mixed_precision")
    for name in "ab":
        (tmp_path / name / "out/mixed_precision").mkdir(parents=True)
        (tmp_path / name / "out/mixed_precision/checkpoint-16").symlink_to(
            tmp_path / "first/out/mixed_precision/checkpoint-16"
        )
    straight, cut = run("a", "mixed_precision"), run("b", "mixed_precision", "term@17")
    assert result(cut) == result(straight) and cut.exactness == "bitwise"
    batches = [json.loads(line) for line in (tmp_path / "a/out/rank-0.jsonl").read_text().splitlines()]
    assert [each["at"][1] for each in batches if each["kind"] == "batch"] == [17, 18]


@pytest.mark.parametrize(("schedule", "exactness"), [("constant", "unverified"), ("linear", "inexact")])
def test_a_continued_run_equals_a_longer_one_unless_its_schedule_spans_it(run, tmp_path, schedule, exactness):
    run("first", "extended", args=["epochs=1", f"schedule={schedule}"])
    rest = run("rest", "extended", args=["epochs=2"], continues=tmp_path / "first")
    whole = run("whole", "extended", args=["epochs=2", f"schedule={schedule}"])
    assert rest.exactness == exactness, rest.notices
    assert (result(rest)["weights"] == result(whole)["weights"]) == (schedule == "constant")
    rates = [[logs.get("learning_rate") for logs in result(each)["history"][2:]] for each in (rest, whole)]
    assert rates[0] == rates[1]


def test_frozen_weights_stay_out_of_the_checkpoints(run, tmp_path):
    run("a", "lora")
    [final] = (tmp_path / "a").glob("runs/*/checkpoints/*-final.ckpt")
    assert all("lora_" in name for name in torch.load(final, weights_only=True)["state_dict"])


def test_a_subclass_with_its_own_loop_says_so(run):
    outcome = run("a", "own_loop")
    assert outcome.exactness != "bitwise" and "its own _inner_training_loop" in outcome.notices[0]


@thorough
def test_a_resumed_trial_of_a_search_says_that_it_is_not_exact(run):
    outcome = run("a", "searching", "term@2")
    assert outcome.exactness == "inexact" and "hyperparameter_search" in outcome.notices[0]


def test_tensorboard_has_one_curve(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def curves(name):
        [folder] = (tmp_path / name).glob("out/tensorboard/runs/*")
        events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
        return [[(each.step, each.value) for each in events.Scalars(tag)] for tag in ("train/loss", "eval/loss")]

    run("a", "tensorboard"), run("b", "tensorboard", "kill@2,term@6,kill@11,kill@end")
    assert curves("b") == curves("a") and list(map(len, curves("a"))) == [18, 3]


@thorough
def test_wandb_has_one_curve(run, tmp_path):
    from hpcjobs.runs.wandb import records

    def rows(name, faults=""):
        folders = {f"wandb_{each}dir": tmp_path / name for each in ("", "cache_", "config_", "data_")}
        run(name, "wandb", faults, wandb_mode="offline", wandb_error_reporting="false", **folders)
        paths = sorted((tmp_path / name).glob("wandb/offline-run-*/*.wandb"))
        assert len({path.name for path in paths}) == 1
        found = (
            records.row_of(each)
            for path in paths
            for each, _ in records.read(path)
            if records.step_of(each) is not None
        )
        return [(row["train/global_step"], row["train/loss"]) for row in found if "train/loss" in row]

    assert rows("b", "term@6,kill@11") == (straight := rows("a")) and len(straight) == 18


@pytest.mark.thorough
def test_the_finetune_template_beats_its_base_model_without_a_network(user):
    if not (ROOT / ".venv/model").exists():
        pytest.skip("`make test` downloads distilgpt2")
    user.env |= {**with_transformers(5), "HF_HOME": str(ROOT / ".venv/model"), "OMP_NUM_THREADS": "1"}
    small = ["steps=6", "batch_size=2", "context=32", "held_out=8"]
    run = user.submit("finetune", "--seed", 1, *(f"--set={each}" for each in small))
    metrics = run.wait()["metrics"]
    assert metrics["eval_loss"] < metrics["base_loss"] - 0.05
    assert (run.folder / "outputs/sample.txt").read_text().startswith("A function definition")
    assert "frozen weights" in user.run("export", run.id, "--out", "lora.pt").stderr
    assert all("lora_" in name for name in torch.load(user.project / "lora.pt", weights_only=True))


@thorough
def test_rehearse(user):
    user.env |= with_transformers(5)
    result = user.run("rehearse", "hf_cases.py", "--local", "--", "mlm", env={"OUT": str(user.folder)})
    assert result.stdout.splitlines()[0] == "exact"
