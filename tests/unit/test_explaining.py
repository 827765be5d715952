"""Diagnoses that the lab cannot produce, from recorded text, and reports from recorded events."""

import json
import time
from html.parser import HTMLParser
from unittest import mock

import pytest
from click.testing import CliRunner

from hpcjobs import files
from hpcjobs.cli.main import main
from hpcjobs.control.plan import plan
from hpcjobs.control.resuming import resume
from hpcjobs.errors import InputError
from hpcjobs.explain.comparison import compare
from hpcjobs.explain.diagnosis import diagnose, match
from hpcjobs.explain.html_report import html_report
from hpcjobs.launcher.node_metrics import parse_nvidia_smi
from hpcjobs.runs import index
from hpcjobs.runs.event_types import AllocationStarted, AttemptEnded, AttemptStarted, Ended, FitStarted, Submitted
from hpcjobs.runs.events import EventWriter
from hpcjobs.schedulers.slurm_reasons import explain
from hpcjobs.status.observe import observe, observe_and_repair

HOSTILE = "<script>alert(1)</script>\x1b[2J"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total", "gpu_memory"),
        ("RuntimeError: HIP out of memory. Tried to allocate 20.00 MiB", "gpu_memory"),
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0. Some of your processes", "host_memory"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.", "host_memory"),
        ("RuntimeError: DataLoader worker (pid 5) is killed by signal: Bus error.", "shared_memory"),
        ("OSError: [Errno 122] Disk quota exceeded", "disk_full"),
        (
            "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE",
            "collective_timeout",
        ),
        ("RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms", "collective_timeout"),
        ("URLError: <urlopen error [Errno -3] Temporary failure in name resolution>", "no_internet"),
        ("/usr/bin/python: Error while finding module specification (No module named 'hpcjobs')", "no_hpcjobs"),
        ("AssertionError: shapes differ", None),
    ],
)
def test_recorded_errors(text, cause):
    rule, _ = match("", [text])
    assert (rule and rule.name) == cause


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("QOSMaxGRESPerUser", "you are using all"),
        ("QOSMaxJobsPerUserLimit", "you are using all"),
        ("AssocMaxJobsLimit", "you are using all"),
        ("AssocGrpGRES", "your group is using"),
        ("AssocGrpBillingMinutes", "would not cover"),
        ("AssocGrpCPURunMinutesLimit", "have booked"),
        ("QOSMaxWallDurationPerJobLimit", "its time is over"),
        ("QOSMaxNodePerJobLimit", "larger than"),
        ("QOSMinGRES", "less than"),
        ("ReqNodeNotAvail, Reserved for maintenance", "maintenance"),
        ("ReqNodeNotAvail, UnavailableNodes:n[1-4]", "down, drained"),
        ("launch failed requeued held", "failed launch"),
        ("DependencyNeverSatisfied", "has failed"),
        ("InvalidAccount", "not allowed"),
        ("SomethingNew", "does not know"),
    ],
)
def test_pending_reasons(reason, words):
    assert words in explain(reason).meaning


def test_gpu_use():
    assert parse_nvidia_smi("97, 70123, 81559\n[N/A], 3, 40960\nNo devices\n") == [[97, 70123, 81559], [None, 3, 40960]]


class Recorded:
    """A run on eight GPUs, written down second by second."""

    def __init__(self):
        [planned] = plan("train.py", {"nodes": "2", "gpus": "4"}, [], [], local=True)
        self.run, self.began = planned.run, time.time() - 1000
        self.run.write_spec(planned.spec)
        files.write_json(self.run.code_record, {"files": []})
        self.entry = index.IndexEntry(str(self.run.path), "train", "slurm", self.began)
        index.add(self.entry)
        self.event(0, Submitted)

    def event(self, at, kind, **fields):
        with mock.patch("time.time", return_value=self.began + at):
            EventWriter(self.run, "test", generation=0, job_id="7").write(kind, **fields)

    def attempt(self, number, start, steps, seconds, **ending):
        """Ten seconds of start-up, then a step a second, a tenth of it waiting for data, and two seconds of saving."""
        self.event(start, AttemptStarted, attempt=number, hosts=["a", "b"], world_size=8, checkpoint_mark=0)
        self.event(start + 10, FitStarted, attempt=number, step=steps[0], deterministic=True)
        count, began_at = steps[1] - steps[0], self.began + start + 10
        spent = {"steps": count, "data": count / 10, "validation": 0, "saves": 2, "began_at": began_at}
        progress = {
            "step": steps[1],
            "time": began_at + count + 2,
            "metrics": {HOSTILE: 1, "loss <b>": 1},
            "rate": 1,
            "total_steps": 1100,
        }
        files.write_json(self.run.progress(number), progress | {"spent": spent})
        rows = (
            f'{{"step": {step}, "metrics": {{"loss <b>": {number}}}}}\n' for step in range(steps[0] + 1, steps[1] + 1)
        )
        files.write_text(self.run.metrics(number), "".join(rows))
        if ending:
            self.event(start + seconds, AttemptEnded, attempt=number, step=steps[1], made_progress=True, **ending)


@pytest.fixture
def recorded():
    with mock.patch("hpcjobs.schedulers.slurm.call", return_value=""):
        run = Recorded()
        run.event(55, AllocationStarted, hosts=["a", "b"], since=run.began + 50, gpus=8)
        yield run


def test_the_parts_of_a_report_and_its_page(recorded):
    recorded.attempt(1, 55, (0, 100), 172, cause="hung", detail=HOSTILE)
    recorded.attempt(2, 227, (80, 200), 135, cause="finished", detail="")
    recorded.event(362, Ended, state="completed", reason="")
    [line] = compare(observe([recorded.entry]))
    expected = {"training": 180, "data": 20, "redone": 20, "checkpoints": 4, "start_up": 25, "stalled": 60}
    assert line.costs.seconds == pytest.approx(
        expected | {"validation": 0, "suspended": 0, "other": 3, "queue": 50}, abs=1e-3
    )
    assert (line.costs.gpu_hours, line.costs.useful_share) == pytest.approx((8 * 312 / 3600, 180 / 312))
    assert line.curves["loss <b>"] == [(step, 1 + (step > 80)) for step in range(1, 201)]

    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(html_report([line]))
    assert not {"script", "b", "link", "img"} & {tag for tag, _ in tags}
    assert [attributes["x1"] for _, attributes in tags if attributes.get("class") == "interruption"] == ["220.0"]
    for command in ("status", "why", "report", "logs"):
        shown = CliRunner().invoke(main, [command, "last"], color=True, catch_exceptions=False).output
        assert shown and "\x1b" not in shown


def test_the_best_value_is_of_every_row_however_many_runs_there_are(recorded):
    recorded.attempt(1, 55, (0, 6000), 6010, cause="finished", detail="")
    rows = [{"step": step, "metrics": {"loss": 1 / step}} for step in range(1, 6001)]
    for step in range(500, 6001, 500):
        rows[step - 3]["metrics"]["val_acc"] = 0.95 if step == 2500 else 0.7
    files.write_text(recorded.run.metrics(1), "".join(json.dumps(row) + "\n" for row in rows))
    recorded.event(6100, Ended, state="completed", reason="")
    line, *_ = compare(observe([recorded.entry]) * 200)
    assert line.best == {"loss": 1 / 6000, "val_acc": 0.95}
    assert len(line.curves["val_acc"]) == 12 and len(line.curves["loss"]) < 1000


def test_a_resume_that_comes_second_loses_however_late_it_reads_on(recorded):
    recorded.event(90, Ended, state="failed", reason="raised")
    observe_and_repair([recorded.entry])
    seen = observe(index.entries())
    files.claim(recorded.run.generation(1), {"time": time.time()})
    assert observe(index.entries())[0].state == "pending"
    with (
        mock.patch("hpcjobs.control.resuming.observe_and_repair", return_value=seen),
        pytest.raises(InputError, match="just been"),
    ):
        resume(index.entries(), {}, [], current_code=False)


def test_the_colours_of_an_error_are_not_shown_as_text(recorded):
    recorded.event(90, Ended, state="failed", reason="raised: \x1b[1mdo those steps\x1b[0m")
    for command in (["status"], ["status", "last"], ["wait", "last"]):
        assert "raised: do those steps" in " ".join(CliRunner().invoke(main, command).output.split())


def test_the_first_cause_is_told_from_the_timeouts_that_follow(recorded):
    lines = [
        "Traceback (most recent call last):",
        '  File "t.py", line 1',
        "torch.OutOfMemoryError: CUDA out of memory.",
    ]
    files.write_text(recorded.run.rank_log(1, 5), "\n".join([*lines, ""]))
    files.write_text(recorded.run.rank_log(1, 0), "Watchdog caught collective operation timeout\n")
    recorded.attempt(1, 55, (0, 9), 30, cause="script_error", detail="raised", rank=5, suspects=["b"], followers=7)
    recorded.event(90, Ended, state="failed", reason="raised")
    found = diagnose(*observe([recorded.entry]))
    assert (found.cause, found.rank, found.host, found.evidence) == ("gpu_memory", 5, "b", lines)
    assert "errors of 7 other ranks only followed" in found.summary and "hpcjobs resume" in found.next_step


@pytest.mark.parametrize(
    ("node_metrics", "words"),
    [
        ({"seconds_left": 2000}, "will finish in this allocation"),
        ({"seconds_left": 100}, "needs 3 more allocations"),
        ({"stalled_seconds": 90}, "STALLED: no progress for 1m3"),
        ({"time": 0}, "STALLED: no heartbeat"),
    ],
)
def test_what_status_foresees(recorded, node_metrics, words):
    recorded.attempt(1, 55, (0, 100), None)
    nodes = [{"host": "a", "memory": 1 << 30, "gpus": [[97, 40960, 81920]]}]
    files.write_json(
        recorded.run.node_metrics(1), {"time": time.time(), "seconds_an_allocation": 400, "nodes": nodes} | node_metrics
    )
    with mock.patch("hpcjobs.schedulers.slurm.call", return_value=f"7|RUNNING|None|0|{recorded.run.path}"):
        table, detail = (CliRunner().invoke(main, ["status", *more]).output for more in ([], ["last"]))
    assert words in table and "[......]   9%" in table
    assert "GPUs 97% busy, up to 40.0 of 80 GiB" in detail and "step 1 " in detail
