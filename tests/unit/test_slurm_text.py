import pytest

from hpcjobs.runs.history import Cause
from hpcjobs.schedulers.base import Fate, Job, Phase
from hpcjobs.schedulers.slurm import parse_jobs
from hpcjobs.schedulers.slurm_allocation import read_fate
from hpcjobs.schedulers.slurm_commands import parse_fields, parse_node_kinds
from hpcjobs.spec.resources import NodeKind

SINFO = """\
cpu*|128|256000|infinite|(null)
gpu|64|512000+|1-00:00:00|gpu:a100:4(S:0-1),nvme:3500
gpu|48|192000|30:00|gpu:2
mig|64|512000|2:00:00|gpu:1g.10gb:7(S:0),gpu:3g.40gb:2(S:1)
"""


def test_node_kinds():
    assert parse_node_kinds(SINFO, None) == [NodeKind(128, 256000, 0)]
    assert parse_node_kinds(SINFO, "gpu") == [
        NodeKind(64, 512000, 4, ("a100",), 86400),
        NodeKind(48, 192000, 2, (), 1800),
    ]
    assert parse_node_kinds(SINFO, "mig,none") == [NodeKind(64, 512000, 9, ("1g.10gb", "3g.40gb"), 7200)]


def test_jobs_are_known_by_folder_and_id():
    text = "7|PENDING|Priority|/s/a|b/run-1\n7|CANCELLED by 5|None|/s/run-2\n8|BRAND_NEW|None|/s/run-3\nnoise"
    assert parse_jobs(text) == {
        ("run-1", "7"): Job(Phase.QUEUED, "PENDING", "Priority"),
        ("run-2", "7"): Job(Phase.CANCELLED, "CANCELLED"),
        ("run-3", "8"): Job(Phase.RUNNING, "BRAND_NEW"),
    }


@pytest.mark.parametrize(
    ("fields", "fate"),
    [
        ("JobState=RUNNING Restarts=1 PreemptTime=None", Fate()),
        ("JobState=RUNNING Restarts=1 PreemptTime=2026-01-01T00:00:00", Fate(Cause.PREEMPTED)),
        ("JobState=COMPLETING Restarts=2", Fate(Cause.PREEMPTED, requeued=True)),
        ("JobState=COMPLETING Restarts=1 Reason=TimeLimit", Fate(Cause.TIME_LIMIT, ended=True)),
        ("JobState=COMPLETING Restarts=1 Reason=NodeDown", Fate(Cause.NODE_LOST, ended=True)),
        ("JobState=COMPLETING Restarts=1 PreemptTime=2026-01-01T00:00:00", Fate(Cause.PREEMPTED, ended=True)),
        ("JobState=COMPLETING Restarts=1 Reason=None", Fate(Cause.CANCELLED, ended=True)),
        ("JobState=CANCELLED Restarts=2", Fate(Cause.CANCELLED, ended=True)),
    ],
)
def test_fates(fields, fate):
    shown = f"JobId=7 JobName=x JobState=CANCELLED\n   {fields}\n   WorkDir=/a Restarts=9"
    assert read_fate(parse_fields(shown), restarts_at_start=1) == fate
