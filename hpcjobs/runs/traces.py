"""Compare the passes of a rehearsal. Each rank leaves a trace: digests of its state, batch by batch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hpcjobs import files, words
from hpcjobs.runs.folder import RunFolder

STRAIGHT, INTERRUPTED, STRAIGHT_AGAIN = "straight", "interrupted", "straight-again"

# Records by rank, in the order in which they were made.
Trace = dict[int, list[dict[str, Any]]]

_SAVE_IT = "Keep it in an attribute of the model or of a callback, where it is saved."
_HIDDEN_STATE = f"Training depends on something that hpcjobs cannot see, such as a library's global. {_SAVE_IT}"
# In the order in which one leads to the next: (what to call it, the likely fix).
_ITEMS = {
    "batch": (
        "the training batch",
        "The data depends on something that is not restored. Draw randomness from torch, numpy or "
        "random as they are, give the loader state_dict and load_state_dict, or use hpcjobs.data.shards.",
    ),
    "learning_rates": ("the learning rate", f"The schedule keeps state of its own. {_SAVE_IT}"),
    "loss": ("the loss", _HIDDEN_STATE),
    "random": (
        "the random generators' state",
        f"Something reseeds or draws from them on start-up. {_SAVE_IT}",
    ),
    "weights": ("the weights", _HIDDEN_STATE),
    "optimizer": ("the optimizer's state", "The optimizer keeps something that its state_dict leaves out."),
    "metrics": (
        "the logged metric",
        f"A running value is not in the checkpoint. Use torchmetrics. Or: {_SAVE_IT}",
    ),
    "callbacks": (
        "the state of the callback",
        "A callback's load_state_dict does not restore all of its state.",
    ),
}
_FREE_OF_ROUNDING = ("at", "batch", "random")
_NAMED = ("metrics", "callbacks")
_UNREPEATABLE_DATA = (
    "The data seeds itself from the clock or the system. Pass a seed to any default_rng() or Random(), or draw from "
    "the global generators."
)
_UNREPEATABLE_STEP = (
    "Look for a generator or value that comes from the clock or the system, or for a file that an "
    "earlier pass left behind."
)


class Difference(NamedTuple):
    item: str
    name: str  # of the metric or callback
    where: str
    suspects: list[str]  # the values of the script's that differ too


class Verdict(NamedTuple):
    verdict: str  # exact, state, resumes_wrongly, not_repeatable or no_trainer
    text: str


def read_trace(folder: RunFolder) -> Trace:
    ranks = itertools.takewhile(lambda rank: folder.trace(rank).exists(), itertools.count())
    trace = {}
    for rank in ranks:
        # A finished fit is recorded again by every later attempt; the latest record counts.
        trace[rank] = list({record["at"]: record for record in files.read_json_lines(folder.trace(rank))}.values())
    return trace


def differences(one: Trace, other: Trace) -> Iterator[Difference]:
    """Yield what differs, earliest first."""
    for position in range(max(map(len, [*one.values(), *other.values()]), default=0)):
        pairs = {rank: (_record(one, rank, position), _record(other, rank, position)) for rank in one}
        for item in ("at", *_ITEMS):
            for rank, (left, right) in pairs.items():
                if left.get(item) == right.get(item):
                    continue
                where = f"{left.get('at') or right['at']}, on rank {rank}"
                suspects = _differing_names(left, right, "state")
                for name in _differing_names(left, right, item) if item in _NAMED else [""]:
                    yield Difference(item, name, where, suspects)


def _differing_names(left: dict[str, Any], right: dict[str, Any], item: str) -> list[str]:
    ours, theirs = left.get(item, {}), right.get(item, {})
    return [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]


def _record(trace: Trace, rank: int, position: int) -> dict[str, Any]:
    records = trace.get(rank, [])
    return records[position] if position < len(records) else {}


def verdict(
    straight: Trace,
    interrupted: Trace,
    straight_again: Trace,
    notices: Sequence[str] = (),
    is_noisy: bool = False,
    doubts: Sequence[str] = (),
) -> Verdict:
    """`notices` would have made a real run inexact, and `doubts` unverified. `is_noisy` kernels add in any order."""
    if not straight:
        return Verdict(
            "no_trainer", "The script ran no training that hpcjobs can resume, so there is nothing to compare."
        )
    by_chance = list(differences(straight, straight_again)) if straight_again else []
    # One pair of passes may well agree where rounding is left to chance, so it does not show what is free of that.
    left_out = (
        _ITEMS.keys() - _FREE_OF_ROUNDING if is_noisy and any(each.item not in _NAMED for each in by_chance) else set()
    )
    if left_out and not any(each.item == "learning_rates" for each in by_chance):  # a plateau's follow the loss
        left_out.remove("learning_rates")
    if unrepeatable := next((found for found in by_chance if found.item not in (*_NAMED, *left_out)), None):
        fix = _UNREPEATABLE_DATA if unrepeatable.item == "batch" else _UNREPEATABLE_STEP
        return Verdict(
            "not_repeatable",
            f"Two uninterrupted passes differ, first in {_named(unrepeatable)}. {' '.join(notices or doubts) or fix}",
        )
    # Timings and the like never repeat, and do not bear on the training.
    noise = {(found.item, found.name) for found in by_chance}
    judged = (each for each in differences(straight, interrupted) if each.item not in left_out)
    found = next((each for each in judged if (each.item, each.name) not in noise), None)
    if found is None and notices:
        return Verdict(
            "resumes_wrongly", f"These few steps were the same, but a resume found this: {' '.join(notices)}"
        )
    batches = sum("batch" in record for record in straight[0])
    if found is None and left_out:
        return Verdict(
            "state",
            f"All {batches} batches and the random generators were the same, and each resume passed its own checks. "
            "Losses and weights differ even between uninterrupted passes; add --deterministic to compare those too.",
        )
    if found is None:
        but = f" But a real run would be unverified: {' '.join(doubts)}" if doubts else ""
        return Verdict("exact", f"All {batches} batches, and the state after each, were the same bit for bit.{but}")
    timers = {
        name
        for rank in straight_again
        for pair in zip(straight[rank], straight_again[rank], strict=False)
        for name in _differing_names(*pair, "state")
    }
    suspects = [name for name in found.suspects if name not in timers]
    also = f" Also different by then: {words.some(suspects, 4)}." if suspects else ""
    fix = _ITEMS[found.item][1] if found.item in _ITEMS else _HIDDEN_STATE
    return Verdict(
        "resumes_wrongly", f"The first thing to differ is {_named(found)}.{also} {' '.join(notices or doubts) or fix}"
    )


def _named(difference: Difference) -> str:
    what = _ITEMS[difference.item][0] if difference.item in _ITEMS else "the number of batches"
    return f"{what} {difference.name}".strip() + f" at {difference.where}"
