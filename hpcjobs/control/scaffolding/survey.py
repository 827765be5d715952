"""Write a site profile from what a cluster says of itself."""

import re
import shutil

from hpcjobs.control.scaffolding.starters import quoted
from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError, SchedulerError
from hpcjobs.schedulers.slurm import Slurm
from hpcjobs.schedulers.slurm_commands import call
from hpcjobs.spec import places, sites
from hpcjobs.spec.resources import NodeKind
from hpcjobs.spec.values import format_walltime


def survey() -> tuple[str, str]:
    """Return the profile's name and its text."""
    if not shutil.which("sinfo"):
        raise InputError("There is no Slurm here to ask; run this on the cluster's login node.")
    slurm = Slurm()
    kinds, cluster = slurm.node_kinds(), slurm.cluster_name() or "default"
    known, _ = sites.profiles(None, cluster)
    config = dict(re.findall(r"^(\w+)\s*= (.*)$", call("scontrol", "show", "config"), re.MULTILINE))
    accounts, qos = _associations(cluster)
    with_gpus = [kind for kind in kinds if kind.gpus]
    # Preemption is no harm to us, but a partition for debugging is too short.
    best = max(
        with_gpus, key=lambda k: (k.is_default, (k.time_limit or 1e9) >= 4 * 3600, k.count * k.gpus), default=None
    )
    scratch, local_disk = places.find_scratch(), config.get("TmpFS", "/tmp").strip()
    lines = [f"# From what sinfo, scontrol and sacctmgr say of {cluster}. Check it with `hpcjobs doctor`."]
    lines += [f"# It adds to the shared profile {known}."] if known else [f"clusters: [{quoted(cluster)}]"]
    lines += ["", *map(_describe, kinds)]
    lines += [_line("partition", best.partition if best else None, use=not known)]
    lines += ["", f"# Your accounts: {', '.join(accounts) or 'none that sacctmgr knows'}"]
    lines += [_line("account", next(iter(accounts), None), use=bool(accounts))]
    lines += [f"# Your QOS: {', '.join(qos)}", _line("qos", qos[0], use=False)] if qos else []
    lines += [
        "",
        "# A large disk that all nodes share.",
        _line("scratch", str(scratch), use=not known and "scratch" in str(scratch).lower()),
    ]
    lines += ["# A node's own disk.", _line("local_dir", local_disk, use=not known and local_disk != "/tmp"), ""]
    lines += [f"# Preemption: {config.get('PreemptMode', 'unknown')}. KillWait: {config.get('KillWait', 'unknown')}."]
    lines += [
        "# requeue: false      # if the site forbids requeueing",
        "# internet: false     # if compute nodes have none",
    ]
    return known or cluster, "\n".join([*lines, "# setup: [module load cuda]", ""])


def _line(key: str, value: str | None, use: bool) -> str:
    return f"{'' if use and value else '# '}{key}: {quoted(value or 'NAME')}"


def _describe(kind: NodeKind) -> str:
    gpus = f"{kind.gpus} {'/'.join(kind.gpu_models) or 'GPUs'}" if kind.gpus else "no GPU"
    limit = f"up to {format_walltime(kind.time_limit)}" if kind.time_limit else "no time limit"
    name = f"{kind.partition} (default)" if kind.is_default else kind.partition
    return f"# {name}: {kind.count} nodes with {gpus}, {kind.cpus} CPUs and {kind.mem // 1024}G; {limit}"


def _associations(cluster: str) -> tuple[list[str], list[str]]:
    """Return the user's accounts, the default one first, and the QOS that they allow."""
    rows, default, user = [], "", places.user_name()
    with ignoring(SchedulerError):  # many sites have no accounting
        text = call(
            "sacctmgr", "-nP", "show", "associations", f"user={user}", f"cluster={cluster}", "format=Account,QOS"
        )
        rows = [line.partition("|") for line in text.splitlines()]
        default = call("sacctmgr", "-nP", "show", "user", user, "format=DefaultAccount").strip()
    accounts = sorted({account for account, _, _ in rows if account}, key=lambda account: (account != default, account))
    return accounts, sorted({name for _, _, names in rows for name in names.split(",") if name})
