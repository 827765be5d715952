"""What the laptop and the cluster send each other.

A request is one word of base64, so no shell on the way can take a user's value for anything but text. Replies are
marked lines among those of stderr, which leaves stdout to the command.
"""

import base64
import dataclasses
import json
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

FORMAT = 1
SETUP_FILE = ".config/hpcjobs/remote.sh"  # in the home folder on the cluster
_MARK = b"\x1ehpcjobs-reply "


@dataclass(frozen=True)
class Request:
    """With no `command`, it asks for the project's copy to be made ready, as stdin describes."""

    command: str = ""
    args: list[str] = field(default_factory=list)
    program: str = "hpcjobs"  # how the user's commands begin
    project: str | None = None  # the cluster's copy of the working tree
    folder: str = "."  # where in that the command runs
    replaced: dict[str, str] = field(default_factory=dict)  # parameters that hold a path of the laptop's
    sends_file: bool = False
    token: str | None = None  # the same for each try at one submit

    def encoded(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps(dataclasses.asdict(self)).encode())).decode()

    @classmethod
    def decoded(cls, word: str) -> "Request":
        return cls(**json.loads(zlib.decompress(base64.b64decode(word))))


def own_version() -> str:
    import importlib.metadata

    return importlib.metadata.version("hpcjobs")


def greeting() -> str:
    return f"{own_version()}/{FORMAT}"


def command_line(host: str, request: Request) -> str:
    """Return the line for the user's shell on the cluster.

    That may be tcsh or fish, so the script is one line with no single quote, backslash or exclamation mark.
    """
    ours, setup = own_version(), f"~/{SETUP_FILE}"
    missing = (
        f"hpcjobs was not found on {host}. Install version {ours} there, and write the lines that activate its "
        f"environment in {setup} on {host}."
    )
    other = (
        f"{host} has another hpcjobs than this machine: $(hpcjobs --version 2>&1 | tail -n 1), at $(command -v "
        f"hpcjobs). This one is version {ours}. Install the same, newest one on both."
    )
    steps = [
        f"if [ -f {setup} ]; then . {setup}; fi",
        "unset HPCJOBS_HOST",
        f'command -v hpcjobs || {{ echo "Error: {missing}" >&2; exit 1; }}',
        f'[ "$(hpcjobs serve 2>/dev/null)" = "{greeting()}" ] || {{ echo "Error: {other}" >&2; exit 1; }}',
        f"exec hpcjobs serve {request.encoded()} <&8 >&9 8<&- 9>&-",
    ]
    # A login shell has the site's modules and $SCRATCH. What its files print must not get into --json.
    login = 'exec bash -l -c "$0" 8<&0 9>&1 </dev/null >/dev/null'
    return f"sh -c '{login}' '{'; '.join(steps)}'"


def reply(**fields: Any) -> None:
    os.write(2, _MARK + json.dumps(fields).encode() + b"\n")


def split_reply(line: bytes) -> tuple[bytes, dict[str, Any]]:
    """Return what is for the user in a line of stderr, and the fields of any reply."""
    text, _, fields = line.partition(_MARK)
    return text, json.loads(fields) if fields.endswith(b"\n") else {}


def outside_of(folders: Iterable[str], names: Iterable[str]) -> list[str]:
    prefixes = tuple(f"{folder}/" for folder in folders)
    return [name for name in names if not name.startswith(prefixes)]
