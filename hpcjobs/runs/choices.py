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


def choose_once(run: RunFolder, choice: Choice, *subject: object, value: T) -> T:
    """Store `value`, unless one is stored already; return the one that counts."""
    folder = run.choice(key := choice.value.format(*subject))
    if not folder.exists():
        files.claim(folder, {"question": key, "answer": value})
    stored = files.claimed_value(folder)
    return cast(T, stored["answer"]) if stored else value


def chosen_value(run: RunFolder, choice: Choice, *subject: object) -> Any:
    return (files.claimed_value(run.choice(choice.value.format(*subject))) or {}).get("answer")
