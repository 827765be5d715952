"""Submit and follow runs from Python."""

import os
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from hpcjobs.control import cancelling, submission
from hpcjobs.control.plan import plan
from hpcjobs.errors import InputError
from hpcjobs.runs import index
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.index import IndexEntry
from hpcjobs.runs.metrics import Curve, read_series
from hpcjobs.spec.settings import as_assignments
from hpcjobs.status import observe
from hpcjobs.status.run_status import RunStatus, state_of_group


class Run:
    """One run, or the runs of a sweep or pipeline, as `submit` and `get` return them."""

    def __init__(self, entries: Sequence[IndexEntry], as_group: bool = True) -> None:
        self._entries = entries
        self._group = entries[0].group if as_group else None
        self.id = self._group.id if self._group else entries[0].id

    def __repr__(self) -> str:
        return f"<hpcjobs run {self.id}>"

    def status(self) -> dict[str, Any]:
        """Return the fields of `status --json`. A group has `id`, `name`, `state`, and those of its `runs`."""
        return self._shown(observe.observe_and_repair(self._entries))

    def metrics(self) -> dict[str, Any]:
        """Return each metric's history so far, as a list of (step, value). A group has one such dict for each run id.

        A step that was redone after an interruption is there once.
        """
        curves = {entry.id: _curves(entry.folder) for entry in self._entries}
        return curves if self._group else curves[self.id]

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Return the status once the run has ended, in whatever way. Raise TimeoutError after `timeout` seconds."""
        [statuses] = deque(observe.watch(self._entries, timeout), maxlen=1)
        if not all(status.is_done for status in statuses):
            raise TimeoutError(f"{self.id} is still {state_of_group(statuses).value} after {timeout} s")
        return self._shown(statuses)

    def cancel(self) -> dict[str, Any]:
        """Save and end the run; return its status."""
        if any(entry.read_only for entry in self._entries):
            raise InputError(f"{self.id} is not one of your runs, so it can only be read.")
        return self._shown(cancelling.cancel(self._entries))

    def _shown(self, statuses: list[RunStatus]) -> dict[str, Any]:
        runs = [status.to_json() for status in statuses]
        if self._group is None:
            return runs[0]
        return {"id": self.id, "name": self._group.name, "state": state_of_group(statuses).value, "runs": runs}


def _curves(run: RunFolder) -> dict[str, Curve]:
    return {name: series.curve for name, series in read_series(run, History.of(run), sys.maxsize).items()}


def get(run: str | os.PathLike[str] = "last") -> Run:
    """Return a run, a sweep or a pipeline. It is named as on the command line: by id, name, job id or path."""
    reference = os.path.abspath(run) if isinstance(run, os.PathLike) else str(run)
    entries = index.find_all(reference, to_read=True)
    group = entries[0].group
    if entries[1:] and (group is None or any(entry.group != group for entry in entries)):
        raise InputError(f"{reference} holds {len(entries)} runs that do not belong together; name one of them.")
    return Run(entries, as_group=bool(entries[1:]) or (group is not None and reference in (group.id, group.name)))


def submit(
    target: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    params: Mapping[str, object] | None = None,
    sweep: Mapping[str, Sequence[object] | str] | None = None,
    samples: int | None = None,
    after: Run | str | Sequence[Run | str] = (),
    local: bool = False,
    **settings: object,
) -> Run:
    """Do what `hpcjobs submit` does. Bad input raises `hpcjobs.HpcjobsError`.

    Args:
        target: A template's name, a job file or a script.
        args: The script's arguments.
        params: Values for the job's parameters, as with `--set`.
        sweep: For each parameter or setting, the values to try, or a range like `"loguniform(1e-5,1e-2)"`.
        samples: Draw this many points from `sweep`, instead of its grid.
        after: Runs that must complete first.
        local: Run without queueing.
        settings: Any other key of a job file, like `nodes=2, time="12h"`.
    """
    if isinstance(args, str):
        raise TypeError("args is a list of words, not one string")
    sweeps = [
        f"{key}=" + (values if isinstance(values, str) else ",".join(str(each).replace(",", "\\,") for each in values))
        for key, values in (sweep or {}).items()
    ]
    earlier = [
        each.id if isinstance(each, Run) else each for each in ([after] if isinstance(after, Run | str) else after)
    ]
    assignments = as_assignments({**(params or {}), **settings})
    words = list(map(str, args))
    plans = plan(os.fspath(target), {}, assignments, words, local=local, sweeps=sweeps, samples=samples, after=earlier)
    return Run(submission.submit(plans))
