"""The laptop's half of submitting only once: a submit keeps its token until the user has seen the answer."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from hpcjobs import files
from hpcjobs.spec import places


@contextlib.contextmanager
def held_token(what: object) -> Iterator[Path]:
    """Yield the file whose name is the token: an unanswered one of the same submit, or else a new one.

    It is locked, since the same command at the same time, as in a loop with `&`, is meant as another submit.
    """
    folder = files.make_folder(places.index_folder().with_name("unanswered"))
    key = hashlib.sha256(json.dumps(what).encode()).hexdigest()[:16]
    unanswered = sorted(folder.glob(f"{key}-*"))
    while True:
        path, mode = (unanswered.pop(), "r+") if unanswered else (folder / f"{key}-{os.urandom(8).hex()}", "x")
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open(path, mode))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, FileNotFoundError):
                continue
            if path.exists():
                yield path
                return
