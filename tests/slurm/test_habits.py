"""Scripts as people write them, each through a preemption on two nodes."""

import pytest

from support.shards import write_shards
from support.user import User, assert_identical

HABITS = {
    "webdataset": ["data/part-{0..3}.tar", "seeded"],
    "top_level": [],
    "omegaconf": ["habits/config.yaml"],
    "finetune": [],
    "stages": [],
}


@pytest.mark.thorough
@pytest.mark.parametrize("habit", HABITS)
def test_habit(lab, researcher, tmp_path, habit):
    (tmp_path / "elsewhere").mkdir()
    at_home = User(tmp_path / "elsewhere")
    command = [f"habits/{habit}_script.py", "--nodes", 2, "--gpus", 2, "--cpus", 1, "--seed", 7]
    for person in (researcher, at_home):
        write_shards(person.project / "data", [30] * 4)
    run = researcher.submit(*command, args=HABITS[habit], slow_attempts=1, user="ada")
    run.until_training(batches=5)
    lab.preempt()
    straight = at_home.submit(*command, args=HABITS[habit], user="ada")
    status = run.wait()
    straight.wait()

    assert run.causes() == ["preempted", "finished"]
    assert (status["step"], status["steps_redone"], status["exactness"]) == (120, 0, "bitwise")
    assert_identical(run, straight, ranks=4)
    notices = " ".join(status["notices"])
    if habit == "webdataset":
        assert "lacks precision 16-mixed" in notices
    if habit == "top_level":
        splits = [{k: v for k, v in run.result(rank).items() if k.startswith("split")} for rank in range(4)]
        assert len(splits[0]) == 3 and all(each == splits[0] for each in splits)
        assert list(run.folder.glob("code/habits/profile/fit-times*"))
    if habit == "omegaconf":
        assert "devices=8, num_nodes=4: " in notices and "global batch size is 8" in notices
    if habit == "finetune":
        assert sorted(path.name for path in run.out.glob("*/version_*")) == ["version_0", "version_0"]
    if habit == "stages":
        assert list(run.result()) == ["warm:", "main:", "cool:", "test"]
