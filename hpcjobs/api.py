"""Submit and follow runs from Python."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from hpcjobs.control import cancel
from hpcjobs.control import submit as submitting
from hpcjobs.control.plan import plan
from hpcjobs.runs.index import IndexEntry
from hpcjobs.spec.settings import as_assignments
from hpcjobs.status import observe
from hpcjobs.status.run_status import RunStatus, state_of_group


class Run:
    """What `submit` made: one run, or the runs of a sweep or pipeline."""

    def __init__(self, entries: Sequence[IndexEntry]) -> None:
        self._entries = entries
        self._group = entries[0].group
        self.id = self._group.id if self._group else entries[0].id

    def __repr__(self) -> str:
        return f"<hpcjobs run {self.id}>"

    def status(self) -> dict[str, Any]:
        """Return the fields of `status --json`. A group has `id`, `name`, `state`, and those of its `runs`."""
        return self._shown(observe.observe(self._entries))

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Return the status once the run has ended, in whatever way. Raise TimeoutError after `timeout` seconds."""
        [statuses] = deque(observe.watch(self._entries, timeout), maxlen=1)
        if not all(status.is_done for status in statuses):
            raise TimeoutError(f"{self.id} is still {state_of_group(statuses).value} after {timeout} s")
        return self._shown(statuses)

    def cancel(self) -> dict[str, Any]:
        """Save and end the run; return its status."""
        return self._shown(cancel.cancel(self._entries))

    def _shown(self, statuses: list[RunStatus]) -> dict[str, Any]:
        runs = [status.to_json() for status in statuses]
        if self._group is None:
            return runs[0]
        return {"id": self.id, "name": self._group.name, "state": state_of_group(statuses).value, "runs": runs}


def submit(
    target: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    params: Mapping[str, object] | None = None,
    sweep: Mapping[str, Sequence[object]] | None = None,
    after: Run | str | Sequence[Run | str] = (),
    local: bool = False,
    **settings: object,
) -> Run:
    """Do what `hpcjobs submit` does. Bad input raises `hpcjobs.HpcjobsError`.

    Args:
        target: A template's name, a job file or a script.
        args: The script's arguments.
        params: Values for the job's parameters, as with `--set`.
        sweep: For each parameter or setting, the values to try.
        after: Runs that must complete first.
        local: Run without queueing.
        settings: Any other key of a job file, like `nodes=2, time="12h"`.
    """
    if isinstance(args, str):
        raise TypeError("args is a list of words, not one string")
    sweeps = [
        f"{key}=" + ",".join(str(each).replace(",", "\\,") for each in values) for key, values in (sweep or {}).items()
    ]
    earlier = [
        each.id if isinstance(each, Run) else each for each in ([after] if isinstance(after, Run | str) else after)
    ]
    assignments = as_assignments({**(params or {}), **settings})
    plans = plan(os.fspath(target), {}, assignments, list(map(str, args)), local=local, sweeps=sweeps, after=earlier)
    return Run(submitting.submit(plans))
