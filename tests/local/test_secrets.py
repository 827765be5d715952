"""No token reaches a checkpoint, a log or an archive, and a resume does not bring an old one back."""

import base64
import stat
import tarfile

import pytest
import torch

from support import forked
from support.user import SCRIPTS, with_transformers

CASES = SCRIPTS / "resume_cases" / "secret_cases.py"
BASIC = base64.b64encode(b"me:FAKE-db")[:12]


def files_with(folder, *needles):
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return [path for path in paths if any(needle in path.read_bytes() for needle in needles)]


def run_case(run, folder, *args, faults="", settings=("checkpoint_every=2steps",)):
    folder.mkdir()
    (folder / ".env").write_text("")
    outcome = run(folder, CASES, args, faults, settings)
    assert outcome.digest, outcome.log[-3000:]
    return outcome


def assert_keeps_no_token(run, folder, adapter):
    straight, cut = run_case(run, folder / "a", adapter), run_case(run, folder / "b", adapter, faults="term@5")
    assert (cut.digest, cut.attempts, cut.exactness, cut.notices) == (straight.digest, 2, "bitwise", [])
    assert "False" not in cut.digest
    [checkpoints] = folder.glob("b/runs/*/checkpoints")
    assert len(list(checkpoints.iterdir())) > 2 and not files_with(checkpoints, b"FAKE-", BASIC)
    return checkpoints


def test_lightning(tmp_path):
    checkpoints = assert_keeps_no_token(forked.run, tmp_path, "lightning")
    hparams = torch.load(max(checkpoints.iterdir()), weights_only=True)["hyper_parameters"]
    assert hparams["sort_key"] == "validation_loss" and hparams["hub"]["token"].startswith("[secret:HF_TOKEN")


def test_a_plain_loop(tmp_path):
    assert_keeps_no_token(forked.run, tmp_path, "plain")


@pytest.mark.thorough
def test_hugging_faces_trainer(tmp_path):
    with forked.in_another_environment(["support.transformers_preload"], **with_transformers(5)) as run:
        assert_keeps_no_token(run, tmp_path, "huggingface")


def test_a_token_that_is_gone_is_named(tmp_path):
    cut = run_case(forked.run, tmp_path / "a", "plain", "forgets", faults="term@5")
    assert cut.exactness != "bitwise" and any("OPENAI_KEY" in notice for notice in cut.notices)


PRINTS = """
import os, pathlib, sys
print(*(f"{name}={os.environ[name]}" for name in sys.argv[1:]), sep="\\n")
print(open(".env").read())
os.environ["LATE_TOKEN"] = pathlib.Path("../token").read_text()
print("late", os.environ["LATE_TOKEN"])
print(os.environ["LATE_TOKEN"] * 20_000)
pathlib.Path(os.environ["HPCJOBS_RUN_DIR"], "outputs").mkdir(exist_ok=True)
pathlib.Path(os.environ["HPCJOBS_RUN_DIR"], "outputs/own.pt").write_text(open(".env").read() * 999)
raise ValueError(os.environ["LATE_TOKEN"])
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_logs_and_archives(user, start_method):
    tokens = {"AWS_ACCESS_KEY_ID": "FAKEawsid0004", "OPENAI_KEY": "FAKE-openai", "DB": "postgres://me:FAKEpass@db/x"}
    harmless = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "512", "HF_TOKEN_PATH": "/home/me/.hf/token"}
    user.without_torch().write("job.py", PRINTS)
    user.write(".env", 'DB_PASSWORD="FAKE dotenv"\nSERVICE=FAKE0a1b2c3d4e5f6a7b\nMODEL=Llama-3-8B-Instruct\n')
    (user.folder / "token").write_text("FAKE-from-a-file")
    options = ["--set", f"start_method={start_method}", "--set", "max_restarts=0"]
    run = user.submit("job.py", *options, args=[*tokens, *harmless], **tokens, **harmless)
    run.wait("failed")
    logs = run.logs()
    assert "DB=postgres://me:[secret]@db/x" in logs and "late [secret]" in logs and "Llama-3-8B-Instruct" in logs
    assert all(f"{name}={value}\n" in logs for name, value in harmless.items())
    own = run.folder / "outputs" / "own.pt"
    assert files_with(user.home, b"FAKE", b"a-file") == [own]

    user.run("collect", run.id, "--checkpoints", "--out", "run.tar.gz")  # in a shell that has none of them
    assert stat.S_IMODE((user.project / "run.tar.gz").stat().st_mode) == 0o600
    with tarfile.open(user.project / "run.tar.gz") as archive:
        packed = {member.name: archive.extractfile(member).read() for member in archive}
    assert not [name for name, content in packed.items() if b"FAKE" in content]
    blanked = own.read_bytes().replace(b"FAKE dotenv", b"*" * 11).replace(b"FAKE0a1b2c3d4e5f6a7b", b"*" * 20)
    assert packed[f"{run.id}/outputs/own.pt"] == blanked
