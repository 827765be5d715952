"""An interrupted run against the same run left alone: every batch, every hook and the final state."""

import random

import pytest

from hpcjobs.training.resume.stop_vote import MOST_STEPS_A_VOTE, SETTLING_STEPS
from support.shards import write_shards
from support.user import assert_identical, needs_a_scaler_for_cpus

# Epochs have six batches. A signal comes before the first step, in the middle of an epoch, on an epoch's
# last batch, in the first validation and in a later one, and on the very last batch.
EVERYWHERE = "term@start,term@batch:2,term@val:1,usr1@batch:9,term@batch:12,term@val:2,term@batch:15,term@batch:18"

KINDS = [
    (1, "shuffle unseeded early_stopping epoch_hooks"),
    (4, "shuffle persistent accumulate one_cycle"),
    pytest.param(3, "weighted workers pytorch_lightning plateau unseeded", marks=pytest.mark.thorough),
    pytest.param(1, "batch_sampler manual", marks=pytest.mark.thorough),
    pytest.param(2, "batch_sampler manual", marks=pytest.mark.thorough),
    pytest.param(1, "generator persistent scaler max_steps ema", marks=pytest.mark.thorough),
    (2, "several validate_often own_saving"),
    (1, "shuffle reload swa"),
    pytest.param(1, "lazy_sampler", marks=pytest.mark.thorough),
    pytest.param(2, "stream persistent", marks=pytest.mark.thorough),
    (1, "stream accumulate"),
    pytest.param(2, "stateful", marks=pytest.mark.thorough),
    pytest.param(1, "torchdata workers", marks=pytest.mark.thorough),
    (1, "shards"),
]


def both_ways(user, ranks, kind, faults, *options):
    if "scaler" in kind:
        needs_a_scaler_for_cpus()
    write_shards(user.project / "data", [10 * ranks, 14 * ranks])
    common = ["kinds.py", "--gpus", ranks, "--seed", 7, *options]
    return user.submit(*common, args=kind.split(), faults=faults), user.submit(*common, args=kind.split())


@pytest.mark.resume
@pytest.mark.parametrize(("ranks", "kind"), KINDS)
def test_a_signal_anywhere_changes_nothing(user, ranks, kind):
    run, straight = both_ways(user, ranks, kind, EVERYWHERE)
    status = run.wait()
    assert status["step"] == straight.wait()["step"]
    assert status["attempts"] >= 5
    assert (status["steps_redone"], status["exactness"], status["notices"]) == (0, "bitwise", [])
    assert_identical(run, straight, ranks)
    [curve], [straight_curve] = (each.out.glob("lightning_logs/*/metrics.csv") for each in (run, straight))
    assert curve.read_text() == straight_curve.read_text()


@pytest.mark.resume
def test_quick_steps_that_share_a_vote_stop_together_and_soon(user):
    signalled = SETTLING_STEPS + 12
    run, straight = (
        user.submit("steady.py", "--gpus", 2, "--seed", 7, faults=faults) for faults in (f"term@batch:{signalled}", "")
    )
    status = run.wait()
    straight.wait()
    assert (status["attempts"], status["steps_redone"]) == (2, 0)
    stopped = sum(record["attempt"] == 1 for record in run.records("batch"))
    assert signalled <= stopped <= signalled + 2 * MOST_STEPS_A_VOTE
    assert_identical(run, straight, 2)


def drawn_case(seed):
    draw = random.Random(seed)
    loader = draw.choice(
        ["shuffle", "generator", "weighted", "batch_sampler", "several", "stream", "stateful", "shards"]
    )
    traits = [
        draw.choice(["", "workers", "persistent"]),
        draw.choice(["", "accumulate", "manual", "plateau", "scaler"]),
        *draw.sample(["unseeded", "max_steps", "pytorch_lightning", "validate_often"], 2),
    ]
    places = [f"batch:{batch}" for batch in range(1, 10)] + ["start", "val:1"]
    faults = ",".join(f"{draw.choice(['term', 'kill'])}@{place}" for place in draw.sample(places, 3))
    return draw.randint(1, 4), " ".join([loader, *filter(None, traits)]), faults


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("ranks", "kind", "faults"), [*map(drawn_case, range(3)), (8, "shards", "term@batch:2,term@val:2")]
)
def test_any_script_ranks_and_stop_points(user, ranks, kind, faults):
    run, straight = both_ways(user, ranks, kind, faults, "--checkpoint-every", "3steps")
    status = run.wait()
    straight.wait()
    assert status["attempts"] > 1
    assert_identical(run, straight, ranks, every_batch="kill" not in faults)
    files, straight_files = ({path.name for path in each.out.rglob("*.ckpt")} for each in (run, straight))
    assert files == straight_files


@pytest.mark.resume
def test_the_scripts_own_checkpoint_starts_the_run_and_ours_continues_it(user):
    first = user.submit("kinds.py", args=["shuffle", "--epochs", "1"])
    first.wait()
    [start] = first.out.rglob("epoch=0*.ckpt")
    run, straight = (
        user.submit("kinds.py", args=["shuffle"], start_from=start, faults=faults)
        for faults in ("term@batch:8,term@batch:14", "")
    )
    assert (run.wait()["attempts"], straight.wait()["step"]) == (3, 18)
    assert run.records("batch")[0]["at"] == ["", 1, 0]
    assert_identical(run, straight, 1)


@pytest.mark.resume
def test_a_stream_that_cannot_repeat_itself_runs_the_epochs_remaining_batches(user):
    run = user.submit("kinds.py", args=["clock_stream"], faults="term@batch:3,term@batch:10")
    status = run.wait()
    assert [record["at"][1:] for record in run.records("batch")] == [[e, b] for e in range(3) for b in range(6)]
    assert status["exactness"] == "inexact"
    assert "does not repeat itself" in status["notices"][0] and "seed=" in run.logs()


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.thorough), 1])
def test_two_ranks_end_with_the_weights_that_torchrun_gives(user, workers):
    run = user.submit("as_under_torchrun.py", "--gpus", 2, args=[workers])
    user.env["OUT"] = str(theirs := user.make_folder(user.folder / "torchrun"))
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    user.python("-m", *torchrun, "as_under_torchrun.py", workers)
    status = run.wait()
    assert (status["attempts"], status["exactness"]) == (3, "bitwise")
    assert all((run.out / name).read_text() == (theirs / name).read_text() for name in ("weights-0", "weights-1"))
