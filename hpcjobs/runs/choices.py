"""A write-once store in the run folder, for choices that every rank of every attempt must make alike."""

from enum import Enum
from typing import Any, TypeVar, cast

from hpcjobs import files
from hpcjobs.runs.folder import RunFolder

T = TypeVar("T")


class Choice(Enum):
    """The values are not messages. Filled in and hashed, they name folders of stored runs, and so must never change."""

    THREADS = "threads for {} ranks of {} CPUs"
    FIT_START = "fit {} starts from"
    FIRST_EPOCH = "first epoch"
    INPUTS = "inputs of the {} of fit {}, code {}"
    PREPARED = "generators after prepare_data {} on rank {}"
    LOG_ENDS = "ends of the curves before fit {}"
    LOGGER_VERSION = "version of {} in {}, time {}"
    DEFAULT_LOGGER_VERSION = "version of the default logger"
    FIRST_ATTEMPT_TO_LOG = "first attempt to log to {}"
    HYDRA_TIME = "time that Hydra calls now"
    HYDRA_OVERRIDES = "overrides from the Hydra launcher"
    WANDB_ID = "wandb run {} of rank {}"
    WANDB_FIRST_STEP = "first step of wandb run {}"
    WEIGHTS = "first rank with the weights {} in attempt {}"
    CHILD = "first child process to train in attempt {}"
    CHILD_RANK = "first rank to start a rank {} of {} in attempt {}"
    FIRST_FIT = "first fit of a command"
    FIRST_WEIGHTS = "weights with which fit {} begins, code {}"
    IS_BESIDE = "whether a command trains beside another"
    TORCH_THREADS = "threads that torch takes for {} ranks of {} CPUs"


# The fits of a run are numbered across its commands. Other choices are each command's own.
_OF_A_FIT = (Choice.FIT_START, Choice.FIRST_EPOCH, Choice.INPUTS, Choice.LOG_ENDS, Choice.FIRST_WEIGHTS)


def _key(run: RunFolder, choice: Choice, subject: tuple[object, ...]) -> str:
    return choice.value.format(*subject) + (f" in {run.scope}" if run.scope and choice not in _OF_A_FIT else "")


def choose_once(run: RunFolder, choice: Choice, *subject: object, value: T) -> T:
    """Store `value`, unless one is stored already; return the one that counts."""
    folder = run.choice(key := _key(run, choice, subject))
    if not folder.exists():
        files.claim(folder, {"question": key, "answer": value})
    stored = files.claimed_value(folder)
    return cast(T, stored["answer"]) if stored else value


def chosen_value(run: RunFolder, choice: Choice, *subject: object) -> Any:
    return (files.claimed_value(run.choice(_key(run, choice, subject))) or {}).get("answer")
