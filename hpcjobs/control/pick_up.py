"""Queue a run that the site has left without a job: its supervisor was killed, or could not reach Slurm in time."""

import contextlib
import time

from hpcjobs import files
from hpcjobs.control.standing import RunStatus
from hpcjobs.control.verdict import record_ending
from hpcjobs.errors import HpcjobsError, InputError, QueueFull
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.history import History, State
from hpcjobs.schedulers import scheduler_named
from hpcjobs.supervisor.succession import excluded_nodes

# A command that is killed while it holds the claim keeps the others from trying for at most this long.
CLAIM_SECONDS = 600


def pick_up(status: RunStatus) -> None:
    """Of several commands at once, one does it. `status` is brought up to date."""
    done_before = len(status.history.all("picked_up"))
    claim = status.run.picked_up(f"{done_before}-{time.time() // CLAIM_SECONDS:.0f}")
    try:
        if files.claim(claim, {}) and len(History.of(status.run).events) == len(status.history.events):
            _queue(status)
            return
    except (HpcjobsError, OSError) as error:
        if isinstance(error, InputError) and not isinstance(error, QueueFull):
            status.state, status.needs_job = State.FAILED, False
            status.reason += f", and no job could be queued to go on. {error}"
            record_ending(status, status.state, status.reason)
        else:
            status.reason += f"; no job could be queued yet to go on: {error}"
        with contextlib.suppress(OSError):
            files.remove(claim)


def _queue(status: RunStatus) -> None:
    run, history, spec = status.run, status.history, status.run.read_spec()
    scheduler, exclude, job_id = scheduler_named(spec.scheduler), excluded_nodes(run, spec), history.job_ids[-1]
    events = EventWriter(run, "observer", life=history.life)
    is_known = bool(status.jobs and job_id in status.jobs)  # Slurm reuses ids
    if exclude or not (is_known and scheduler.requeue(job_id)):
        job_id = scheduler.submit(run, exclude=exclude)
        events.write("submitted", job_id=job_id)
        events.write("notice", text=f"Job {job_id} was queued from the login node, with that shell's environment.")
    events.write("picked_up", after_attempt=history.attempts[-1].number if history.attempts else 0)
    status.job_id, status.needs_job = job_id, False
    status.reason += "; queued again just now"
