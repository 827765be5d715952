"""The first cause of how a run stands, with its evidence and a next step."""

import itertools
import pwd
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from hpcjobs import words
from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode, HpcjobsError
from hpcjobs.explain import rules
from hpcjobs.explain.rules import Explanation
from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.event_types import (
    AttemptEnded,
    CancelRequested,
    Decided,
    Ended,
    FitCalled,
    FitStarted,
    NodeReplaced,
    Resumed,
)
from hpcjobs.runs.history import Attempt, Cause, History, State
from hpcjobs.runs.logs.reading import last_lines
from hpcjobs.runs.packs import Pack
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.base import JobPhase
from hpcjobs.schedulers.slurm_reasons import explain
from hpcjobs.status.run_status import RunStatus

_ERROR_BEGINS = re.compile(r"Traceback \(most recent|Fatal Python error|hpcjobs: training stands still")
_CHAINED = re.compile(r"During handling of the above|The above exception was the direct")
_DECIDED = {"restart": "restarted in place", "requeue": "requeued", "resubmit": "queued a new job", "stop": "stopped"}
_EVIDENCE_LINES = 60


@dataclass
class Diagnosis:
    cause: str
    summary: str
    next_step: str
    detail: str = ""
    attempt: int | None = None
    step: int | None = None
    rank: int | None = None
    host: str | None = None
    evidence: list[str] = field(default_factory=list)
    decisions: list[dict[str, Any]] = field(default_factory=list)


def diagnose(status: RunStatus) -> Diagnosis:
    diagnosis = _of_ending(status) if status.state.ended else _of_live_run(status)
    diagnosis.decisions = _decisions(status)
    if status.summary.resumable is False and status.state in (State.FAILED, State.STOPPED, State.CANCELLED):
        diagnosis.next_step += f" {rules.FROM_THE_TOP}"
    return diagnosis


def _of_live_run(status: RunStatus) -> Diagnosis:
    job, run_id = status.job, status.entry.id
    if status.half_queued:
        return _of_interrupted_submit(status)
    if status.blocker:
        advice = f"`hpcjobs why {status.blocker}`."
        return Diagnosis("blocked", "A run before it has not completed.", advice, status.reason)
    if status.suspended:
        advice = "Nothing: it goes on when Slurm resumes the job. `hpcjobs cancel` ends it, without a save."
        return Diagnosis("suspended", "Slurm has suspended its job, for another job or for an administrator.", advice)
    if status.history.held:
        return Diagnosis("waiting", "Its turn has not come.", "Nothing: it starts by itself.", status.reason)
    if (error := status.node_metrics.get("error")) and status.history.attempts[-1].cause is None:
        advice = f"If it stays there, the attempt is ended as one that hangs. `hpcjobs cancel {run_id}` ends the run."
        return Diagnosis("stalled", "A rank has raised an error, and stands still while it handles it.", advice, error)
    if stalled := status.forecast.stalled:
        advice = f"A hang is restarted by itself. `hpcjobs logs {run_id} --rank all --tail 20` shows its last output."
        return Diagnosis("stalled", f"It is stalled: {stalled}.", advice)
    last = _last_interruption(status)
    found = _of_attempt(status, last) if last else Diagnosis("none", "Nothing has gone wrong.", "")
    found.next_step = "Nothing: it goes on by itself."
    earlier = f"{found.summary} " if last else ""
    if status.needs_job:
        found.summary, found.detail = f"{earlier}It has no job just now.", status.reason
        found.next_step = f"`hpcjobs wait {run_id}` keeps trying to queue one, and every `hpcjobs status` tries once."
    elif status.history.pack and not job:
        found.cause, found.detail = found.cause if last else "pending", status.reason
        found.summary = f"{earlier}It waits for a place in its sweep's jobs."
    elif job and job.phase is JobPhase.QUEUED:
        reason = explain(job.reason)
        in_slurms_words = f" ({job.reason})" if job.reason else ""
        found.cause = found.cause if last else "pending"
        found.summary = f"{earlier}It waits in the queue: {reason.meaning}{in_slurms_words}."
        found.next_step = reason.next_step.format(job=status.job_id)
    return found


def _of_interrupted_submit(status: RunStatus) -> Diagnosis:
    name = status.entry.group.id if status.entry.group else status.entry.id
    advice = f"`hpcjobs resume {name}` queues what is missing."
    if status.entry.group:
        advice += f" `hpcjobs cancel {name}` ends the rest."
    return Diagnosis("submit_interrupted", "Its submit was killed before it was done.", advice, status.reason)


def _last_interruption(status: RunStatus) -> Attempt | None:
    return next((a for a in reversed(status.history.recent_attempts) if a.cause not in (None, Cause.FINISHED)), None)


def _of_ending(status: RunStatus) -> Diagnosis:
    history, last = status.history, _last_interruption(status)
    if status.state is State.COMPLETED:
        found = _of_attempt(status, last) if last else Diagnosis("none", "", "")
        found.summary = f"It ran to its end. Its last interruption: {found.summary}" if last else "Nothing went wrong."
        found.next_step = f"`hpcjobs report {status.entry.id}` shows what it cost."
        return found
    if status.state is State.PAUSED:
        return _of_pause(status)
    if status.state is State.CANCELLED:
        return _filled(rules.BY_CAUSE[Cause.CANCELLED], status, {"by": _by_whom(status)})
    if list_checkpoints(status.run) and not (status.run.spec_file.exists() and history.events):
        advice = (
            f"`hpcjobs export {status.entry.id}` gives its weights; `resume` with --current-code goes on from them."
        )
        return Diagnosis("purged", "Its records are gone, but a checkpoint is still there.", advice, status.reason)
    if not status.run.spec_file.exists():
        advice = f"`hpcjobs clean {status.entry.id} --runs` forgets it; submit it again."
        return Diagnosis("no_folder", "Its run folder is gone, or was never finished.", advice, status.reason)
    if history.pack and not history.in_this_generation(Ended):
        return _of_shared_jobs(status)
    if history.deferred:
        advice = f"`hpcjobs resume {status.entry.id}`, with a request that Slurm takes."
        return Diagnosis("rejected", "Slurm rejected its job when its turn came.", advice, status.reason)
    if status.job_id is None:
        return _of_interrupted_submit(status)
    if any(event.get("cause") == Cause.NOT_SAVED for event in history.in_this_generation(Ended)):
        rule, names = match(status.reason, [])
        found = _filled(rule or rules.OTHERWISE[Cause.NOT_SAVED], status, names)
        found.detail = status.reason
        return found
    if last and history.in_this_generation(Ended):
        found = _of_attempt(status, last)
        if status.reason != last.detail:
            found.summary += f" The run {status.state.phrase}: {status.reason.rstrip('.')}."
        return found
    return _of_job(status)


def _of_pause(status: RunStatus) -> Diagnosis:
    found = _filled(rules.BY_CAUSE[Cause.PAUSED], status, {})
    found.summary = f"Halving paused it: {status.reason}."
    if not list_checkpoints(status.run):
        found.next_step = f"It has no checkpoint; `hpcjobs submit --from {status.entry.id}` trains it from the start."
    if status.may_be_promoted:
        found.next_step = f"Nothing: it goes on if it is promoted. {found.next_step}"
    return found


def _of_shared_jobs(status: RunStatus) -> Diagnosis:
    """No job got as far as this run."""
    pack = Pack.named(status.run, str(status.spec.group), str(status.history.pack))
    logs = (worker.job_log(job_id) for worker in pack.workers() for job_id in History.of(worker).job_ids)
    evidence = next((last_lines(log, 20) for log in logs if f"job {log.stem[4:]} " in status.reason), [])
    rule, names = match(status.reason, evidence)
    found = _filled(rule or rules.UNKNOWN, status, names)
    found.detail, found.evidence = status.reason, evidence
    return found


def _of_attempt(status: RunStatus, attempt: Attempt) -> Diagnosis:
    assert attempt.cause is not None
    evidence = []
    if attempt.rank is not None or attempt.cause is Cause.HUNG:
        evidence = error_in(last_lines(status.run.rank_log(attempt.number, attempt.rank or 0), 400))
    elif attempt.cause is Cause.SCRIPT_ERROR:  # the shell's
        evidence = error_in(lines := last_lines(status.run.shell_log(attempt.number), 400)) or lines[-20:]
    elif attempt.cause in (Cause.RANK_KILLED, Cause.CANNOT_LAUNCH):
        evidence = last_lines(status.run.job_log(str(attempt.job_id)), 20)
    per_node = max((attempt.world_size or 1) // max(len(attempt.hosts), 1), 1)
    of_rank = [] if attempt.rank is None else attempt.hosts[attempt.rank // per_node :]
    host = next(iter([*attempt.suspects, *of_rank]), None)
    known = rules.BY_CAUSE.get(attempt.cause) or rules.BY_CODE.get(attempt.code)
    rule, names = (known, {}) if known else match(attempt.detail, evidence)
    if rule and rule.name == "collective_timeout" and attempt.suspects and attempt.code != ErrorCode.NETWORK:
        rule = None  # the script's own connection, or a symptom that its log ends with
    if rule and rule.name == "no_hpcjobs" and attempt.as_command and attempt.ran:
        rule = None  # it is one of the shell's own programs that is missing
    if (not rule or rule.name in rules.NOT_THE_ROOT) and _got_further_before(status, attempt):
        rule = rules.STARTED_AGAIN
    found = _filled(rule or rules.OTHERWISE.get(attempt.cause, rules.UNKNOWN), status, {"host": host or "", **names})
    ending = next(event for event in status.history.all(AttemptEnded) if event["attempt"] == attempt.number)
    if followers := ending.get("followers"):
        found.summary += f" The NCCL or gloo errors of {words.count(followers, 'other rank')} only followed from that."
    found.detail, found.attempt, found.step = attempt.detail, attempt.number, attempt.known_step
    found.rank, found.host, found.evidence = attempt.rank, host, evidence
    return found


def _got_further_before(status: RunStatus, attempt: Attempt) -> bool:
    """Return whether a script that failed before one of its fits has begun that fit in an earlier attempt."""
    history = status.history
    if attempt.cause is not Cause.SCRIPT_ERROR or attempt.trained or attempt.as_command:
        return False
    new_code = [event.get("life", 0) for event in history.all(Resumed) if event["current_code"]]
    same_code = {each.number for each in history.attempts if each.generation >= max(new_code, default=0)}
    begun = Counter(event.get("attempt") for event in history.all(FitStarted))
    finished = sum(each.final for each in list_checkpoints(status.run))
    called = sum(event.get("attempt") == attempt.number for event in history.all(FitCalled))
    furthest = max((event["fit"] for event in history.all(FitCalled) if event.get("attempt") in same_code), default=-1)
    return attempt.number not in begun and bool(begun.keys() & same_code) and called <= min(furthest, finished)


def _of_job(status: RunStatus) -> Diagnosis:
    """The supervisor never ran, or died with the job."""
    evidence = last_lines(status.run.job_log(status.job_id), 20) if status.job_id else []
    records = [row for row in _accounting(status) if "." not in row["JobIDRaw"]][-1:]
    evidence += [f"sacct: job {row['JobIDRaw']} {row['State']}, exit code {row['ExitCode']}" for row in records]
    rule, names = match(status.reason, evidence)
    for state, cause in rules.BY_JOB_STATE.items():
        if not rule and state in " ".join([status.reason, *(row["State"] for row in records)]):
            rule = rules.BY_CAUSE[cause]
    found = _filled(rule or rules.UNKNOWN, status, names)
    found.detail, found.evidence = status.reason, evidence
    if status.job_id and not status.run.job_log(status.job_id).exists():
        found.evidence.append("The job wrote no log. Its first node may not see the run folder; try `hpcjobs doctor`.")
    return found


def error_in(lines: list[str]) -> list[str]:
    """Return the last traceback, with those that it is chained to, or else the last lines."""
    # Python prints what is raised as it exits after the error that ended the script.
    at_exit = (n for n, line in enumerate(lines) if line.startswith("Exception ignored") and _has_error(lines[:n]))
    lines = lines[: next(at_exit, None)]
    starts = [number for number, line in enumerate(lines) if _ERROR_BEGINS.match(line)]
    while starts[1:] and any(map(_CHAINED.match, lines[max(starts[-1] - 3, 0) : starts[-1]])):
        starts.pop()
    error = _without_library_frames([line for line in lines[starts[-1] if starts else -15 :] if line.strip(" ^~")])
    half = _EVIDENCE_LINES // 2
    return [*error[:half], "  …", *error[-half:]] if len(error) > _EVIDENCE_LINES else error


def _has_error(lines: list[str]) -> bool:
    pairs = itertools.pairwise(["", *lines])
    return any(_ERROR_BEGINS.match(line) and not above.startswith("Exception ignored") for above, line in pairs)


def _without_library_frames(lines: list[str]) -> list[str]:
    """Of frames in a row that are not the user's, the last says enough."""
    frame = r'  File "[^\n]*(?:(?:site|dist)-packages|/lib/python3[.\d]*)/[^\n]*\n(?:    [^\n]*\n)*'
    return re.sub(rf"(?:{frame}){{2,}}(?={frame})", "  …\n", "".join(f"{line}\n" for line in lines)).splitlines()


def match(error: str, evidence: list[str]) -> tuple[Explanation | None, dict[str, str]]:
    # A traceback's indented lines quote source code, which may mention any error.
    for text in (error, "\n".join(line for line in evidence if not line.startswith("  "))):
        for rule in rules.BY_TEXT:
            if found := re.search(rule.pattern, text):
                return rule, found.groupdict("")
    return None, {}


def _filled(rule: Explanation, status: RunStatus, names: dict[str, str]) -> Diagnosis:
    memory = None
    with ignoring(HpcjobsError):
        memory = status.run.read_spec().mem
    more = f"{-(-2 * memory // 1024)}G" if memory else "SIZE"
    names = {"run": status.entry.id, "more_memory": more, "by": "", "host": "", **names}
    return Diagnosis(rule.name, rule.meaning.format(**names), rule.next_step.format(**names))


def _accounting(status: RunStatus) -> list[dict[str, str]]:
    return scheduler_named(status.entry.scheduler).accounting([(status.run, job) for job in status.history.job_ids])


def _by_whom(status: RunStatus) -> str:
    if asked := status.history.in_this_generation(CancelRequested):
        return f" by {asked[0].get('by', 'you')}, with `hpcjobs cancel`"
    for row in _accounting(status):
        if found := re.fullmatch(r"CANCELLED by ([0-9]{1,10})", row["State"]):
            try:
                return f" by {pwd.getpwuid(int(found[1])).pw_name}, with scancel"
            except (KeyError, OverflowError):
                return f" by user {found[1]}, with scancel"
    return " from outside; no accounting record says by whom"


def _decisions(status: RunStatus) -> list[dict[str, Any]]:
    decided: dict[int | None, Decided] = {event.get("attempt"): event for event in status.history.all(Decided)}
    rows = []
    for attempt in (attempt for attempt in status.history.attempts if attempt.cause):
        event = decided.get(attempt.number, {})
        # A supervisor that is killed with its job decides nothing, and the next may end the run.
        is_last = status.state.ended and attempt is status.history.attempts[-1]
        undecided = status.state.phrase if is_last else "went on"
        did = _DECIDED.get(event.get("action", ""), f"the run {event.get('state', undecided)}")
        did = "paused" if event.get("state") == State.PAUSED else did
        did = "gave up its place" if status.history.pack and event.get("action") in ("requeue", "resubmit") else did
        did += f" after {words.duration(event['delay'])}" if event.get("delay") else ""
        did += f" without {words.some(event['exclude'])}" if event.get("exclude") else ""
        if event.get("action") == "replace":
            replaced = (each for each in status.history.all(NodeReplaced) if each.get("attempt") == attempt.number)
            did = "replaced " + (words.some(f"{e['host']} by the spare {e['spare']}" for e in replaced) or "a node")
        rows.append(
            {
                "attempt": attempt.number,
                "step": attempt.last_step,
                "cause": attempt.cause,
                "detail": attempt.detail,
                "action": event.get("action"),
                "decision": did + (f", as {event['because']}" if event.get("because") else ""),
            }
        )
    return rows
