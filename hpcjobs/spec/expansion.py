"""The one rule for `$` in a job file: `$NAME` and `${NAME}` in capitals are variables, and `$$` is a dollar sign.

A variable that only the job can know, or that must not be stored, stays in the spec as `${NAME@job}`.
"""

import os
import re
from collections.abc import Callable, Mapping

from hpcjobs.errors import ErrorCode, HpcjobsError
from hpcjobs.redaction import Redactor, is_secret_name

_NAME = r"[A-Z_][A-Z0-9_]*"
_WRITTEN = re.compile(rf"\$(?:\$|({_NAME})(?![A-Za-z0-9_])|\{{({_NAME})\}})", re.ASCII)
DEFERRED = re.compile(rf"\$\{{({_NAME})@job\}}")
UNSET = "the job file uses this variable, but it is not set in the job"
# A submit from within a job has these too, but they are that job's.
_OF_A_JOB = re.compile(r"SLURMD?_.*|HPCJOBS_(RUN_DIR|LOCAL_DIR|ATTEMPT)|TMPDIR|HOSTNAME|\w+_VISIBLE_DEVICES")
# Loading a module or activating an environment changes these.
_OF_AN_ENVIRONMENT = re.compile(r"\w*PATH|CONDA_\w+|VIRTUAL_ENV")


def marked(text: str) -> str:
    """Return the text with every variable deferred. `~` counts at the start of a path."""
    text = _WRITTEN.sub(lambda match: "$" if match[0] == "$$" else f"${{{match[1] or match[2]}@job}}", text)
    return re.sub(r"^((?:--?)?[\w.+-]+=)?~(?=/)", lambda match: (match[1] or "") + os.path.expanduser("~"), text)


def at_submit(text: str, is_set_by_the_job: Callable[[str], bool]) -> str:
    def value_of(match: re.Match[str]) -> str:
        name, value = match[1], os.environ.get(match[1])
        if value is None or _OF_A_JOB.fullmatch(name) or is_set_by_the_job(name):
            return match[0]
        return match[0] if is_secret_name(name) or Redactor().known(value) != value else value

    return DEFERRED.sub(value_of, text)


def needs_a_job(text: str) -> bool:
    return any(_OF_A_JOB.fullmatch(name) for name in DEFERRED.findall(text))


def may_set(setup: list[str], name: str) -> bool:
    return bool(setup and (_OF_AN_ENVIRONMENT.fullmatch(name) or re.search(rf"\b{name}\+?=", "\n".join(setup))))


def in_the_job(text: str, environment: Mapping[str, str] = os.environ) -> str:
    if missing := [name for name in DEFERRED.findall(text) if name not in environment]:
        raise HpcjobsError(f"{missing[0]}: {UNSET}", code=ErrorCode.UNSET_VARIABLE)
    return DEFERRED.sub(lambda match: environment[match[1]], text)


def in_a_path(text: str) -> str:
    """For a path that is needed at submit. This raises ValueError, as the parsers in `values.py` do."""
    if small := next((name for name in re.findall(r"\$\{?(\w*[a-z]\w*)", text) if name in os.environ), None):
        raise ValueError(f"uses ${small}, but only names in capitals are expanded; write the path out")
    text = marked(text)
    for name in DEFERRED.findall(text):
        if name not in os.environ:
            raise ValueError(f"uses ${name}, which is not set; export it or write the path out")
        if is_secret_name(name):
            raise ValueError(f"uses ${name}, which looks like a secret and would be stored; write the path out")
    return os.path.expanduser(in_the_job(text))
