"""Between attempts: put the script's files where it will look for them, or find the run that it must wait for."""

import os
import time
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.event_types import Collided, CurvesOpened, Notice, ScriptCheckpoint
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files import claims, moving, separation
from hpcjobs.runs.script_files.claims import Owner
from hpcjobs.runs.script_files.record import Record, is_below, note
from hpcjobs.spec.job import JobSpec

# More in one folder are a data set.
MOST_UNSEEN = 100


def before_attempt(run: RunFolder, spec: JobSpec, events: EventWriter, keeps_turn: bool) -> RunFolder | None:
    """Return the run that is in the way, if there is one. A restart on the same nodes `keeps_turn` in its sweep."""
    own, writer = Owner(run), f"supervisor-{run.last_claimed_attempt()}"
    if other := _in_the_way(own, keeps_turn):
        return other
    if not own.history.attempts:  # a run that has begun keeps its paths
        separation.redirect(run, writer, separation.of_sweep(run, spec))
        own = Owner(run)
    arguments, mover = separation.redirected(own.record), moving.Mover(run, spec, writer)
    for text in {separation.notice_for(run, spec, each) for each in arguments} - set(own.history.notices):
        events.write(Notice, text=text)
    if spec.rehearsal:
        return None
    if run.origin.exists() and not own.history.attempts:
        # The adapter brings the checkpoints and the curves that it knows of.
        earlier = History.of(RunFolder(Path(str(spec.from_run))))
        known = {os.path.basename(each["path"]) for each in earlier.all(ScriptCheckpoint)}
        known |= {os.path.basename(each) for event in earlier.all(CurvesOpened) for each in event.get("folders", [])}
        mover.copy_from_earlier_run(lambda path: known.isdisjoint(Path(path).parts[-2:]))
    for path in moving.files_of(own) if arguments else ():
        if any(is_below(path, each.path) for each in arguments) and _is_only_its_own(run, path):
            with claims.locked(run, path):
                mover.to_owner(path, own)
    for owner in (own, *separation.earlier_stages(spec)):
        with ignoring(HpcjobsError):  # a stage that has been removed
            elsewhere = separation.redirected(owner.record) if owner is not own else arguments
            for path in owner.record.moved:
                if not any(is_below(path, each.path) for each in elsewhere):
                    with claims.locked(run, path):
                        if other := mover.bring_back(owner, path):
                            return other
    return None


def _is_only_its_own(run: RunFolder, path: str) -> bool:
    claim = claims.claim_on(run, path)
    return claim is not None and claim.use not in claims.FOR_ALL and os.path.isfile(path)


def _in_the_way(own: Owner, keeps_turn: bool) -> RunFolder | None:
    run, last = own.run, own.history.attempts[-1].number if own.history.attempts else 0
    collisions = (event for event in own.history.all(Collided) if event["attempt"] == last and event["waits"])
    others = [RunFolder(run.path.with_name(os.path.basename(event["owner"]))) for event in collisions]
    if not separation.takes_turns(run, own.spec) or (keeps_turn and not others):
        return next(filter(_goes_first, others), None)
    turn = run.collisions(str(own.spec.group)) / "turn"
    with claims.locked(run, str(turn)):
        # The run whose turn it is may have yet to record the start of its attempt.
        taken = files.read_json(turn) or {"run": run.id}
        holder = RunFolder(run.path.with_name(taken["run"]))
        is_starting = holder != run and taken["attempt"] > len((history := History.of(holder)).attempts)
        if is_starting and not history.ending and time.time() - taken["time"] < claims.SILENT_SECONDS:
            return holder
        others += [member for member in run.members_of(str(own.spec.group)) if member != run]
        if not (other := next(filter(_goes_first, others), None)):
            files.write_json(turn, {"run": run.id, "attempt": len(own.history.attempts) + 1, "time": time.time()})
    return other


def _goes_first(run: RunFolder) -> bool:
    """A run that has just been stopped by a collision is on its way back into the queue."""
    other = Owner(run)
    last = other.history.attempts[-1].number if other.history.attempts else 0
    return other.is_running and not any(e["attempt"] == last and e["waits"] for e in other.history.all(Collided))


def after_attempt(run: RunFolder, attempt: int, was_a_trial: bool) -> None:
    with ignoring(OSError):
        own = Owner(run)
        false_starts = {event["attempt"] for event in own.history.all(Collided) if event["had_just_begun"]}
        false_starts |= {attempt} if was_a_trial else set()
        if all(each.number in false_starts for each in own.history.attempts) and not own.spec.rehearsal:
            moving.Mover(run, own.spec, f"supervisor-{attempt}").undo_start()
        _claim_unseen(own, attempt)
        Record(run).store_stamps(attempt)


def _claim_unseen(own: Owner, attempt: int) -> None:
    """Compiled code, or another program, has written what else is new in the folders that the script has made."""
    run, began = own.run, (own.run.attempt(attempt) / "claim.json").stat().st_mtime_ns
    for folder in {row["made"] for row in own.record.rows("made")}:
        claimed = claims.names_claimed_in(run, folder)
        new = [path for path in files.paths_in(Path(folder)) if os.path.basename(path) not in claimed]
        if not new or len(new) > MOST_UNSEEN or claims.is_mixed(run, folder):
            continue
        for path in (path for path in new if os.path.isfile(path) and not os.path.islink(path)):
            if os.stat(path).st_mtime_ns > began:
                # It may be a download as well as a result.
                claims.store(path, claims.Claim(run, claims.Use.PREPARED))
                note(run, f"supervisor-{attempt}", wrote=path)
