"""Scripts that keep state where no list would look. Each resumes exactly, or says what it could not keep."""

import re
import subprocess
from pathlib import Path

import pytest

from support import forked
from support.user import SCRIPTS

CASES = SCRIPTS / "resume_cases"
HABITS = re.findall(r"^def (\w+)\(\):", (CASES / "habits.py").read_text().split("# These ")[1], re.MULTILINE)
NEEDS = {"litdata": "litdata", "hf_stateful": "datasets", "pandas": "pandas", "omegaconf": "omegaconf"}


def both_ways(folder, line, faults, *settings):
    for word, package in NEEDS.items():
        if word in line:
            pytest.importorskip(package)
    script, *args = line.split()
    straight, cut = (
        forked.run(folder / name, CASES / script, args, each, settings) for name, each in (("a", ""), ("b", faults))
    )
    assert straight.digest, straight.log[-3000:]
    assert cut.digest and cut.attempts == faults.count("@") + 1, cut.log[-3000:]
    return straight, cut


def skip_small_pids():
    """hpcjobs takes no number under 1,000 for a process's id, and the ids start again from there at their limit."""
    limit = int(Path("/proc/sys/kernel/pid_max").read_text())
    while not 1000 < int(subprocess.check_output("echo $$", shell=True)) < limit - 1000:
        pass


@pytest.mark.parametrize(
    ("line", "faults"),
    [
        ("litdata_stream.py", "term@3"),
        ("litdata_stream.py workers", "term@3,term@5,term@16"),
        ("litdata_stream.py combined", "term@3,term@16,term@20"),
        ("hf_stateful_shuffle.py noshuffle", "term@9,term@12"),
        ("hf_stateful_shuffle.py set_epoch", "term@9,term@24,term@30"),
        ("hf_stateful_shuffle.py set_epoch workers", "term@9,term@30"),
        ("rollout_stream.py", "term@11,term@16"),
        ("tuner.py milestones bare", "term@6"),
        ("tuner.py milestones", "term@6,term@18"),
        ("tuner.py", "term@6"),
        ("reload_next_chunk.py saved", "term@15"),
        ("reload_next_chunk.py", "term@6,term@15"),
        *((f"curriculum.py {place}", "term@11") for place in ("hparams", "config", "tensor", "dataset persistent")),
        ("ema_callback.py", "term@11"),
        ("ema_callback.py saved", "term@11,term@32"),
        ("endless_stream.py", "term@8,term@16,term@19"),
        ("endless_stream.py sized", "term@8,term@16,term@19"),
        ("memory_logger.py", "term@19"),
        ("fresh_folder.py wipe", "term@27"),
        ("fresh_folder.py new", "term@19,term@27"),
        ("scratch_best.py", "term@112,term@205"),
        *((f"habits.py {name}", "term@11,term@16,term@20") for name in HABITS),
    ],
)
def test_it_resumes_exactly(tmp_path, line, faults):
    if "things_of_the_process" in line:
        skip_small_pids()
    straight, cut = both_ways(tmp_path, line, faults)
    assert (cut.digest, cut.exactness, cut.notices) == (straight.digest, "bitwise", [])


@pytest.mark.parametrize("step", [11, 16], ids=["within an epoch", "at its end"])
@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("clock_stream_of_a_class", "train_dataloader gave other batches"),
        ("batches_that_cannot_be_read", "hold an object that cannot be compared"),
        ("unseeded_augmentation", "train_dataloader gave other batches"),
        ("unseeded_split", "train_dataloader.dataset is not what the script built"),
        ("unseeded_generator", "model.rng is a random generator without a seed"),
        ("seed_from_the_system", "torch.seed(), which takes a seed from the system. That defeats --seed"),
        ("seed_from_the_clock", "The script chose another seed"),
        ("hook_added_later", "model.head gained or lost hooks"),
        ("gradient_masked_later", "model.head.weight is not as it was"),
        ("callback_added_later", "trainer.callbacks is not as it was"),
        ("too_large", "train_dataloader.dataset.table had changed, and is too large"),
    ],
)
def test_it_says_what_it_cannot_keep(tmp_path, name, says, step):
    cut = forked.run(tmp_path, CASES / "habits.py", [name], f"term@{step}")
    assert cut.digest and cut.exactness == "inexact" and says in " ".join(cut.notices), cut.log[-2000:]


def test_an_object_that_cannot_be_read_is_named(tmp_path):
    cut = forked.run(tmp_path, CASES / "habits.py", ["object_that_cannot_be_read"], "term@11")
    assert cut.exactness == "unverified" and cut.notices[0].startswith("model.sum is a compiled object")


def test_a_redone_step_shows_state_that_no_walk_can_find(tmp_path):
    _, cut = both_ways(tmp_path, "habits.py state_in_a_library", "kill@15", "checkpoint_every=9steps")
    assert cut.exactness == "inexact" and re.match(r"The loss of step \d+ differs", cut.notices[0])


def test_status_and_why_say_what_was_checked(user):
    command = ["resume_cases/ema_callback.py", "--gpus", 2, "--seed", 1, "--checkpoint-every", "6steps"]
    run, straight = (user.submit(*command, faults=faults) for faults in ("kill@10,term@14", ""))
    status, alone = run.wait(), straight.wait()
    assert (run.out / "digest-1.txt").read_text() == (straight.out / "digest-1.txt").read_text()
    assert (status["exactness"], alone["checked"]) == ("bitwise", None)
    checked = status["checked"]
    assert checked == run.why()["checked"] and checked["resumes"] == checked["batches"] == 2
    assert checked["objects"] >= 4 and checked["losses"] >= 2 and checked["epochs"] >= 1
    for view in ("status", "why"):
        text = " ".join(user.run(view, run.id).stdout.split())
        assert "each loss that was computed again" in text and "the script's state" in text
    assert not (run.folder / "step-records").exists() and not (run.folder / "script-checkpoints").exists()


def test_a_script_that_fails_only_because_it_was_started_again(user):
    run = user.submit("resume_cases/fresh_folder.py", args=["refuse"], faults="term@27")
    run.wait("failed")
    assert run.why()["cause"] == "started_again" and "exist_ok" in run.why()["next_step"]
    script = user.project / "resume_cases/fresh_folder.py"
    script.write_text(script.read_text().replace('"wipe" in MODE', "True").replace('"refuse" in MODE', "False"))
    run.resume("--current-code")
    assert run.wait()["exactness"] == "bitwise" and "top-epoch=1.ckpt" in (run.out / "digest-0.txt").read_text()


def test_the_best_checkpoint_outlasts_a_temporary_folder(user):
    run = user.submit("resume_cases/scratch_best.py")
    run.wait()
    user.run("export", run.id, "--out", user.folder / "weights.pt")
    assert (run.folder / "best.ckpt").resolve() == run.folder.resolve() / "checkpoints/scripts-best.ckpt"


INSTALLED = {
    "tool/__init__.py": "",
    "tool/__main__.py": "from tool.cli import main\nmain()\n",
    "tool/cli.py": "import sys\ndef main():\n    print('the tool got', sys.argv[1:], open(sys.argv[-1]).read())\n",
    "tool-1.dist-info/METADATA": "Name: tool\nVersion: 1\n",
    "tool-1.dist-info/entry_points.txt": "[console_scripts]\nmy-tool = tool.cli:main\n",
}


@pytest.mark.parametrize("target", ["my-tool", "tool"])
def test_an_installed_command_or_module_is_a_target(user, target):
    for name, text in INSTALLED.items():
        user.without_torch().write(f"../site-packages/{name}", text)
    assert "is not a template" in user.run("submit", target, "--local", status=2).stderr
    user.env["PYTHONPATH"] = f"{user.folder / 'site-packages'}:{user.env.get('PYTHONPATH', '')}"
    user.write("settings.yaml", "frozen at submit")
    run = user.submit(target, args=["train", "settings.yaml"])
    assert run.wait()["name"] == target
    assert "the tool got ['train', 'settings.yaml'] frozen at submit" in run.logs()
    assert (run.folder / "code/settings.yaml").read_text() == "frozen at submit"
