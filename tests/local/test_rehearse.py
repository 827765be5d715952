import json

import pytest


def rehearse(user, *arguments, status):
    out = user.folder / "out"
    out.mkdir()
    result = user.run("rehearse", "--local", *arguments, status=status, env={"OUT": str(out)})
    return result.stdout, out


@pytest.mark.resume
def test_a_sound_script_is_exact_and_its_outputs_go_elsewhere(user):
    said, out = rehearse(user, "kinds.py", "--gpus", 2, "--", "shuffle", "one_cycle", "accumulate", status=0)
    assert said.splitlines()[0] == "exact"
    assert {path.name for path in out.iterdir()} == {"rank-0.jsonl", "rank-1.jsonl"}  # the probe writes unseen
    assert list(user.home.glob("runs/*/**/*.ckpt"))


@pytest.mark.resume
def test_state_that_no_resume_can_see_is_caught(user):
    said, _ = rehearse(user, "resume_cases/habits.py", "--", "state_in_a_library", status=1)
    assert said.startswith("differs after a resume")
    assert "the loss at step 2" in said and "Keep it in an attribute" in said and "Also different" not in said


def test_it_says_what_a_real_resume_would(user):
    said, _ = rehearse(user, "resume_cases/habits.py", "--", "hook_added_later", status=1)
    assert said.startswith("differs after a resume") and "gained or lost hooks" in said, said


def test_a_stream_gets_to_its_end(user):
    said, out = rehearse(user, "resume_cases/rollout_stream.py", status=0)
    assert said.splitlines()[0] == "exact"
    batches = [json.loads(line) for line in (out / "batches-0.txt").read_text().splitlines()]
    assert [1, 0, [100, 101, 102, 103]] in batches


NEW_FOLDER_AT_EACH_START = """
import time, lightning as L
from lightning.pytorch.demos.boring_classes import BoringModel

saving = L.pytorch.callbacks.ModelCheckpoint(f"outputs/{time.time()}", save_last=True)
L.Trainer(max_epochs=5, callbacks=[saving], logger=False).fit(BoringModel())
"""


def test_a_new_folder_at_each_start_is_no_difference(user):
    user.write("like_hydra.py", NEW_FOLDER_AT_EACH_START)
    assert rehearse(user, "like_hydra.py", status=0)[0].splitlines()[0] == "exact"


def test_a_script_that_is_not_repeatable_at_all_is_told_apart(user):
    said, _ = rehearse(user, "kinds.py", "--", "clock_stream", status=1)
    assert said.startswith("not repeatable") and "the training batch at step 1" in said


def test_a_script_without_a_trainer_is_not_called_exact(user):
    user.write("plain.py", "print('hi')\n")
    assert rehearse(user, "plain.py", status=1)[0].startswith("cannot tell")


@pytest.mark.thorough
@pytest.mark.parametrize("template", ["mnist", "audio", "motion", "resnet"])
def test_the_templates_are_exact(user, template):
    assert rehearse(user, template, status=0)[0].splitlines()[0] == "exact"
