"""Keep the values of secrets out of checkpoints. `hpcjobs/redaction.py` says what a secret is."""

import io
import os
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hpcjobs import words
from hpcjobs.debug import ignoring
from hpcjobs.redaction import SECRETS
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.rank.rank import Rank

TEXTS = frozenset({str, bytes, bytearray})
SECRET = "secret"


def as_str(text: str | bytes | bytearray) -> str:
    return text if isinstance(text, str) else os.fsdecode(bytes(text))


def reference_to(text: str | bytes | bytearray) -> tuple[Any, ...] | None:
    """Return a pickler's persistent id for a text that holds a secret."""
    if not SECRETS.are_in(text):
        return None
    pieces = SECRETS.split(as_str(text))
    # The id is pickled too, and a secret's name may hold the value of another. So the names go as numbers.
    placeholders = [tuple(piece.encode()) for piece in pieces[1::2]]
    return (SECRET, type(text), pieces[::2], placeholders) if placeholders else None


def text_for(cls: type, literals: list[str], placeholders: list[tuple[int, ...]]) -> Any:
    values = [SECRETS.filled(bytes(each).decode()) for each in placeholders]
    text = "".join(literal + value for literal, value in zip(literals, [*values, ""], strict=True))
    return text if cls is str else cls(os.fsencode(text))


def taken_out_of(content: dict[str, Any]) -> dict[str, Any]:
    """For the framework's part of a checkpoint. Its placeholders are plain text, as it is also read without us."""
    if SECRETS.refresh():
        _change_texts(content, lambda text: "".join(SECRETS.split(text)) if SECRETS.are_in(text) else text)
    return content


def put_into(content: dict[str, Any]) -> dict[str, Any]:
    _change_texts(content, SECRETS.refresh().filled)
    return content


def report_missing(rank: Rank) -> None:
    if SECRETS.missing:
        rank.lower(Reason.SECRET_MISSING, names=words.some(sorted(SECRETS.missing), 3))


def _change_texts(content: dict[str, Any], change: Callable[[str], str]) -> None:
    for key, part in list(content.items()):
        with ignoring(Exception):  # a save will meet the same error, and report it
            content[key] = _with_texts_changed(part, change)


def _with_texts_changed(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy that shares the value's tensors, or the value itself if no text in it changes."""
    kept: list[Any] = []
    has_changed = False

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            nonlocal has_changed
            if type(thing) in TEXTS:
                text = as_str(thing)
                if (changed := change(text)) == text:
                    return None
                has_changed = True
                kept.append(changed if type(thing) is str else type(thing)(os.fsencode(changed)))
            elif isinstance(thing, torch.Tensor) or (isinstance(thing, np.ndarray) and not thing.dtype.hasobject):
                kept.append(thing)
            else:
                return None
            return len(kept) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return kept[place]

    Pickler(pickled := io.BytesIO()).dump(value)
    return Unpickler(io.BytesIO(pickled.getvalue())).load() if has_changed else value
