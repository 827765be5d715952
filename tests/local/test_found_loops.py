"""Loops with no line of ours, interrupted, against plain Python."""

import collections
import json
import shutil

import pytest
import torch

from support import forked, nests
from support.user import ROOT, SCRIPTS

FOLDER = SCRIPTS / "found_loops"
CASES = FOLDER / "cases.py"
NEWER = pytest.mark.skipif(torch.__version__ < "2.3", reason="the oldest torch and Fabric cannot do this")


def steps_in(folder):
    return len(list(folder.glob("out/step-*")))


def both(folder, line, faults, settings=("checkpoint_every=5steps",)):
    script, *args = line.split() if ".py" in line else ["cases.py", *line.split()]
    cut = forked.run(folder / "cut", FOLDER / script, args, faults, settings)
    assert cut.digest, cut.log[-4000:]
    return forked.plain(folder / "plain", FOLDER / script, args), cut


@pytest.mark.parametrize(
    ("line", "faults"),
    [
        ("usual", "term@1,term@12,kill@18,term@38"),
        ("until limit=20", "term@3,kill@12"),
        ("own_resume", "term@17,term@36"),
        ("own_resume", "kill@14,kill@29"),
        ("own_folder numbered", "term@5,term@17,kill@28"),
        ("own_folder", "term@14,kill@27"),
        ("closure", "term@5,term@17"),
        ("unsaved_iterator", "term@14"),
        ("unsaved_stream", "term@5,term@14"),
        ("workers_keep_state", "term@5,term@17"),
        ("stateful_loader", "term@5,term@17"),
        ("stateful_loader workers", "term@12,term@17"),
        ("growing", "term@3,term@10,kill@17"),
        ("siblings", "term@5,term@17,kill@39"),
        ("phases", "term@5,term@24,kill@30"),
        ("one_more_epoch", "term@5,term@28"),
        ("warming_up", "term@3,term@9,term@17"),
        ("seeds", "term@14,term@20"),
        ("stopping_early", "term@14"),
        ("reading_its_bar", "term@5,term@24"),
        ("in_a_generator", "term@3,kill@9"),
        ("exiting", "term@14,kill@22"),
        pytest.param("fabric", "term@5,term@12,kill@27", marks=NEWER),
        pytest.param("scaled", "term@5,kill@18", marks=NEWER),
        ("timed", "term@20"),
    ],
)
def test_it_ends_as_under_plain_python(tmp_path, line, faults):
    plain, cut = both(tmp_path, line, faults)
    assert (cut.digest, cut.exactness, cut.notices) == (plain, "bitwise", []), cut.log
    assert cut.attempts == faults.count("@") + 1
    if "kill" not in faults:
        assert steps_in(tmp_path / "cut") == steps_in(tmp_path / "plain")


def test_a_checkpoint_of_the_scripts_that_is_newer_than_ours(tmp_path):
    plain, cut = both(tmp_path, "own_resume", "kill@27", ["checkpoint_every=1h"])
    assert "resuming at step 1\n" in cut.log and (cut.digest, cut.exactness) == (plain, "bitwise")


def test_without_a_checkpoint_of_ours_the_scripts_own_resume_is_no_exact_one(tmp_path):
    cut = forked.run(tmp_path, CASES, ["own_resume"], "kill@14", before_each=lambda run: shutil.rmtree(run.checkpoints))
    assert steps_in(tmp_path) == 50 and cut.exactness == "inexact" and "loaded one of its own" in cut.notices[0]


def test_a_loop_in_an_installed_package_is_marked_at_a_second_start(tmp_path):
    plain, cut = both(tmp_path, "installed", "term@20")
    assert (cut.digest, cut.exactness, cut.attempts) == (plain, "bitwise", 3)
    assert "an_engine.py:10 > an_engine.py:15" in cut.log and "resuming at step 16" in cut.log


def test_an_iterator_that_cannot_be_saved_stops_at_the_epochs_head(tmp_path):
    _, cut = both(tmp_path, "unsaved_iterator", "term@14")
    assert "stopping at step 24" in cut.log and "it stops at the head of cases.py:" in cut.log


def test_workers_that_give_other_batches_are_noticed(tmp_path):
    cut = forked.run(tmp_path, CASES, ["workers_keep_state", "clock"], "term@5")
    assert cut.exactness == "inexact" and "gave other batches" in cut.notices[0]


def test_a_script_that_cannot_be_entered_again_is_restarted_as_any_other(tmp_path):
    plain, cut = both(tmp_path, "taking_another_way", "term@5")
    assert (cut.digest, cut.exactness, cut.attempts) == (plain, "unverified", 4)
    assert "could not get back into its loop" in cut.notices[0]
    assert not list(tmp_path.glob("cut/runs/*/checkpoints/*.ckpt"))


@NEWER
def test_the_script_cannot_tell(tmp_path):
    plain, marked = both(tmp_path, "looking_at_itself", "")
    assert marked.digest == plain and marked.exactness == "bitwise" and "'got': b'0." in plain
    cut = forked.run(tmp_path / "again", CASES, ["looking_at_itself"], "term@5")
    assert (cut.digest[:12], cut.exactness) == (plain[:12], "bitwise"), cut.notices


@pytest.mark.parametrize(
    ("case", "setting", "why"),
    [
        ("usual", "find_loops=false", "find_loops is false"),
        ("usual", "restart=false", "restart is false"),
        ("usual", "restart_args=again", "it has restart_args"),
        ("with_a_handler", "find_loops=true", "its own handler for the warning"),
        ("in_a_thread", "find_loops=true", "it runs in a thread"),
    ],
)
def test_a_loop_that_is_left_alone_says_why(tmp_path, case, setting, why):
    plain, left = both(tmp_path, case, "", [setting])
    assert (left.digest, left.exactness) == (plain, None) and why in left.notices[0]
    assert not list(tmp_path.glob("cut/runs/*/checkpoints/*"))


def test_a_loss_that_is_not_finite_ends_the_run_only_if_that_was_asked_for(tmp_path):
    told = forked.run(tmp_path / "a", CASES, ["diverging"])
    assert told.digest and "The loss is nan at step 13" in told.notices[0]
    ended = forked.run(tmp_path / "b", CASES, ["diverging"], settings=["stop_on_nan=true"])
    assert not ended.digest and "the loss is nan" in ended.log


@NEWER
def test_the_loss_is_shown_without_a_scalers_factor(tmp_path):
    forked.run(tmp_path, CASES, ["scaled"])
    [progress] = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/attempts/*/progress.json")]
    assert progress["metrics"] == {"loss": json.loads((tmp_path / "out/loss.json").read_text())}


@pytest.mark.parametrize(
    ("case", "first", "total", "step"), [("usual", "epochs=2", "epochs=4", 24), ("until", "limit=7", "limit=16", 7)]
)
def test_a_continued_run_equals_one_longer_run(tmp_path, case, first, total, step):
    forked.run(tmp_path / "first", CASES, [case, first])
    rest = forked.run(tmp_path / "rest", CASES, [total], continues=tmp_path / "first")
    assert f"from step {step}," in rest.notices[0] and rest.attempts == 1
    assert rest.digest == forked.plain(tmp_path / "whole", CASES, [case, total]), rest.log


def test_wandb_gets_each_row_once(tmp_path):
    def rows(name, faults):
        offline = {"wandb_error_reporting": "false", "wandb_config_dir": tmp_path, "wandb_cache_dir": tmp_path}
        assert forked.run(
            tmp_path / name, CASES, ["logging_metrics"], faults, ["checkpoint_every=5steps"], **offline
        ).digest
        [journal] = (tmp_path / name).glob("runs/*/wandb-state/*.jsonl")
        entries = [json.loads(line) for line in journal.read_text().splitlines() if line]
        return [(each["step"], {**each["row"], "_timestamp": 0}) for each in entries]

    assert len(alone := rows("alone", "")) == 40 and rows("cut", "term@5,kill@18") == alone


def test_resume_takes_new_arguments_and_export_the_weights(user):
    (out := user.folder / "out").mkdir()
    env = {"OUT": str(out), "FAULTS": "kill@8"}
    user.run("submit", CASES, "--local", "--set", "max_restarts=0", "--set", "max_attempts=1", "--", "usual", env=env)
    user.run("wait", "last", status=1)
    user.run("resume", "last", "--", "epochs=1", env=env)
    user.run("wait", "last")
    assert (out / "digest-0.txt").read_text() == forked.plain(user.folder / "plain", CASES, ["usual", "epochs=1"])
    assert "12-final.ckpt" in user.run("export", "last", "--out", "net.pt").stdout


def verdict(folder, seed):
    (folder / "project").mkdir(parents=True)
    shutil.copy(FOLDER / "faults.py", folder / "project")
    text, batches = nests.compose(seed)
    (script := folder / "project/train.py").write_text(text)
    faults = nests.faults(seed, batches)
    settings = ["checkpoint_every=3steps"] if seed % 2 else ["checkpoint_every=1h", "memory_checkpoints=3steps"]
    plain, cut = forked.plain(folder / "plain", script), forked.run(folder / "cut", script, [], faults, settings)
    about = f"seed {seed}: {faults} {cut.notices}"
    if not cut.digest or cut.attempts < 2 or ("kill" not in faults and steps_in(folder / "cut") > batches):
        return "broken", f"{about}\n{cut.log[-2000:]}"
    if cut.exactness == "bitwise":
        return "exact" if cut.digest == plain else "silent", about
    return "inexact" if cut.digest != plain else "doubted", about


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 300), marks=pytest.mark.thorough)], ids=str)
def test_of_loops_with_a_random_nesting_none_is_silent_and_nearly_all_are_exact(tmp_path, seeds):
    found = collections.defaultdict(list)
    for seed in seeds:
        name, about = verdict(tmp_path / str(seed), seed)
        found[name].append(about)
    print({name: len(each) for name, each in found.items()})
    assert not found["silent"] + found["broken"]
    assert len(found["exact"]) >= 0.95 * len(seeds), found["inexact"] + found["doubted"]


def submit(user, name, line, ranks, faults=""):
    script, *args = line.split()
    (out := user.folder / name).mkdir()
    options = ["--local", "--gpus", ranks, "--seed", 1, "--set", f"code={FOLDER}", "--json"]
    result = user.run("submit", FOLDER / script, *options, "--", *args, env={"OUT": str(out), "FAULTS": faults})
    [run] = json.loads(result.stdout)
    user.run("wait", run["id"])
    [status] = json.loads(user.run("status", run["id"], "--json").stdout)
    return status, [path.read_text() for path in sorted(out.glob("digest-*"))]


def case(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("line", "ranks", "faults"),
    [
        case("function_per_epoch.py", 1, "term@17,term@36"),
        case("function_per_epoch.py workers", 1, "term@30"),
        case("while_true.py", 1, "term@13,term@31"),
        case("next_of_cycle.py", 1, "term@17,term@29"),
        ("trainer_class.py own", 2, "term@21"),
        case("with_accelerate.py", 2, "term@11,term@15"),
        case("cases.py fabric", 2, "term@5,kill@11"),
        case("cases.py distributed workers", 2, "term@5,kill@20"),
        case("cases.py distributed fsdp", 2, "term@5,kill@20"),
        case("cases.py with_deepspeed stage=2", 2, "term@5,term@20"),
        case("cases.py distributed shares", 2, "term@15"),
    ],
)
def test_a_submitted_loop_ends_as_one_left_alone(user, line, ranks, faults):
    (_, expected), (status, got) = submit(user, "alone", line, ranks), submit(user, "cut", line, ranks, faults)
    assert len(expected) == ranks and got == expected
    assert (status["exactness"], status["attempts"]) == ("bitwise", faults.count("@") + 1), status["notices"]
    assert status["loop"].startswith("found at ") and status["step"] == status["total_steps"]


@pytest.mark.thorough
def test_ranks_that_each_train_their_own_weights_are_left_alone(user):
    status, digests = submit(user, "out", "cases.py distributed apart", 2)
    assert len(digests) == 2 and status["resumable"] is False and "hold different weights" in status["notices"][0]


def test_what_the_script_sends_to_loggers_ranks_its_sweep(user):
    (user.folder / "out").mkdir()
    options = ["--local", "--gpus", 1, "--set", f"code={FOLDER}", "--at-once", 1, "--sweep", "lr=0.01,0.00001"]
    user.run("submit", CASES, *options, "--", "logging_metrics", "lr={{ lr }}", env={"OUT": str(user.folder / "out")})
    user.run("wait", "last")
    assert "(lr=0.01), with val/loss" in user.run("report", "last").stdout
    status = json.loads(user.run("status", "last", "--json").stdout)[0]
    assert status["metrics"].keys() == {"loss", "epoch", "train.error", "val/loss", "final"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "script", [FOLDER / "function_per_epoch.py", ROOT / "examples/gpt/train.py"], ids=lambda x: x.parent.name
)
def test_rehearse(user, script):
    result = user.run("rehearse", script, "--local", "--set", f"code={script.parent}", env={"OUT": str(user.folder)})
    assert result.stdout.splitlines()[0] == "exact"
