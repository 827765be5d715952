"""The jobs that packed runs share. Each job, and each `status`, sees to it that there are as many as the runs need."""

import dataclasses
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, QueueFull, SchedulerError
from hpcjobs.lifecycle.backlog import SUBMIT_SECONDS, note_pick_up, right_to_queue
from hpcjobs.runs.event_types import AllocationStarted, Ended, EndObserved, PickedUp, Released, RunsEnded, Submitted
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import FORMAT, RunFolder
from hpcjobs.runs.history import History, State
from hpcjobs.runs.packs import Pack, Ticket, places_of_workers
from hpcjobs.runs.script_files.separation import takes_turns
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.base import Job, JobPhase
from hpcjobs.spec.job import JobSpec

# Jobs in a row that may die, with no run getting anywhere.
MOST_DEATHS = 8
# Set in a job that has not got the environment of the submit. The jobs that it queues inherit both.
QUEUED_LATER = "HPCJOBS_QUEUED_LATER"


class Standing(Enum):
    LIVE = auto()
    DONE = auto()  # it left, as there was nothing for it to do
    DEAD = auto()
    CANCELLED = auto()  # with scancel, so only `resume` replaces it
    BROKEN = auto()  # another job would end in the same way


@dataclass
class Worker:
    folder: RunFolder
    history: History
    jobs: dict[str, Job]

    @property
    def job_id(self) -> str | None:
        alive = (job_id for job_id in self.history.job_ids if job_id in self.jobs and self.jobs[job_id].alive)
        return next(alive, None) or next(reversed(self.history.job_ids), None)

    @property
    def job(self) -> Job | None:
        return self.jobs.get(self.job_id or "")

    @property
    def is_queued(self) -> bool:
        return self.standing is Standing.LIVE and self.job is not None and self.job.phase is JobPhase.QUEUED

    @cached_property
    def standing(self) -> Standing:
        history, job = self.history, self.job
        if history.ending:
            by_state = {State.CANCELLED: Standing.CANCELLED, State.FAILED: Standing.BROKEN}
            return by_state.get(history.ending[0], Standing.DONE)
        if not history.job_ids:
            claim = files.claimed_value(self.folder.generation(history.generation))
            return Standing.LIVE if claim and time.time() - claim["time"] < SUBMIT_SECONDS else Standing.DONE
        # A successor must not outlive a cancel of the job that it waits for.
        ours = (job, self.jobs.get(history.last_started_job or ""))
        if any(each and each.phase is JobPhase.CANCELLED for each in ours):
            return Standing.CANCELLED
        if job and job.alive:
            return Standing.LIVE
        has_failed_to_start = not history.last_started_job and not (job and job.ended_by_site)
        return Standing.BROKEN if has_failed_to_start or self._deaths() >= MOST_DEATHS else Standing.DEAD

    def _deaths(self) -> int:
        history = self.history
        well = [*history.all(Ended), *history.all(RunsEnded)]
        since = max((event.get("time", 0) for event in well), default=0)
        replaced = [*history.all(PickedUp), *(event for event in history.all(Submitted) if not event.get("after"))]
        return sum(event["time"] > since for event in replaced)

    @property
    def problem(self) -> str:
        if self.history.ending:
            return self.history.ending[1]
        how = f"ended as {self.job.state}" if self.job else "is gone"
        when = (
            "without a word, as several before it"
            if self.history.last_started_job
            else "before hpcjobs could start in it"
        )
        return f"job {self.job_id} {how} {when}"

    def record(self, state: State, reason: str) -> None:
        EventWriter(self.folder, "observer", self.history.generation).write(EndObserved, state=state, reason=reason)


class Workers:
    """One look at a pack's tickets and jobs. It raises SchedulerError if the scheduler does not answer."""

    def __init__(self, pack: Pack, spec: JobSpec | None = None) -> None:
        self.pack, self.spec = pack, spec or pack.read_spec()
        self._scheduler = scheduler_named(self.spec.scheduler)
        # Before the question, so that an allocation which begins meanwhile is not taken for one that is over.
        holders = pack.holders()
        self.waiting = pack.all_waiting()
        self.held = {key: pack.held_by(key) for key in holders}
        histories = {folder: History.of(folder) for folder in pack.workers()}
        asked = {
            (folder, event["job_id"]): None
            for folder, history in histories.items()
            for event in history.all(AllocationStarted)
            if event.get("allocation") in holders
        }
        asked |= {(f, job_id): None for f, each in histories.items() if not each.ending for job_id in each.job_ids}
        known = self._scheduler.jobs(list(asked))
        self.all: list[Worker] = []
        self.running: dict[str, tuple[str, Job]] = {}  # by allocation
        for folder, before in histories.items():
            jobs = {job_id: job for (its, job_id), job in known.items() if its == folder}
            # It may have ended, or queued another job, while we asked.
            history = before if before.ending else History.of(folder)
            jobs |= dict.fromkeys(set(history.job_ids) - set(before.job_ids), Job(JobPhase.QUEUED, "PENDING"))
            self.all.append(Worker(folder, history, jobs))
            for job_id, start in {event["job_id"]: event for event in history.all(AllocationStarted)}.items():
                if (job := jobs.get(job_id)) and job.alive and job.phase is not JobPhase.QUEUED:
                    self.running[start.get("allocation", "")] = job_id, job

    def that_are(self, standing: Standing) -> list[Worker]:
        return [worker for worker in self.all if worker.standing is standing]

    @cached_property
    def places(self) -> dict[Ticket, tuple[str, Job]]:
        """Return the tickets that a job is working on."""
        return {ticket: job for key, job in self.running.items() for ticket in self.held.get(key, ())}

    @cached_property
    def tickets(self) -> set[Ticket]:
        return {*self.waiting, *(ticket for tickets in self.held.values() for ticket in tickets)}

    @property
    def given_up(self) -> Worker | None:
        """Return the worker whose end is that of all runs, as no job is left and none is to be queued."""
        if self.that_are(Standing.LIVE) or self.that_are(Standing.DEAD):
            return None
        return next(iter(self.that_are(Standing.CANCELLED) or self.that_are(Standing.BROKEN)), None)

    def _to_queue(self, runs: int, revive: bool) -> dict[RunFolder, int | None]:
        places = places_of_workers(self.spec, runs)
        places = places[:1] if takes_turns(self.pack.run("any"), self.spec) else places
        kept = {Standing.LIVE} if revive else {Standing.LIVE, Standing.CANCELLED, Standing.BROKEN}
        taken = {worker.folder for worker in self.all if worker.standing in kept}
        free = [(each, most) for n, most in enumerate(places) if (each := self.pack.worker(n)) not in taken]
        missing = max(len(places) - len(self.that_are(Standing.LIVE)), 0)
        if missing and not (free or self.that_are(Standing.LIVE)):
            free = [(each.folder, each.folder.read_spec().at_once) for each in self.that_are(Standing.DEAD)]
        return dict(free[:missing])

    def tend(self, environment: Mapping[str, str] | None = None, is_ours: bool = False) -> None:
        """Take back what dead jobs held, queue the jobs that are missing, and withdraw those that are not needed.

        `is_ours` says that the caller is a job of the sweep, which has the `environment` of its submit.
        This raises InputError if Slurm rejects a job.
        """
        over = self.held.keys() - self.running.keys()
        for key in over:
            self.pack.close(key)
        for worker in (worker for worker in self.all if not worker.history.ending):  # Slurm soon forgets
            if worker.standing is Standing.CANCELLED:
                self._withdraw(worker, State.CANCELLED, "the jobs of its sweep were cancelled")
            elif worker.standing is Standing.BROKEN:
                worker.record(State.FAILED, worker.problem)
        if self.waiting or any(self.held[key] for key in over):
            self._release()
            with ignoring(QueueFull):
                if is_ours and not self.given_up:
                    self.queue(len(self.tickets), environment)
                elif not (self.given_up or self.that_are(Standing.LIVE) or self._requeue_a_dead_job()):
                    self.queue(1, {**(environment or os.environ), QUEUED_LATER: "1"})
            return
        # A job that was requeued finds its runs waiting, and one that is held waits for runs that have no ticket yet.
        for worker in (worker for worker in self.all if worker.is_queued and not worker.history.held):
            self._withdraw(worker, State.COMPLETED, "nothing was left for it")
            if self.pack.all_waiting():  # whoever added that has counted on this job
                Workers(self.pack).tend(environment, is_ours)
                return

    def _requeue_a_dead_job(self) -> bool:
        """It has the environment of the submit, and will queue the others with that."""
        for worker in self.that_are(Standing.DEAD):
            if worker.job and not worker.history.excluded_nodes:
                with right_to_queue(worker.folder, worker.history) as is_ours:
                    if not is_ours:
                        return True
                    is_requeued = self._scheduler.requeue(str(worker.job_id))
                    note_pick_up(worker.folder, worker.history)
                if is_requeued:
                    return True
        return False

    def give_up(self, reason: str) -> None:
        for worker in (*self.that_are(Standing.DEAD), *self.that_are(Standing.DONE)):
            if files.claim(
                worker.folder.generation(generation := worker.history.generation + 1), {"time": time.time()}
            ):
                events = EventWriter(worker.folder, "observer", generation)
                events.write(EndObserved, state=State.FAILED, reason=reason)

    def withdraw_held(self) -> None:
        for worker in (worker for worker in self.that_are(Standing.LIVE) if worker.history.held):
            self._withdraw(worker, State.COMPLETED, "nothing was left for it")

    def _withdraw(self, worker: Worker, state: State, reason: str) -> None:
        worker.record(state, reason)
        if alive := [
            job_id for job_id in worker.history.job_ids if job_id in worker.jobs and worker.jobs[job_id].alive
        ]:
            with ignoring(SchedulerError):  # a job that finds its worker ended exits at once
                self._scheduler.cancel(*alive)

    def _release(self) -> None:
        if held := [worker for worker in self.that_are(Standing.LIVE) if worker.history.held and worker.job_id]:
            self._scheduler.release([str(worker.job_id) for worker in held])
            for worker in held:
                EventWriter(worker.folder, "release", worker.history.generation).write(Released)

    def queue(
        self, runs: int, environment: Mapping[str, str] | None = None, revive: bool = False, held: bool = False
    ) -> list[str]:
        """Return the new jobs. It raises if Slurm rejects the request, or has no room for even one."""
        from hpcjobs.lifecycle.job_chain import queue_job  # which `status` seldom needs
        from hpcjobs.schedulers.render import render

        job_ids: list[str] = []
        generations = {worker.folder: worker.history.generation for worker in self.all}
        for folder, most in self._to_queue(runs, revive).items():
            generation = generations.get(folder, 0) + 1
            if not files.claim(folder.generation(generation), {"time": time.time()}):
                continue
            try:
                spec = dataclasses.replace(self.spec, at_once=most)
                files.make_folder(folder.logs)
                files.write_json(folder.spec_file, {"format": FORMAT, **dataclasses.asdict(spec)})
                files.write_text(folder.batch_script, render(spec, folder))
                events = EventWriter(folder, "user", generation)
                job_ids.append(queue_job(folder, spec, events, environment=environment, held=held))
            except (HpcjobsError, OSError) as error:
                files.remove(folder.generation(generation))
                if not (isinstance(error, QueueFull) and (job_ids or self.that_are(Standing.LIVE))):
                    raise
                break
        return job_ids
