"""Runs that are not in the user's index: a colleague's folder, and an unpacked archive."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import hpcjobs
from hpcjobs import files
from hpcjobs.cli.main import main
from hpcjobs.runs import index
from hpcjobs.runs.event_types import CurvesOpened
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from support.user import ROOT

ID = "train-909a7f"


def run(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def change_spec(folder, **fields):
    (folder / "spec.json").write_text(json.dumps(json.loads((folder / "spec.json").read_text()) | fields))


@pytest.fixture
def theirs(tmp_path):
    """A run that failed twice after step 8, and has redone two steps."""
    return Path(shutil.copytree(ROOT / "tests/fixtures/format-4/runs" / ID, tmp_path / "their runs" / ID))


def test_a_folder_and_its_archive_are_read_alike_and_left_as_they_are(theirs, tmp_path):
    before = contents(theirs)
    run("collect", theirs, "--out", "run.tar.gz")
    assert "unpack it" in run("status", "run.tar.gz", status=2)
    with tarfile.open("run.tar.gz") as archive:
        archive.extractall(filter="data")
    for path in (theirs, f"{theirs}/", theirs.parent, ID, f"./{ID}"):
        [status] = json.loads(run("status", path, "--json"))
        assert (status["id"], status["step"], status["attempts"]) == (ID, 8, 2)
        assert "resuming at step 6" in run("logs", path) and ID in run("why", path) and ID in run("status", path)
        assert "8 steps in 2 attempts" in run("report", path)
    assert contents(theirs) == before and not index.entries()


def test_an_archive_has_the_curves_and_hydras_config_from_outside_the_run_folder(theirs, tmp_path):
    wanted = [".hydra/config.yaml", "csv/version_0/events.out.tfevents.1", "csv/version_0/metrics.csv"]
    for name in (*wanted, "csv/version_0/samples.txt", "csv/version_1/metrics.csv"):
        files.write_text(tmp_path / "logs" / name, name)
    EventWriter(RunFolder(theirs), "test").write(
        CurvesOpened, fit=0, folders=[f"{tmp_path}/logs/csv/version_0"], writer=""
    )
    index.add(index.IndexEntry(str(theirs), "train", "local", 0))
    run("collect", ID, "--out", "run.tar.gz")
    with tarfile.open("run.tar.gz") as archive:
        packed = {each.name: archive.extractfile(each).read().decode() for each in archive if "/loggers/" in each.name}
    assert packed == {f"{ID}/loggers/{name}": name for name in wanted}
    assert f"outputs     {tmp_path}/logs\n" in run("status", ID)


def test_nothing_is_run_or_recorded_for_a_run_that_looks_dead(theirs, tmp_path):
    change_spec(theirs, on_end=["touch", str(tmp_path / "ran")])
    for path in theirs.glob("events/*"):
        lines = path.read_text().splitlines(True)
        path.write_text("".join(line for line in lines if json.loads(line)["event"] != "ended"))
    before = contents(theirs)
    assert json.loads(run("status", theirs, "--json"))[0]["stale"] == "only its folder was read"
    assert contents(theirs) == before and not (tmp_path / "ran").exists()


def test_an_export_does_not_run_their_set_up(theirs, tmp_path):
    change_spec(theirs, setup=[f"touch {tmp_path / 'ran'}"], python="/no/such/python")
    assert "fit0-step000000006.ckpt" in run("export", theirs, "--out", "weights.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("command", ["cancel", "clean", "sync", "shell"])
def test_commands_that_change_a_run_refuse_it(theirs, command):
    assert "not one of your runs" in run(command, theirs, status=2)


def test_the_path_of_an_own_run_is_that_run_and_the_last_is_the_default(theirs):
    assert "holds no run" in run("status", theirs / "code", status=2)
    index.add(own := index.IndexEntry(str(theirs), "train", "local", 1))
    assert index.find(str(theirs)) == own
    for command in ("logs", "why", "report"):
        assert run(command) == run(command, ID)


def test_python_gets_a_run_and_its_history(theirs):
    found = hpcjobs.get(theirs)
    rows = [json.loads(line) for path in sorted(theirs.glob("metrics/*")) for line in path.read_text().splitlines()]
    name = next(iter(rows[-1]["metrics"]))
    latest = {row["step"]: row["metrics"][name] for row in rows if name in row["metrics"]}
    assert len(rows) > len(latest) > 3, "the run has redone steps"
    assert found.id == found.status()["id"] == ID
    assert found.metrics() == {name: sorted(latest.items())}
    with pytest.raises(hpcjobs.HpcjobsError, match="only be read"):
        found.cancel()
    with pytest.raises(hpcjobs.HpcjobsError, match="no run 'other'"):
        hpcjobs.get("other")


def test_the_runs_of_a_sweep_belong_together(theirs):
    for number in (1, 2):
        member = Path(shutil.copytree(theirs, f"unpacked/grid-ab12-{number}"))
        change_spec(member, group="grid-ab12", name=f"grid/{number}", position=number)
    sweep, one = hpcjobs.get("unpacked"), hpcjobs.get("unpacked/grid-ab12-2")
    assert (sweep.id, sweep.status()["name"], one.id) == ("grid-ab12", "grid", "grid-ab12-2")
    assert sweep.metrics() == {"grid-ab12-1": one.metrics(), "grid-ab12-2": one.metrics()}
