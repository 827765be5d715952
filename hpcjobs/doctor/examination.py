"""The doctor's checks, in order. One that fails ends those that depend on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from hpcjobs.control.cancelling import cancel
from hpcjobs.control.plan import Plan, plan
from hpcjobs.control.submission import submit
from hpcjobs.debug import ignoring
from hpcjobs.doctor import Check
from hpcjobs.doctor.findings import findings
from hpcjobs.doctor.login import check_login_node, check_slurm
from hpcjobs.errors import HpcjobsError, InputError
from hpcjobs.package import INSTALLED
from hpcjobs.status.observe import watch

PROBE = INSTALLED / "doctor" / "probe.py"


def examine(
    flags: Mapping[str, str], assignments: Sequence[str], local: bool, timeout: float | None, say: Callable[[str], None]
) -> Iterator[Check]:
    """With no `timeout`, no job is sent."""
    for check in () if local else check_slurm():
        yield check
        if check.result == "fail":
            return
    try:
        planned = _plan(flags, assignments, local)
        yield from (checks := list(check_login_node(planned)))
        if timeout is None or any(check.result == "fail" for check in checks):
            return
        entries = submit([planned])
    except HpcjobsError as error:
        yield Check("request", "fail", str(error), "Change the flags, or your site profile.")
        return
    say(f"Sent {planned.run.id} to {planned.spec.nodes} node(s). It passes through the queue twice; waiting for it.")
    try:
        *_, [status] = watch(entries, timeout)
        yield from findings(status)
    finally:
        cancel(entries)


def _plan(flags: Mapping[str, str], assignments: Sequence[str], local: bool) -> Plan:
    ours = [f"code={PROBE.parent}", "max_restarts=1", "max_attempts=4", "deterministic=true"]
    ours += ["memory_checkpoints=5steps", "checkpoint_every=10steps", *assignments]

    def on(**size: str) -> Plan:
        return plan(str(PROBE), {"name": "doctor", "time": "10m", **size, **flags}, ours, [], local=local)[0]

    for size in ({"nodes": "2"}, {"nodes": "1", "gpus": "2"}):  # several ranks, where the partition allows
        with ignoring(InputError):
            return on(**size)
    return on(nodes="1")
