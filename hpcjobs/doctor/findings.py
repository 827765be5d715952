"""What the doctor's job found."""

import re
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from hpcjobs import files, words
from hpcjobs.doctor import Check, judged
from hpcjobs.errors import ErrorCode
from hpcjobs.explain.diagnosis import diagnose
from hpcjobs.lifecycle.job_chain import NO_SUCCESSOR
from hpcjobs.runs.event_types import FitStarted, HandOverFailed, PickedUp
from hpcjobs.runs.history import Cause, History, State
from hpcjobs.status.run_status import RunStatus

_SLOW_DISK, _SLOW_NETWORK = 20 << 20, 1 << 30
_NETWORK_FIX = "Name the fast network in your site profile: `env: {GLOO_SOCKET_IFNAME: ib0, NCCL_SOCKET_IFNAME: ib0}`."
_NODE_FIX = "Tell the help desk. Until it is fixed, put `sbatch: {{exclude: {}}}` in your site profile."
# The check that an error's code, or a diagnosis, belongs to.
_SUBJECTS: dict[str | None, str] = {
    ErrorCode.NO_GPUS: "devices",
    ErrorCode.RUN_FOLDER: "shared folder",
    ErrorCode.LIBRARY: "packages",
    **dict.fromkeys((ErrorCode.NETWORK, "collective_timeout"), "all-reduce"),
    **dict.fromkeys((ErrorCode.INTERPRETER, "no_hpcjobs", "missing_module", "setup_failed"), "interpreter"),
}


def findings(status: RunStatus) -> Iterator[Check]:
    history = status.history
    for attempt in history.attempts:
        if attempt.cause is Cause.BAD_NODE:
            subject = _SUBJECTS.get(attempt.code, "job")
            yield Check(subject, "fail", attempt.detail, _NODE_FIX.format(",".join(attempt.suspects)))
    notes = [files.read_json(path) for path in sorted(status.run.outputs.glob("attempt-*.json"))]
    measured = [note for note in notes if note and "bandwidth" in note]
    if measured:
        yield from _measurements(measured)
    if status.state is not State.COMPLETED:
        found = diagnose(status)
        detail = found.detail or status.reason
        code = history.attempts[-1].code if history.attempts else None
        subject = _SUBJECTS.get(code) or _SUBJECTS.get(found.cause) or _of_torchs_error(found.evidence)
        advice = _NETWORK_FIX if subject == "all-reduce" else f"{found.summary} {found.next_step}"
        advice += f" `hpcjobs why {status.entry.id}` has the evidence."
        if status.state.ended:
            yield Check(subject, "fail", detail, advice)
        else:
            yield Check("job", "fail", f"it is still {status.state.value}: {detail}", f"{advice} Or raise --timeout.")
        return
    fix = "A run could not save before the time limit. Ask the help desk whether srun passes on its input."
    steps = [event["step"] for event in history.all(FitStarted) if event["fit"] == 1]
    warned = len(set(steps)) > 1
    yield judged("signals", warned, f"a warning {'made every rank' if warned else 'did not make the ranks'} save", fix)
    if status.entry.scheduler == "slurm" and warned:
        yield _next_job(history)
    if warned:
        yield _verdict(status, steps[-1] - steps[0], measured, [note for note in notes if note and "resumed" in note])


def _verdict(status: RunStatus, stop: int, before: list[dict[str, Any]], after: list[dict[str, Any]]) -> Check:
    """Say what was shown, and on what. `before` and `after` are the ranks' notes, around the stop."""
    first = before[0]
    devices = ", ".join(sorted({note["device"] for note in (*before, *after)}))
    over = f" over {'NCCL' if first['runtime'] else 'gloo'}" if before[1:] else ""
    where = f"{words.count(len(before), 'rank')} on {words.count(len({note['host'] for note in before}), 'node')}"
    versions = [f"hpcjobs {version('hpcjobs')}", f"Python {first['python'].split()[0]}", f"torch {first['torch']}"]
    found = f"{where} ({devices}){over}, with {', '.join(filter(None, [*versions, first['runtime']]))}: a training"
    fix = f"Please report this, with the output of `hpcjobs status {status.entry.id}`."
    found += f" was stopped at step {stop}, resumed, and ended"
    ends = {note.get("straight") for note in before} | {note["resumed"] for note in after}
    if len(ends) > 1 or len(after) < len(before):
        return Check("verdict", "fail", f"{found} with other weights than one that was left alone.", fix)
    found += " with the same bits as one that was left alone."
    return Check("verdict", "ok", found if first["runtime"] else f"{found} No GPU took part.")


def _next_job(history: History) -> Check:
    """The job took the way that real runs take. One that Slurm cancels needs a successor that it has queued itself."""
    refusals = [str(event.get("reason")) for event in history.all(HandOverFailed)]
    refusals += [text.partition("`wait`. ")[2] for text in history.notices if text.startswith(NO_SUCCESSOR)]
    if refusals or history.all(PickedUp):
        fix = (
            "A run whose job Slurm cancels goes on only at your next `hpcjobs status` or `wait`. Choose a QOS or "
            "partition that requeues, or ask the help desk to allow sbatch on compute nodes."
        )
        return Check("next job", "warn", f"the job could not queue the next one. {next(iter(refusals), '')}", fix)
    requeued = history.attempts[-1].job_id == history.attempts[-2].job_id
    return Check("next job", "ok", "the job was requeued and came back" if requeued else "a new job took its place")


def _of_torchs_error(evidence: list[str]) -> str:
    return "all-reduce" if re.search("gloo|NCCL|collective", "".join(evidence), re.IGNORECASE) else "job"


def _measurements(notes: list[dict[str, Any]]) -> Iterator[Check]:
    hosts = sorted({note["host"] for note in notes})
    versions = {f"Python {note['python']}, torch {note['torch']}": note["host"] for note in notes}
    found = "; ".join(f"{text} on {host}" if len(versions) > 1 else text for text, host in versions.items())
    yield judged("interpreter", len(versions) == 1, found, "Use one environment, on a disk that all nodes share.")
    yield Check("shared folder", "ok", f"written from {words.some(hosts)}; node-local disk: {notes[0]['local_dir']}")
    devices = sorted({note["device"] for note in notes})
    fix = "Bit-identical resumes need one model: ask like --gpus a100:4."
    yield judged(
        "devices", len(devices) == 1, f"{words.count(len(notes), 'rank')} on {', '.join(devices)}", fix, "warn"
    )
    bandwidth, on_gpus = min(note["bandwidth"] for note in notes), devices != ["cpu"]
    if not all(note["sum_is_right"] for note in notes):
        yield Check("all-reduce", "fail", "the sum was wrong", "Tell the help desk; a device or link is faulty.")
    else:
        found = f"{words.size(bandwidth)}/s over {'NCCL' if on_gpus else 'gloo'}"
        yield judged("all-reduce", not on_gpus or bandwidth > _SLOW_NETWORK, found, _NETWORK_FIX, "warn")
    if speed := min((note["write_speed"] for note in notes if "write_speed" in note), default=None):
        fix = "Large checkpoints may not fit a preemption's warning. Set `scratch` to a faster disk."
        yield judged("scratch speed", speed > _SLOW_DISK, f"writes {words.size(speed)}/s", fix, "warn")
