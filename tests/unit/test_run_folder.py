import json
import subprocess
from pathlib import Path

import pytest

from hpcjobs import files
from hpcjobs.control.plan import plan
from hpcjobs.control.submission import snapshot_code
from hpcjobs.errors import InputError
from hpcjobs.runs import index
from hpcjobs.runs.event_types import AttemptEnded, FitStarted, Notice, Submitted
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.logs.writing import LogWriter
from hpcjobs.runs.script_files import claims
from hpcjobs.runs.snapshot import CodeSnapshot


def frozen(tree):
    for name, text in tree.items():
        files.write_text(Path(name), text)
    [planned] = plan("train.py", {}, [], [], local=True)
    snapshot_code(planned.run, planned.spec)
    return planned.run, CodeSnapshot(planned.run, planned.spec)


def test_source_and_configs_are_copied_and_the_rest_is_linked(tmp_path):
    Path("loop").symlink_to(".")
    Path("images").mkdir()
    for name in ("__init__.py", *map(str, range(10_000))):
        Path("images", name).touch()
    tree = {"src/net/a.py": "", "src/net/vocab.bin": "", "conf/a.yaml": "", "data/x.bin": "", "env/pyvenv.cfg": ""}
    run, code = frozen(tree | {"env/lib/b.py": "", "big.json": "0" * 2_000_000})
    assert json.loads(run.code_record.read_text())["files"] == ["conf/a.yaml", "src/net/a.py", "train.py"]
    for name in ("data", "env", "images", "loop", "big.json", "src/net/vocab.bin"):
        assert (run.code / name).readlink() == tmp_path / name
    assert code.import_path(str(tmp_path / "src")) == str(run.code / "src")
    assert code.import_path(str(tmp_path / "env/lib")) == str(tmp_path / "env/lib")


def test_a_package_that_is_named_like_a_folder_of_results_is_frozen():
    tree = ["app/outputs/__init__.py", "app/wandb/hooks.py", "outputs/2026/.hydra/config.yaml", "wandb/run/code/a.py"]
    run, _ = frozen(dict.fromkeys(tree, ""))
    assert json.loads(run.code_record.read_text())["files"] == [*tree[:2], "train.py"]


@pytest.mark.parametrize(
    ("folder", "left", "known_to"),
    [
        ("logs", "train/runs/2026/csv/hparams.yaml", None),
        ("src/results", "metrics.json", None),
        ("out", "train.py", None),
        ("tb", "version_0/hparams.yaml", None),
        ("tuned", "checkpoint-50/config.json", None),
        ("anything", "seed0/metrics.json", "git"),
        ("anything", "seed0/backup/model.py", "git"),
        ("anything", "seed0/metrics.json", "the record"),
        ("anything", "seed0/backup/model.py", "the record"),
    ],
)
def test_what_runs_leave_in_a_folder_does_not_move_the_next_runs_outputs(tmp_path, folder, left, known_to):
    for _ in range(2):
        if known_to == "git":
            Path(".gitignore").write_text(f"{folder}/\n")
        elif known_to:
            claims.store(str(tmp_path / folder / left), claims.Claim(frozen({})[0], claims.Use.RESULT))
        run, _ = frozen({"src/net.py": "", "configs/logs/a.yaml": "", f"{folder}/{left}": ""})
        assert (run.code / folder).readlink() == tmp_path / folder
        assert json.loads(run.code_record.read_text())["files"] == ["configs/logs/a.yaml", "src/net.py", "train.py"]


def test_a_folder_that_was_empty_is_copied_once_it_holds_code_or_configs():
    frozen({f"{name}/.gitkeep": "" for name in ("experiments", "lib", "src")})
    tree = ["experiments/base.yaml", "lib/vision/net.py", "src/net/__init__.py"]
    run, _ = frozen(dict.fromkeys(tree, ""))
    assert json.loads(run.code_record.read_text())["files"] == [*tree, "train.py"]


def test_events_that_the_disk_refuses_are_written_later(tmp_path):
    events = EventWriter(run := RunFolder(tmp_path), "test")
    run.events.write_text("in the way")
    events.write(Notice, text="first")
    assert events.error
    run.events.unlink()
    events.write(Notice, text="second")
    assert History.of(run).notices == ["first", "second"] and not events.error


def test_the_commit_and_the_diff_are_kept():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    Path("secrets.yaml").write_text("a: old")
    for command in (["init", "-q"], ["add", "train.py", "secrets.yaml"], ["commit", "-qm", "first"]):
        subprocess.run([*git, *command], check=True)
    run, _ = frozen({"train.py": "print('edited')\n", "secrets.yaml": "a: hidden"})
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert json.loads(run.code_record.read_text())["commit"] == commit
    assert "+print('edited')" in run.code_diff.read_text() and "hidden" not in run.code_diff.read_text()


def test_steps_redone_and_a_half_written_event(tmp_path):
    run = RunFolder(tmp_path)
    for attempt, first, last in ((1, 0, 17), (2, None, 0), (3, 10, 12), (4, 10, 30), (5, 30, 40)):
        events = EventWriter(run, "test", attempt=attempt)
        if first is not None:
            events.write(FitStarted, step=first, deterministic=attempt != 4)
        events.write(AttemptEnded, cause="rank_killed", detail="", step=last, made_progress=False)
    (run.events / "torn.jsonl").write_text('{"event": "ended", "ti')
    history = History.of(run)
    assert (history.step, history.steps_redone, history.exactness, history.ending) == (40, 9, "state", None)


def test_a_claim_has_one_winner(tmp_path):
    assert [files.claim(tmp_path / "a", n) for n in range(3)] == [True, False, False]
    assert files.claimed_value(tmp_path / "a") == 0 and not list(tmp_path.glob(".a*"))


def test_a_folder_from_a_newer_version_is_refused(tmp_path):
    files.write_json(tmp_path / "spec.json", {"format": 99})
    with pytest.raises(InputError, match="newer hpcjobs"):
        RunFolder(tmp_path).read_spec()


def test_ways_to_name_a_run(tmp_path):
    for created, (run_id, name) in enumerate([("net-aa11", "net"), ("net-ab22", "net"), ("other-cc33", "other")]):
        index.add(index.IndexEntry(str(tmp_path / run_id), name, "slurm", created))
    EventWriter(RunFolder(tmp_path / "net-aa11"), "user").write(Submitted, job_id="77")
    found = [index.find(text).folder.id for text in ("last", "net", "net-aa", "77", "net-aa11")]
    assert found == ["other-cc33", "net-ab22", "net-aa11", "net-aa11", "net-aa11"]
    for text, message in (("net-a", "begins 2 run ids"), ("ohter", "Did you mean 'other'")):
        with pytest.raises(InputError, match=message):
            index.find(text)


def test_progress_bars_do_not_bloat_a_log(tmp_path):
    log = LogWriter(tmp_path / "log")
    log.feed(b"first\n")
    for percent in range(101):
        log.feed(b"\rtraining %d%%" % percent)
    log.feed(b"\n\x1b[31mred\x1b[0m\r\nlast words")
    log.close()
    lines = [line.split(" ", 1)[1] for line in (tmp_path / "log").read_text().splitlines()]
    assert lines == ["first", "training 0%", "training 100%", "red", "last words"]
