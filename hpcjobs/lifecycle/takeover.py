"""End a job that runs on without its supervisor, so that the run gets a new allocation."""

from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.lifecycle.backlog import right_to_queue
from hpcjobs.lifecycle.job_chain import JobChain
from hpcjobs.runs.event_types import Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.schedulers import scheduler_named


def end_unsupervised_job(run: RunFolder, job_id: str) -> None:
    """Of several processes at once, one does it."""
    history, spec = History.of(run), run.read_spec()
    scheduler = scheduler_named(spec.scheduler)
    with right_to_queue(run, history) as is_ours:
        if not is_ours:
            return
        events = EventWriter(run, "takeover", generation=history.generation, job_id=job_id)
        events.write(Notice, text=f"Job {job_id} lost its first node, on which the supervisor runs, and was ended.")
        if history.ending or history.cancel_requested:
            scheduler.cancel(job_id)
        else:  # a job that has lost a node is not requeued
            chain = JobChain(run, scheduler, job_id, events, spec)
            with ignoring(HpcjobsError):  # the next `status` or `wait` tries again
                chain.ensure_successor()  # unless the queue was full, one has waited from the start
            chain.cancel_for_successor("NODE_FAIL")
