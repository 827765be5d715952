"""What Slurm's accounting allows this user. Many sites have none, or hide it, and then nothing is known."""

import functools
from typing import NamedTuple

from hpcjobs.debug import ignoring
from hpcjobs.errors import SchedulerError
from hpcjobs.schedulers.slurm_commands import call, parse_duration
from hpcjobs.spec import places


class Association(NamedTuple):
    account: str
    is_default: bool
    default_qos: str
    allowed_qos: list[str]
    longest: int | None  # seconds


class Qos(NamedTuple):
    longest: int | None
    budget: str  # in minutes of each resource
    is_preemptible: bool


def _rows(*what: str, fields: str) -> list[list[str]]:
    with ignoring(SchedulerError):
        lines = call("sacctmgr", "-nP", "show", *what, f"format={fields}", timeout=5).splitlines()
        return [line.split("|") for line in lines if line.count("|") == fields.count(",")]
    return []


@functools.cache
def associations(cluster: str | None) -> list[Association]:
    """The default account comes first."""
    fields = "Cluster,Account,DefaultAccount,DefaultQOS,QOS,MaxWall"
    rows = _rows("user", places.user_name(), "withassoc", fields=fields)
    found = [
        Association(account, account == default, its_qos, qos.split(",") if qos else [], parse_duration(wall))
        for its_cluster, account, default, its_qos, qos, wall in rows
        if cluster in (None, its_cluster)
    ]
    return sorted(found, key=lambda each: (not each.is_default, each.account))


@functools.cache
def qos_table() -> dict[str, Qos]:
    rows = _rows("qos", fields="Name,MaxWall,GrpTRESMins,Preempt")
    preemptible = {name for row in rows for name in row[3].split(",")}
    return {name: Qos(parse_duration(wall), budget, name in preemptible) for name, wall, budget, _ in rows}


def longest_time(cluster: str | None, account: str | None, qos: str | None) -> int | None:
    """A QOS's limit outranks the account's."""
    own = next((each for each in associations(cluster) if account in (None, each.account)), None)
    if own and not qos:
        qos = own.default_qos or (own.allowed_qos[0] if len(own.allowed_qos) == 1 else "normal")
    of_qos = qos_table().get(qos) if qos else None
    return (of_qos and of_qos.longest) or (own.longest if own else None)
