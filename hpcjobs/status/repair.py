"""Finish what a run's supervisor could not: it was killed, or did not reach Slurm in time."""

from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, InputError, QueueFull
from hpcjobs.lifecycle.backlog import note_pick_up, right_to_queue
from hpcjobs.lifecycle.job_chain import queue_again
from hpcjobs.lifecycle.notify import notify
from hpcjobs.lifecycle.takeover import end_unsupervised_job
from hpcjobs.runs.event_types import EndObserved
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.history import State
from hpcjobs.schedulers import scheduler_named
from hpcjobs.status.run_status import RunStatus


def repair(status: RunStatus) -> None:
    """`status` is brought up to date."""
    if status.ending_is_unrecorded:
        _record_ending(status)
    elif status.needs_job:
        _pick_up(status)
    elif status.may_lack_supervisor:
        _end_if_unsupervised(status)


def _record_ending(status: RunStatus) -> None:
    """Slurm forgets a job within minutes."""
    run, generation = status.run, status.history.generation
    if run.spec_file.exists():
        EventWriter(run, "observer", generation=generation).write(EndObserved, state=status.state, reason=status.reason)
        notify(run, generation, status.state, status.reason, wait=False)


def _pick_up(status: RunStatus) -> None:
    """Of several commands at once, one does it."""
    try:
        with right_to_queue(status.run, status.history) as is_ours:
            if is_ours:
                _queue(status)
    except (HpcjobsError, OSError) as error:
        if isinstance(error, InputError) and not isinstance(error, QueueFull):
            status.state, status.needs_job = State.FAILED, False
            status.reason += f", and no job could be queued to go on. {error}"
            _record_ending(status)
        else:
            status.reason += f"; no job could be queued yet to go on: {error}"


def _end_if_unsupervised(status: RunStatus) -> None:
    """Slurm lets a job with spare nodes run on when its first node dies, and its watchdog may have died too."""
    with ignoring(HpcjobsError, OSError):
        spec, job_id = status.run.read_spec(), str(status.job_id)
        if spec.spare_nodes and scheduler_named(spec.scheduler).has_lost_first_node(job_id):
            end_unsupervised_job(status.run, job_id)
            status.state, status.reason = State.RESTARTING, f"job {job_id} lost its first node, and was ended just now"


def _queue(status: RunStatus) -> None:
    run, history, spec = status.run, status.history, status.run.read_spec()
    is_known = bool(status.jobs and history.job_ids[-1] in status.jobs)  # Slurm reuses ids
    job_id = queue_again(run, spec, history, is_known)
    note_pick_up(run, history)
    status.job_id, status.needs_job = job_id, False
    status.reason += "; queued again just now"
