"""Failures that we expect. The library raises them; only the command line prints them."""

from collections.abc import Iterable
from enum import Enum


class ErrorCode(str, Enum):
    """What kind of error it was, for code that must not go by its text. Events store the values."""

    TRANSIENT = "transient"  # of the network, a file system or a device
    ABORTED = "aborted"  # SIGABRT, which NCCL also sends to the peers of a rank that failed
    WORKER_DIED = "worker_died"
    NO_GPUS = "no_gpus"
    RUN_FOLDER = "run_folder"
    NETWORK = "network"
    INTERPRETER = "interpreter"
    LIBRARY = "library"  # a version that hpcjobs cannot work with
    COLLISION = "collision"  # the script was about to touch another run's file
    NO_CHECKPOINT = "no_checkpoint"  # restart_args made the script look for one before it had written any
    COPIES = "copies"  # the ranks each ran the same training
    NESTED_LAUNCH = "nested_launch"  # the ranks each started ranks of their own
    OWN_RANKS = "own_ranks"  # the script starts them, and so must itself run only once
    LOOP = "loop"  # the next start goes by what this one has found out about the script's own loop
    COMMANDS = "commands"  # the shell does not come back to a training that was interrupted
    LAYOUTS = "layouts"  # the script fits on different numbers of devices
    UNSET_VARIABLE = "unset_variable"  # one that the job file uses


class HpcjobsError(Exception):
    """One or two sentences that name the cause and the fix."""

    def __init__(self, *args: object, code: ErrorCode | None = None) -> None:
        super().__init__(*args)
        self.code = code


class InputError(HpcjobsError):
    """The user's command, file or request is at fault."""


class QueueFull(InputError):
    """The request is valid, but a limit on the number of jobs is reached."""


class SchedulerError(HpcjobsError):
    """The scheduler gave no answer, which is never the same as "no such job"."""


class NodeFault(HpcjobsError):
    """This node cannot run the job, though another might."""


class Replaced(Exception):
    """A newer attempt owns the run. Whoever gets this must leave, and change nothing more."""


class NonFiniteLoss(HpcjobsError):
    """Training has diverged."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence to append that suggests the nearest choice, or nothing."""
    import difflib

    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
