"""What the engine needs from a framework. An adapter says when things happen and where they are."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.nn import Module
from torch.optim import Optimizer

from hpcjobs.training.resume.curves import Log
from hpcjobs.training.resume.data import TrainingData
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.kept_files import KeptFiles
from hpcjobs.training.script_state.walk import Root

State = dict[str, Any]  # nested, with tensors among its leaves
# A script may change its weights by hand, with no optimizer's step that we could see.
MOST_BATCHES_A_STEP = 256


class Layout(Enum):
    """Where the weights and the optimizers' state are. It decides how a checkpoint is written."""

    REPLICATED = auto()  # rank 0 has all of it, or can gather it, as under DDP
    DISTRIBUTED = auto()  # in DTensors, as under FSDP2
    FLAT = auto()  # in FSDP's flat parameters
    DEEPSPEED = auto()
    OWN = auto()  # only the framework's strategy knows


class Schedule(Protocol):
    """A scheduler that the framework steps."""

    scheduler: Any
    interval: str  # "step" or "epoch"
    frequency: int
    reduce_on_plateau: bool


@dataclass
class Parts:
    modules: dict[str, Module]
    optimizers: dict[str, Optimizer]
    wrappers: dict[str, Module]  # each module inside all that wraps it
    saved_elsewhere: list[Any] = field(default_factory=list)  # what else the script's state leaves out
    # Only for a framework with a `Checkpointer`. Elsewhere, these are part of the script's state.
    schedules: list[Schedule] = field(default_factory=list)
    callbacks: dict[str, Any] = field(default_factory=dict)  # by their keys in the checkpoint
    hyperparameters: dict[str, float] = field(default_factory=dict)
    is_strict: bool = True  # a checkpoint must name the same weights as the model
    swaps_schedulers: bool = False  # by itself, and again in a resume, as for weight averaging
    clears_gradients: bool = False  # of what the optimizers step, before each backward pass


class Checkpointer(Protocol):
    """A framework's own way to make and take checkpoints, in which it runs the script's hooks."""

    @property
    def wants_one_file(self) -> bool:
        """For the fit's result, which the script or its user may open."""

    @property
    def loads_optimizers(self) -> bool:
        """Whether `read` does."""

    @property
    def leaves_out_frozen(self) -> bool:
        """Whether `write` does, under DeepSpeed, unless the content says `has_frozen`."""

    def dump(self, shards: tuple[State, Callable[[Optimizer], State]] | None) -> State:
        """`shards` are the model's state and a way to get an optimizer's, for use in place of its own."""

    def write(self, content: State, path: str) -> None: ...

    def read(self, path: str) -> State: ...

    def take(self, path: Path, content: State) -> None:
        """Have the framework go on from this, but for its optimizers and schedules."""

    def replace_optimizers(self, optimizers: list[Optimizer], schedules: list[Schedule]) -> None: ...


class Adapter:
    """The engine asks late and again, so an answer may change as the framework builds its objects."""

    has_start_hooks = True  # code of the script's that runs between `BEFORE_START_HOOKS` and `READY`
    # Which of the script's own loops this is, if hpcjobs has found it unasked. Nothing is then seeded or refused.
    found_loop = ""
    checkpointer: Checkpointer | None = None
    data: TrainingData | None = None

    @property
    def step(self) -> int:
        """The optimizer steps of this fit."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    @property
    def layout(self) -> Layout:
        raise NotImplementedError

    def data_rank(self) -> int | None:
        """Ranks with the same one split a layer between them, and must get the same batches and dropout."""
        return None

    def parts(self) -> Parts:
        raise NotImplementedError

    def roots(self) -> list[Root]:
        """Return the script's objects that may keep state. Checkpoints hold these names."""
        raise NotImplementedError

    def live_objects(self) -> dict[str, Any]:
        """Return what counters may refer to, but the next process makes anew."""
        return {}

    def logs(self) -> Iterable[Log]:
        """Return the framework's own that this rank writes."""
        return ()

    def kept_files(self, fit: Fit) -> KeptFiles:
        return KeptFiles(fit)

    def structure(self) -> State:
        """Return, by name, values of the framework's that a resume must find the same."""
        return {}

    def traced(self) -> State:
        """Return more digests for a rehearsal to compare. `runs/traces.py` lists the keys."""
        return {}

    # Its place in its own loop.

    def counters(self) -> State:
        raise NotImplementedError

    def set_counters(self, saved: State) -> None:
        """The weights are in place; the script's state and the data are not yet."""

    def position(self) -> State | None:
        """Return `data.position(...)`, or None where no place in the data is needed."""
        return None

    def loaders_made(self) -> dict[str, State]:
        """Return what `make_loaders` needs, for each stage that has loaders from `Engine.making_loaders`."""
        return {}

    def step_after_resizing(self) -> int | None:
        """Return the step that the place in the data stands for now, if schedules span the fit's epochs."""
        return None

    # What the engine has it do.

    def make_loaders(self, stage: str, made: State) -> None:
        pass

    def run_epoch_hooks(self) -> None:
        pass

    def on_restored(self) -> None:
        """All is in place but the random generators."""
