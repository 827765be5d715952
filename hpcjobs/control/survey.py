"""Write a site profile from what a cluster says of itself."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from hpcjobs.control.starters import quoted
from hpcjobs.errors import InputError
from hpcjobs.schedulers import slurm_limits
from hpcjobs.schedulers.slurm import Slurm
from hpcjobs.schedulers.slurm_commands import call, parse_fields
from hpcjobs.spec import places, sites
from hpcjobs.spec.resources import NodeKind
from hpcjobs.spec.values import format_walltime


def survey() -> tuple[str, str]:
    """Return the profile's name and its text."""
    if not shutil.which("sinfo"):
        raise InputError("There is no Slurm here to ask; run this on the cluster's login node.")
    slurm = Slurm()
    kinds, cluster = slurm.node_kinds(), slurm.cluster_name() or "default"
    known, profiles = sites.profiles(None, cluster)
    is_shared = any(path.stem == known and path.parent != places.user_sites_folder() for path in profiles)
    name, known = known or cluster, known if is_shared else None
    config = dict(re.findall(r"^(\w+)\s*= (.*)$", call("scontrol", "show", "config"), re.MULTILINE))
    own = slurm_limits.associations(cluster)
    accounts = list(dict.fromkeys(each.account for each in own))
    qos = sorted({name for each in own for name in each.allowed_qos})
    closed = _closed_partitions(next(iter(accounts), None))
    with_gpus = [kind for kind in kinds if kind.gpus and kind.partition not in closed]
    # Preemption is no harm to us, but a partition for debugging is too short.
    best = max(
        with_gpus, key=lambda k: (k.is_default, (k.time_limit or 1e9) >= 4 * 3600, k.count * k.gpus), default=None
    )
    scratch, local_disk = places.find_scratch(), config.get("TmpFS", "/tmp").strip()
    lines = [f"# From what sinfo, scontrol and sacctmgr say of {cluster}. Check it with `hpcjobs doctor`."]
    lines += [f"# It adds to the shared profile {known}."] if known else [f"clusters: [{quoted(cluster)}]"]
    lines += ["", *(_describe(kind) + "; closed to you" * (kind.partition in closed) for kind in kinds)]
    lines += [_line("partition", best.partition if best else None, use=not known)]
    lines += ["", f"# Your accounts: {', '.join(accounts) or 'none that sacctmgr knows'}"]
    lines += [_line("account", next(iter(accounts), None), use=bool(accounts))]
    lines += ["# Your QOS:", *map(_describe_qos, qos), _line("qos", qos[0], use=False)] if qos else []
    # So that others can use the same profile.
    scratch_text = "$SCRATCH" if os.environ.get("SCRATCH") == str(scratch) else _with_any_user(scratch)
    lines += [
        "",
        "# A large disk that all nodes share.",
        _line("scratch", scratch_text, use=not known and scratch != Path.home()),
        "# purge_after: 30d    # if the site deletes old files there",
    ]
    lines += ["# A node's own disk.", _line("local_dir", local_disk, use=not known and local_disk != "/tmp"), ""]
    lines += [f"# Preemption: {config.get('PreemptMode', 'unknown')}. KillWait: {config.get('KillWait', 'unknown')}."]
    lines += [
        "# requeue: false      # if the site forbids requeueing",
        "# internet: false     # if compute nodes have none",
    ]
    return name, "\n".join([*lines, "# setup: [module load cuda]", ""])


def _line(key: str, value: str | None, use: bool) -> str:
    return f"{'' if use and value else '# '}{key}: {quoted(value or 'NAME')}"


def _describe(kind: NodeKind) -> str:
    gpus = f"{kind.gpus} {'/'.join(kind.gpu_models) or 'GPUs'}" if kind.gpus else "no GPU"
    limit = f"up to {format_walltime(kind.time_limit)}" if kind.time_limit else "no time limit"
    name = f"{kind.partition} (default)" if kind.is_default else kind.partition
    return f"# {name}: {kind.count} nodes with {gpus}, {kind.cpus} CPUs and {kind.mem // 1024}G; {limit}"


def _with_any_user(path: Path) -> str:
    return str(Path(*("${USER}" if part == places.user_name() else part.replace("$", "$$") for part in path.parts)))


def _describe_qos(name: str) -> str:
    qos = slurm_limits.qos_table().get(name, slurm_limits.Qos(None, "", False))
    parts = [f"up to {format_walltime(qos.longest)}" if qos.longest else "no time limit of its own"]
    parts += [f"a budget of {qos.budget} minutes"] if qos.budget else []
    return f"#   {name}: {'; '.join([*parts, *['can be preempted'] * qos.is_preemptible])}"


def _closed_partitions(account: str | None) -> set[str]:
    closed, groups = set(), subprocess.run(["id", "-Gn"], capture_output=True, text=True).stdout.split()
    for line in call("scontrol", "--oneliner", "show", "partition").splitlines():
        fields = {name: set(text.split(",")) for name, text in parse_fields(line).items()}
        lacks_group = {"ALL", *groups}.isdisjoint(fields.get("AllowGroups", {"ALL"}))
        lacks_account = account and {"ALL", account}.isdisjoint(fields.get("AllowAccounts", {"ALL"}))
        if lacks_group or lacks_account or account in fields.get("DenyAccounts", ()):
            closed |= fields["PartitionName"]
    return closed
