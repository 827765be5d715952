"""Every kind of event. The class's name, in snake case, is stored as `event`; so names and fields never change."""

import re
from typing import Any, TypedDict, get_origin


class Event(TypedDict, total=False):
    """What the writer adds to each event."""

    format: int
    time: float
    event: str
    life: int  # the run's generation
    attempt: int
    job_id: str


# From the login node.


class Submitting(Event, total=False):
    host: str
    pid: int


class Submitted(Event, total=False):
    held: bool
    after: str  # the job that this one follows
    behind: str  # the folder of a run that writes the same files, until whose end it is held


class Accepted(Event, total=False):
    """What Slurm, and the site's rules, have made of a job's request."""

    request: dict[str, str]  # by sbatch's long names


class RequestChanged(Event, total=False):
    """Someone has changed a job with `scontrol update`. The jobs that follow it get the same."""

    options: dict[str, str]


class Deferred(Event):
    """Slurm had no room for the job of a run in a sweep or pipeline."""


class Packed(Event, total=False):
    """It gets no job of its own, and waits to be released to those that its sweep shares."""

    pack: str  # their folder's name


class InHalving(Event, total=False):
    """It competes with the other runs of its sweep."""

    metric: str
    is_max: bool


class Promoted(Event):
    """Halving, and not the user, has begun this generation."""


class Released(Event):
    pass


class CancelRequested(Event, total=False):
    by: str


class Resumed(Event, total=False):
    changes: list[str]
    current_code: bool
    with_args: bool


class PickedUp(Event, total=False):
    after_attempt: int


class EndObserved(Event, total=False):
    """The scheduler says that the run is over, though its supervisor has not."""

    state: str
    reason: str


# From the supervisor.


class AllocationStarted(Event, total=False):
    hosts: list[str]
    since: float
    gpus: float  # of a packed run, its share as planned
    spares: list[str]  # those of the hosts that stand by
    allocation: str  # its key; only a job that runs share records it


class RunsEnded(Event):
    """Of a job that runs share: it has been of use."""


class JobShared(Event, total=False):
    """A packed run leaves its job."""

    gpu_seconds: float  # its share of them, as measured


class AttemptStarted(Event, total=False):
    hosts: list[str]
    world_size: int
    checkpoint_mark: int
    with_restart_args: bool
    as_command: bool


class Warned(Event, total=False):
    """The ranks were asked to stop."""

    cause: str


class AttemptEnded(Event, total=False):
    cause: str
    code: str | None
    detail: str
    rank: int | None
    suspects: list[str]
    followers: int
    step: int
    ran: bool
    trained: bool
    made_progress: bool
    may_have_saved: bool
    suspended: float
    fewer_than: int | None  # so many runs have proved too many for the memory that they shared
    last_seen: float | None


class Decided(Event, total=False):
    action: str
    state: str
    reason: str
    because: str
    delay: float
    exclude: list[str]
    replace: list[str]


class NodeExcluded(Event, total=False):
    host: str
    reason: str


class NodeGivenUp(Event, total=False):
    """The allocation goes on without it, or ends."""

    host: str
    reason: str
    was_spare: bool
    allocation: str  # its key


class NodeReplaced(Event, total=False):
    host: str
    spare: str


class NodeReleased(Event, total=False):
    """Slurm has taken it out of the job."""

    host: str


class Superseded(Event, total=False):
    """hpcjobs cancels this job to make way for the next. The run is not cancelled."""

    state: str  # how Slurm would have recorded its end


class Withdrawn(Event, total=False):
    successor: str


class HandOverFailed(Event, total=False):
    after_attempt: int
    reason: str


class OwnCheckpointsKept(Event, total=False):
    after_attempt: int
    paths: list[str]  # in the copy


class ResultsKept(Event, total=False):
    """They were copied to lasting storage."""

    folder: str


class Rehearsed(Event, total=False):
    verdict: str
    text: str


class Ended(EndObserved, total=False):
    cause: str | None  # where it is not the last attempt's
    after_attempt: int  # it counts only if no later one has begun
    refused: bool  # the resume that began this generation was undone


# From ranks.


class Notice(Event, total=False):
    text: str
    inexact: bool
    unverified: bool
    slow_rank: int
    outside_fit: bool  # about training that cannot be resumed; void if the run turns out to have a fit


class Collided(Event, total=False):
    """The script was stopped before it touched another run's file."""

    path: str
    owner: str  # that run's folder
    waits: bool  # for that run to end
    had_just_begun: bool  # it had trained nothing


class Imported(Event, total=False):
    """The versions of what the script has imported since the last such event, and the GPU's model."""

    versions: dict[str, str]


class OwnLoopBegan(Event):
    """The script makes optimizer steps outside any fit."""


class OwnCheckpointLoaded(Event):
    """The script read a checkpoint that it had written itself, in an earlier attempt."""


class FitCalled(Event, total=False):
    fit: int
    call: str
    code: int
    loop: str  # which of the script's own loops it is, if hpcjobs has found it


class LoopFound(Event, total=False):
    text: str  # where it is, and where it can be stopped


class LoopUnmarked(Event, total=False):
    """Training runs in loops that had no marks."""

    functions: list[str]  # as `module:name`


class LoopNotEntered(Event, total=False):
    """A resume could not get back to its place in the script's own loop."""

    checkpoint: str
    is_final: bool  # its checkpoints have been set aside


class FitStarted(Event, total=False):
    fit: int
    step: int
    deterministic: bool
    from_memory: bool  # it resumed from a memory checkpoint
    seed: int  # derived from torch's when the fit first began


class ResumeChecked(Event, total=False):
    """What a resumed fit has compared with the earlier attempt so far. A later one for the same fit replaces it."""

    fit: int
    objects: int
    in_part: list[str]  # of format 4: the first few objects of which only a sample was compared
    batch: bool
    losses: int
    epochs: int


class CheckpointSaved(Event, total=False):
    fit: int
    step: int
    final: bool
    name: str
    seconds: float
    stall_seconds: float
    from_memory: bool  # a launcher wrote it as it left


class ScriptCheckpoint(Event, total=False):
    path: str
    fit: int
    step: int
    monitor: str | None  # the metric by which the script chooses its best checkpoint
    mode: str | None  # min or max


class Returned(Event, total=False):
    """What a Hydra script's main function returned."""

    value: Any
    direction: str | None  # minimize or maximize, if its sweeper has one


class CurvesOpened(Event, total=False):
    """A fit's loggers began to write."""

    fit: int
    folders: list[str]
    writer: str


class WandbStarted(Event, total=False):
    id: str
    file: str
    offline: bool
    rank: int
    project: str
    entity: str
    name: str
    base_url: str
    journalled: bool
    number: int
    call: str
    code: int


class WandbFinished(Event, total=False):
    rank: int
    number: int
    file: str
    uploaded: bool
    by_script: bool


_names: dict[Any, str] = {}


def name_of(kind: Any) -> str:
    if kind not in _names:
        _names[kind] = re.sub(r"(?<=.)([A-Z])", r"_\1", kind.__name__).lower()
    return _names[kind]


def _required(kind: Any, *fields: str) -> tuple[str, dict[str, Any]]:
    types = {name: get_origin(each) or each for name, each in kind.__annotations__.items() if name in fields}
    return name_of(kind), {name: (int, float) if each is float else each for name, each in types.items()}


# The fields, with their types, without which an event says nothing about the run's state.
REQUIRED = dict(
    [
        _required(Submitting, "host", "pid"),
        _required(Submitted, "job_id"),
        _required(AllocationStarted, "job_id", "hosts"),
        _required(AttemptStarted, "life", "job_id", "hosts", "world_size", "checkpoint_mark"),
        _required(FitStarted, "step", "deterministic"),
        _required(CheckpointSaved, "step", "seconds", "stall_seconds"),
        _required(Warned, "cause"),
        _required(AttemptEnded, "cause", "detail", "step", "made_progress"),
        _required(NodeExcluded, "host", "reason"),
        _required(NodeGivenUp, "host", "reason"),
        _required(NodeReplaced, "host", "spare"),
        _required(NodeReleased, "host"),
        _required(Superseded, "job_id", "state"),
        _required(OwnCheckpointsKept, "after_attempt", "paths"),
        _required(Notice, "text"),
        _required(Packed, "pack"),
        _required(InHalving, "metric", "is_max"),
        _required(JobShared, "gpu_seconds"),
        _required(Accepted, "job_id", "request"),
        _required(RequestChanged, "options"),
        _required(ResultsKept, "folder"),
        _required(Ended, "state", "reason"),
        _required(EndObserved, "state", "reason"),
    ]
)
