import contextlib
import dataclasses

import pytest

from hpcjobs.errors import InputError
from hpcjobs.runs.history import Cause
from hpcjobs.schedulers.base import Job, JobPhase, JobState
from hpcjobs.schedulers.slurm import parse_jobs
from hpcjobs.schedulers.slurm_allocation import read_job_state
from hpcjobs.schedulers.slurm_commands import (
    parse_allocated,
    parse_ended_tasks,
    parse_fields,
    parse_node_kinds,
    parse_requeue_delay,
)
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.resources import NodeKind, check_request, in_partition, with_defaults

SINFO = """\
cpu*|100|128|256000|infinite|(null)
gpu|8|64|512000+|1-00:00:00|gpu:a100:4(S:0-1),nvme:3500
gpu|2|48|192000|30:00|gpu:2
mig|1|64|512000|2:00:00|gpu:1g.10gb:7(S:0),gpu:3g.40gb:2(S:1)
"""


def test_node_kinds():
    kinds = parse_node_kinds(SINFO)
    assert in_partition(kinds, None) == [NodeKind(128, 256000, 0, count=100, partition="cpu")]
    assert in_partition(kinds, "gpu") == [
        NodeKind(64, 512000, 4, ("a100",), 86400, 8, "gpu", False),
        NodeKind(48, 192000, 2, (), 1800, 2, "gpu", False),
    ]
    assert in_partition(kinds, "mig,none") == [NodeKind(64, 512000, 9, ("1g.10gb", "3g.40gb"), 7200, 1, "mig", False)]


def shown_node(usable=64, reserved="", partitions="gpu", comment=""):
    return (
        f"NodeName=g1 CoresPerSocket=16  CPUAlloc=0 CPUEfctv={usable} CPUTot=64 Gres=gpu:a100:4(S:0-1),nvme:3500 "
        f"OS=Linux 6.1 #1 SMP  RealMemory=512000 AllocMem=0 Boards=1 {reserved} State=IDLE Partitions={partitions}  "
        f"BootTime=None CfgTRES=cpu={usable},mem=500G Comment={comment}\n"
    )


def test_what_nodes_reserve_for_the_system_is_not_offered():
    nodes = 5 * shown_node(60, "CoreSpecCount=2 CPUSpecList=30-31,62-63 MemSpecLimit=64000", "other,gpu")
    nodes += shown_node(reserved="MemSpecLimit=12000") + 2 * shown_node(comment="try MemSpecLimit=9\nand more")
    kinds = in_partition(parse_node_kinds(SINFO, nodes), "gpu")
    sizes = [(kind.count, kind.cpus, kind.mem) for kind in kinds]
    assert sizes == [(5, 60, 448000), (1, 64, 500000), (2, 64, 512000), (2, 48, 192000)]
    spec = JobSpec("n", "s", "c", "w", "s", "p", 0, "slurm", gpus=4, partition="gpu", defaulted=["cpus", "mem"])
    spec = with_defaults(spec, kinds)
    assert (spec.cpus, spec.mem) == (15, 425600)
    check_request(dataclasses.replace(spec, cpus=16, nodes=3), kinds)
    with pytest.raises(InputError, match="has 3 such nodes"):
        check_request(dataclasses.replace(spec, cpus=16, nodes=4), kinds)


@pytest.mark.parametrize("nodes", ["No nodes in the system", shown_node("N/A", "CoreSpecCount=2"), shown_node()])
def test_nodes_that_tell_of_no_reserve_change_nothing(nodes):
    assert parse_node_kinds(SINFO, nodes) == parse_node_kinds(SINFO)


def test_a_partition_without_nodes_is_listed():
    assert parse_node_kinds("new|0|0|0|infinite|(null)") == [NodeKind(0, 0, 0, (), None, 0, "new", False)]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"gpus": 1}, "partition cpu has no GPUs; ask for --gpus 0. Or add --partition gpu"),
        ({"partition": "gpu", "gpus": 6}, "has 4 GPUs a node; 6 GPUs need --nodes 2 --gpus 3"),
        ({"partition": "gpu", "gpus": 1, "gpu_model": "h100"}, "has no h100 GPUs; it has a100"),
        ({"partition": "gpu", "gpus": 4, "cpus": 20}, "has 64 CPUs a node; with 4 ranks on each, --cpus can be 16"),
        ({"partition": "gpu", "gpus": 4, "nodes": 9}, "has 8 such nodes"),
        ({"mem": 300_000}, "--mem is per node, and can be 256000M"),
        ({"partition": "mig", "time": 9000}, "allows 02:00:00"),
        ({"partition": "gpu,mig", "gpus": 9, "time": 60}, None),
        ({"partition": "mig", "gpus": 1, "gpu_model": "h100_1g.10gb", "time": 60}, None),
        ({"gpus": 1, "constraint": "gpu"}, None),
    ],
)
def test_a_request_is_checked_against_the_cluster(request_, message):
    spec = JobSpec("n", "s", "c", "w", "s", "p", 0, "slurm", **request_)
    with pytest.raises(InputError, match=message) if message else contextlib.nullcontext():
        check_request(spec, parse_node_kinds(SINFO))


@pytest.mark.parametrize(
    "resources",
    ["TRES=cpu=16,mem=8G,node=2,billing=16,gres/gpu=6", "AllocTRES=cpu=16,node=2 TresPerNode=gres/gpu:a100=3"],
    ids=["22.05", "23.11"],
)
def test_what_an_interactive_job_has(resources):
    assert parse_allocated(f"JobId=1\n  {resources}\n") == NodeKind(cpus=8, mem=0, gpus=3, count=2)


def test_a_job_that_a_sibling_cluster_runs_is_alive():
    assert parse_jobs("7|REVOKED|None|None|/s/run-1")["run-1", "7"].alive


def test_jobs_are_known_by_folder_and_id():
    text = (
        "7|PENDING|Priority|99|/s/a|b/run-1\n7|CANCELLED by 5|None|None|/s/run-2\n8|BRAND_NEW|None|N/A|/s/run-3\nnoise"
    )
    assert parse_jobs(text) == {
        ("run-1", "7"): Job(JobPhase.QUEUED, "PENDING", "Priority", 99),
        ("run-2", "7"): Job(JobPhase.CANCELLED, "CANCELLED"),
        ("run-3", "8"): Job(JobPhase.RUNNING, "BRAND_NEW"),
    }


@pytest.mark.parametrize(
    ("fields", "job_state"),
    [
        ("JobState=RUNNING Restarts=1 PreemptTime=None", JobState()),
        ("JobState=RUNNING Restarts=1 PreemptTime=2026-01-01T00:00:00", JobState(Cause.PREEMPTED)),
        ("JobState=RUNNING Restarts=1 PreemptTime=1700000005 SuspendTime=1700000090 StartTime=1700000000", JobState()),
        ("JobState=RUNNING Restarts=1 PreemptTime=1700000005 SuspendTime=None StartTime=1700000090", JobState()),
        ("JobState=COMPLETING Restarts=2", JobState(Cause.PREEMPTED, requeued=True)),
        ("JobState=COMPLETING Restarts=1 Reason=TimeLimit", JobState(Cause.TIME_LIMIT, ended=True)),
        ("JobState=COMPLETING Restarts=1 Reason=NodeDown", JobState(Cause.NODE_LOST, ended=True)),
        ("JobState=COMPLETING Restarts=1 PreemptTime=2026-01-01T00:00:00", JobState(Cause.PREEMPTED, ended=True)),
        ("JobState=COMPLETING Restarts=1 Reason=None", JobState(Cause.CANCELLED, ended=True)),
        ("JobState=CANCELLED Restarts=2", JobState(Cause.CANCELLED, ended=True)),
    ],
)
def test_fates(fields, job_state):
    shown = f"JobId=7 JobName=x JobState=CANCELLED\n   {fields}\n   WorkDir=/a Restarts=9"
    assert read_job_state(parse_fields(shown), restarts_at_start=1) == job_state


@pytest.mark.parametrize(
    ("config", "seconds"),
    [
        ("AuthInfo                = (null)\nSchedulerParameters     = (null)", 120),
        ("AuthInfo                = socket=/run/munge.sock,cred_expire=5", 5),
        ("AuthInfo                = cred_expire=300\nSchedulerParameters     = bf_continue,requeue_delay=10", 10),
    ],
)
def test_the_delay_of_a_requeue(config, seconds):
    assert parse_requeue_delay(config) == seconds


def test_the_tasks_of_whose_end_srun_tells():
    assert parse_ended_tasks(b"srun: error: n2: task 1: Exited with exit code 3") == [1]
    assert parse_ended_tasks(b"srun: error: n[2-4,7]: tasks 1-3,6: Killed") == [1, 2, 3, 6]
    assert parse_ended_tasks(b"srun: error: Node failure on n2") == []
