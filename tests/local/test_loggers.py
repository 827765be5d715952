"""wandb, TensorBoard and CSV loggers show one curve with each step once, whatever interrupts the run."""

import csv
import socket

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from hpcjobs.runs.wandb import records as wandb_records
from support.wandb_server import API_KEY, WandbServer

STEPS = list(range(12))


@pytest.fixture
def server():
    started = WandbServer()
    yield started
    started.shutdown()
    started.server_close()


@pytest.fixture
def closed_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def offline_rows(run):
    """Return each wandb run's rows, from wandb's own files."""
    rows = {}
    for event in run.events("wandb_started"):
        [path] = run.out.glob(f"wandb/{event['file'].split('/')[-2]}/*.wandb")
        records = [record for record, _ in wandb_records.read(path) if record.HasField("history")]
        rows.setdefault(path.stem.removeprefix("run-"), []).extend(map(wandb_records.row_of, records))
    return rows


def assert_each_step_once(rows, stage):
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    assert [row["trainer/global_step"] for row in rows if f"loss_{stage}" in row] == STEPS
    assert [row[f"epochs_{stage}"] for row in rows if f"epochs_{stage}" in row] == [0, 1, 2]
    for key in ("started", f"test_{stage}", "left_open"):
        assert sum(key in row for row in rows) == 1, key
    assert len(rows) == 12 + 3 + 4


def assert_key_is_not_stored(run):
    assert not [path for path in run.folder.rglob("*") if path.is_file() and API_KEY.encode() in path.read_bytes()]


def test_without_internet_each_step_is_recorded_once_and_sync_uploads_it_once(user, server, closed_url):
    gate = user.folder / "gate"
    faults = "kill@abatch:3,term@abatch:6,kill@bbatch:11,kill@btested"
    no_internet = server.env | {"WANDB_BASE_URL": closed_url}
    run = user.submit("logged.py", "--checkpoint-every", "4steps", faults=faults, gate=gate, **no_internet)

    run.until(lambda: run.records("gate"), "the second fit")
    first, second = offline_rows(run)
    user.run("sync", env=server.env)
    assert_each_step_once(server.history(first), "a")
    assert [row["trainer/global_step"] for row in server.history(second) if "loss_b" in row] == STEPS[:5]
    gate.touch()
    status = run.wait()
    assert status["attempts"] == 5 and status["steps_redone"] > 0
    assert any("wandb is offline" in notice for notice in status["notices"])

    recorded = offline_rows(run)
    assert list(recorded) == [first, second]
    assert len({path.name for path in run.out.glob("wandb/*run-*/*.wandb")}) == 2
    failed = user.run("sync", run.id, env=no_internet, status=1)
    assert "does not answer" in failed.stderr and len(failed.stderr.splitlines()) == 1
    user.run("sync", run.id, env=server.env)
    assert "nothing new" in user.run("sync", env=server.env).stdout
    for stage, wandb_id in (("a", first), ("b", second)):
        assert_each_step_once(recorded[wandb_id], stage)
        assert_each_step_once(server.history(wandb_id), stage)
        summary = server.summary(wandb_id)
        assert (summary[f"epochs_{stage}"], summary[f"test_{stage}"]) == (2, 1)
        assert f"model-{wandb_id}" in server.artifacts
    assert server.summary(first)["by_hand"] == "a"
    assert_key_is_not_stored(run)

    [table] = run.out.glob("csv/version_*/metrics.csv")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    in_table = [(key, int(row["step"])) for row in rows for key, value in row.items() if value]
    [folder] = run.out.glob("tb/version_*")
    events = [event for path in sorted(folder.glob("events.*")) for event in LegacyEventFileLoader(str(path)).Load()]
    on_board = [(value.tag, event.step) for event in events for value in event.summary.value]
    for points in (in_table, on_board):
        for stage in "ab":
            assert sorted(step for key, step in points if key == f"loss_{stage}") == STEPS
            assert sorted(step for key, step in points if key == f"epochs_{stage}") == [3, 7, 11]
            assert [step for key, step in points if key == f"test_{stage}"] == [12]


def test_online_it_is_one_run_and_an_outage_does_not_stop_training(user, server):
    gate = user.folder / "gate"
    env = {**server.env, "WANDB_FINISH_TIMEOUT": 1, "STAGES": "a", "END_HELPER": 1, "GATE": gate}
    run = user.submit("logged.py", "--checkpoint-every", "2steps", faults="term@abatch:1,kill@abatch:5", **env)

    run.until(lambda: run.records("gate"), "the sixth batch")
    [wandb_id] = server.configs
    assert "is online" in user.run("sync", env=server.env).stdout
    server.down = True
    gate.touch()
    status = run.wait()
    assert run.causes() == ["signalled", "rank_killed", "finished"]
    assert [event["offline"] for event in run.events("wandb_started")] == [False] * 3
    assert any("hpcjobs sync" in notice for notice in status["notices"])

    server.down = False
    user.run("sync", env=server.env)
    assert list(server.configs) == [wandb_id]
    assert_each_step_once(server.history(wandb_id), "a")
    assert server.artifacts == [f"model-{wandb_id}"]
    assert_key_is_not_stored(run)


PLAIN = """
import os, signal, sys, wandb
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
run = wandb.init(id="mine", dir=os.environ["OUT"])
run.log({"attempt": attempt})
assert "torch" not in sys.modules
if attempt == 0:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_script_without_a_trainer_or_a_key_appends_offline_under_its_own_id(user, server):
    user.write("alone/plain.py", PLAIN)
    keyless = {**server.env, "WANDB_API_KEY": "", "NETRC": str(user.folder / "netrc")}
    run = user.submit("alone/plain.py", "--set", "start_method=spawn", **keyless)
    assert any("API key" in notice for notice in run.wait()["notices"])
    assert [(row["_step"], row["attempt"]) for row in offline_rows(run)["mine"]] == [(0, 0), (1, 1)]
    assert "wandb login" in user.run("sync", env=keyless, status=1).stderr
    assert not server.configs

    # The records of wandb 0.31.0 and older have no segments.
    without_segments = "from hpcjobs.runs.wandb import records as f\nimport types\n"
    without_segments += "f.record_class = lambda: lambda: types.SimpleNamespace(run=None)\n"
    user.write("old/sitecustomize.py", without_segments)
    old = {**server.env, "PYTHONPATH": f"{user.project}/old:{user.env.get('PYTHONPATH', '')}"}
    assert "would erase the rows" in user.run("sync", env=old, status=1).stderr and not server.configs
