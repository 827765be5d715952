"""Checkpoints that cannot hurt."""

import os
import subprocess
import sys

import pytest

from support.shards import write_shards
from support.user import assert_identical

EVERY_THIRD = ["--checkpoint-every", "3steps", "--seed", 7, "--set", "max_restarts=0"]


def saved(run):
    return sorted(path.name for path in (run.folder / "checkpoints").iterdir())


@pytest.mark.resume
def test_damaged_checkpoints_fall_back_to_the_one_before(user):
    run = user.submit("kinds.py", *EVERY_THIRD, args=["shuffle"], faults="raise@batch:17")
    straight = user.submit("kinds.py", *EVERY_THIRD, args=["shuffle"])
    run.wait("failed")
    assert saved(run) == [f"fit0-step{step:09}.ckpt" for step in (9, 12, 15)]
    flipped, torn = (run.folder / "checkpoints" / name for name in saved(run)[1:])
    torn.write_bytes(torn.read_bytes()[:1000])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)

    run.resume()
    status = run.wait()
    straight.wait()
    assert status["notices"][-1] == "The checkpoint of step 12 is damaged; going back to step 9."
    assert status["steps_redone"] == 16 - 9
    assert_identical(run, straight, 1, every_batch=False)

    load = (
        "import sys; path = sys.argv.pop(); import kinds, probe\n"
        "print(probe.fingerprint(kinds.Model.load_from_checkpoint(path).state_dict()))"
    )
    final = run.folder / "checkpoints" / "fit0-step000000018-final.ckpt"
    loaded = subprocess.check_output([sys.executable, "-c", load, "shuffle", final], cwd=user.project, text=True)
    assert loaded.strip() == run.result()["fit"]["weights"]


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_is_reported_and_costs_no_earlier_checkpoint(user):
    run = user.submit("steady.py", *EVERY_THIRD, args=[12], faults="raise@batch:8")
    run.wait("failed")
    folder = run.folder / "checkpoints"
    before = {name: (folder / name).read_bytes() for name in saved(run)}
    size = sum(map(len, before.values())) + 3 * 4096
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "small", folder], check=True)
    try:
        for name, content in before.items():
            (folder / name).write_bytes(content)
        run.resume()
        assert "disk or your quota is full" in run.wait("stopped")["notices"][0]
        assert len(before) == 2 and {name: (folder / name).read_bytes() for name in saved(run)} == before
    finally:
        subprocess.run(["umount", folder], check=True)


@pytest.mark.resume
@pytest.mark.parametrize(("before", "after", "loader"), [(4, 2, "shuffle"), (1, 2, "shards")])
def test_another_world_size_goes_on_from_the_same_place(user, before, after, loader):

    write_shards(user.project / "data", [40, 56])
    arguments = [loader, "one_cycle", "--samples", 96, "--epochs", 2]
    run = user.submit(
        "kinds.py",
        "--gpus",
        before,
        "--checkpoint-every",
        "2steps",
        "--set",
        "max_restarts=0",
        args=arguments,
        faults="raise@batch:3",
    )
    run.wait("failed")
    assert f"gpus: {before} → {after}" in run.resume("--gpus", after).stdout
    status = run.wait()
    batches = [record for rank in range(max(before, after)) for record in run.records("batch", rank)]
    for epoch in range(2):
        assert sorted(n for record in batches if record["at"][1] == epoch for n in record["ids"]) == list(range(96))
    assert run.records("batch")[-1]["lr"][0] < 0.001, "the schedule ends with the fit"
    assert status["exactness"] == "inexact" and f"from {before} ranks to {after}" in status["notices"][0]


def test_saves_by_the_clock_are_written_while_training_goes_on(user):
    run = user.submit("steady.py", "--gpus", 2, "--checkpoint-every", "1s", slow_attempts=1, slow_disk=2)
    run.until(lambda: len(run.events("checkpoint_saved")) >= 2, "two saves")
    first, second = run.events("checkpoint_saved")[:2]
    assert first["step"] < second["step"] and first["seconds"] - first["stall_seconds"] >= 2
    user.run("cancel", run.id)
