"""Failures that we expect. The library raises them; only the command line prints them."""

from collections.abc import Iterable


class HpcjobsError(Exception):
    """One or two sentences that name the cause and the fix."""


class InputError(HpcjobsError):
    """The user's command, file or request is at fault."""


class QueueFull(InputError):
    """The request is sound, but a limit on the number of jobs is reached."""


class SchedulerError(HpcjobsError):
    """The scheduler gave no answer, which is never the same as "no such job"."""


class NodeFault(HpcjobsError):
    """This node cannot run the job, though another might."""


class NonFiniteLoss(HpcjobsError):
    """Training has diverged."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence to append that suggests the nearest choice, or nothing."""
    import difflib

    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
