"""Queue a run that the site has left without a job: its supervisor was killed, or could not reach Slurm in time."""

import time

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, InputError, QueueFull
from hpcjobs.lifecycle.job_chain import excluded_nodes
from hpcjobs.runs.event_types import Notice, PickedUp, Submitted
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.history import History, State
from hpcjobs.schedulers import scheduler_named
from hpcjobs.status.run_status import RunStatus
from hpcjobs.status.state import record_ending

# A command that is killed while it holds the claim keeps the others from trying for at most this long.
CLAIM_SECONDS = 600


def pick_up(status: RunStatus) -> None:
    """Of several commands at once, one does it. `status` is brought up to date."""
    done_before = len(status.history.all(PickedUp))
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
        with ignoring(OSError):
            files.remove(claim)


def _queue(status: RunStatus) -> None:
    run, history, spec = status.run, status.history, status.run.read_spec()
    scheduler, exclude, job_id = scheduler_named(spec.scheduler), excluded_nodes(run, spec), history.job_ids[-1]
    events = EventWriter(run, "observer", generation=history.generation)
    is_known = bool(status.jobs and job_id in status.jobs)  # Slurm reuses ids
    if exclude or not (is_known and scheduler.requeue(job_id)):
        job_id = scheduler.submit(run, exclude=exclude)
        events.write(Submitted, job_id=job_id)
        events.write(Notice, text=f"Job {job_id} was queued from the login node, with that shell's environment.")
    events.write(PickedUp, after_attempt=history.attempts[-1].number if history.attempts else 0)
    status.job_id, status.needs_job = job_id, False
    status.reason += "; queued again just now"
