"""A run, as a submitit job. Its id is the run's."""

import time
from typing import Any

from submitit.core.core import InfoWatcher, Job

from hpcjobs.control.cancelling import cancel
from hpcjobs.runs import index
from hpcjobs.runs.logs.reading import LogFile
from hpcjobs.status.observe import observe, observe_and_repair
from hpcjobs.status.run_status import RunStatus

_STATES = {"restarting": "REQUEUED", "stopped": "TIMEOUT"}


class _Watcher(InfoWatcher):
    """A run's own events tell most. Slurm is asked about all jobs at once, and less and less often."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[str, RunStatus] = {}

    def get_info(self, job_id: str, mode: str = "standard") -> dict[str, str]:
        self.update_if_long_enough(mode)
        entry = index.by_id(job_id)
        if entry is None:
            return {"State": "UNKNOWN"}
        [status], seen = observe([entry], ask_scheduler=False), self._seen.get(job_id)
        if (
            seen
            and not status.state.ended
            and seen.state.ended
            and seen.history.generation == status.history.generation
        ):
            status = seen
        state = _STATES.get(status.state.value, status.state.value.upper())
        attempts = status.history.recent_attempts
        nodes = ",".join(dict.fromkeys(attempts[-1].hosts)) if attempts else "None assigned"  # as sacct has it
        return {"State": state, "JobID": status.job_id or "", "Reason": status.reason, "NodeList": nodes}

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        return self.get_info(job_id, mode)["State"]

    def update(self) -> None:
        self._last_status_check = time.time()
        statuses = observe_and_repair(list(filter(None, map(index.by_id, self._registered - self._finished))))
        self._seen |= {status.entry.id: status for status in statuses}
        self._finished |= {status.entry.id for status in statuses if status.state.value == "completed"}


class HpcjobsJob(Job[Any]):
    watcher = _Watcher()
    _results_timeout_s = 5

    def done(self, force_check: bool = False) -> bool:
        # An error that is on disk may yet be retried, so only the run's end counts.
        return index.by_id(self.job_id) is None or self.watcher.is_done(
            self.job_id, mode="force" if force_check else "standard"
        )

    def cancel(self, check: bool = True) -> None:
        cancel(index.find_all(self.job_id))

    def _get_logs_string(self, name: str) -> str | None:
        """A rank has one log for both streams."""
        if (entry := index.by_id(self.job_id)) is None:
            return None
        run = entry.folder
        logs = (run.rank_log(attempt, self.task_id or 0) for attempt in range(1, run.last_claimed_attempt() + 1))
        return "".join(f"{line.text}\n" for path in logs for line in LogFile(path).new_lines()) or None
