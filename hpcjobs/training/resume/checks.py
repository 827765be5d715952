"""What a resume compares with the earlier attempt, and what it says when something differs."""

import functools
import json
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch

from hpcjobs import files, words
from hpcjobs.debug import ignoring
from hpcjobs.runs.event_types import ResumeChecked
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.script_state.comparing import Difference
from hpcjobs.training.values import rng

_MOST_NAMES = 3


def has_fixed_kernels(rank: Rank) -> bool:
    """Return whether a GPU gives the same bits in each process."""
    if not torch.are_deterministic_algorithms_enabled():
        return False
    settings = {
        "sets cudnn.benchmark": torch.backends.cudnn.benchmark and torch.backends.cudnn.enabled,
        "makes determinism a mere warning": torch.is_deterministic_algorithms_warn_only_enabled(),
    }
    found = [what for what, is_set in settings.items() if is_set]
    if found and rank.spec.deterministic:
        rank.notice(f"The script {found[0]}, so in spite of --deterministic, the last bits may differ from run to run.")
    return not found


class ResumeChecks:
    """One fit's checks. Rank 0 also records each step's loss, as a later attempt may have to redo the step."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._checked: dict[str, Any] = {}
        self._reported: set[str] = set()
        self._earlier: dict[tuple[Any, ...], str] = {}
        self._compares_losses = False
        self.losses = (-1, 0)  # the last step that had one, and how many it had
        self._prefix: str | None = None
        self._descriptor: int | None = None
        # No step waits for the disk, and a rank that is killed has recorded all but its last step.
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def _report(self, reason: str, name: object) -> None:
        self._rank.lower(Reason[reason.upper()], name=name)

    def compared_state(self, objects: int, differences: list[Difference]) -> None:
        self._checked["objects"] = objects
        self.report_all(differences)

    def report_all(self, differences: list[Difference]) -> None:
        by_reason = defaultdict(list)
        for name, reason in differences:
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            more = f" (like {words.count(len(names) - 1, 'other object')})" if names[_MOST_NAMES:] else ""
            for name in names[:1] if more else names:
                self._report(reason, name + more)

    def report_doors(self, doors: dict[str, str]) -> None:
        for what in dict.fromkeys(doors.values()):
            first, *others = (name for name, its in doors.items() if its == what)
            more = f" (like {words.count(len(others), 'other object')})" if others else ""
            self._rank.lower(Reason.DOOR, name=first + more, what=what)

    def compare_generators(self, saved: rng.States) -> None:
        now = rng.capture()
        self.report_all(
            [Difference(f"The {name} generator", "restored") for name in saved if now.get(name) != saved[name]]
        )

    def compared_batch(self) -> None:
        self._checked["batch"] = True

    def publish(self, fit: int) -> None:
        self._checked["fit"] = fit
        if self._rank.number == 0 and len(self._checked) > 1:
            self._rank.events.write(ResumeChecked, **self._checked)

    # The steps that are redone.

    def begin(self, fit: int, code_version: int, steps_passed: int, deterministic: bool) -> None:
        if self._rank.number != 0:
            return
        self._compares_losses, self._fit = deterministic, fit
        self._prefix = f"fit{fit}-code{code_version}-ranks{self._rank.world_size}"
        with ignoring(OSError):
            for path in sorted(self._rank.state.step_records.glob(f"{self._prefix}-*")):
                rows = ((tuple(row["at"]), row["is"]) for row in files.read_json_lines(path))
                self._earlier |= {at: value for at, value in rows if at[0] == "epoch" or at[1] >= steps_passed}
        threading.Thread(target=self._keep_writing, daemon=True).start()
        self._tasks.put(functools.partial(self._open_next, self._prefix, steps_passed, False))

    def _keep_writing(self) -> None:
        while task := self._tasks.get():
            with ignoring(OSError):  # a later attempt then has less to compare with
                task()

    def after_save(self, steps_passed: int, is_final: bool) -> None:
        if self._prefix:
            self._tasks.put(functools.partial(self._open_next, self._prefix, None if is_final else steps_passed, True))

    def _open_next(self, prefix: str, steps_passed: int | None, drop_old: bool) -> None:
        folder = self._rank.state.step_records
        # First, since a close that fails frees the number all the same, and the script may get it next.
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with ignoring(OSError):
                os.close(descriptor)
        # The save may yet fail, and then the steps since the one before are redone.
        paths = sorted(folder.glob(f"fit{self._fit}-*")) if drop_old else []
        for path in paths if steps_passed is None else paths[:-1]:
            path.unlink()
        if steps_passed is not None:
            path = files.make_folder(folder) / f"{prefix}-{self._rank.config.attempt:04}-{steps_passed:012}.jsonl"
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)

    def _append(self, at: tuple[Any, ...], value: str) -> None:
        if self._descriptor is not None:
            os.write(self._descriptor, (json.dumps({"at": at, "is": value}) + "\n").encode())

    def note_loss(self, loss: float, steps_passed: int, step: int) -> None:
        if self._compares_losses:
            self.losses = steps_passed, self.losses[1] + 1 if self.losses[0] == steps_passed else 0
            self._note("loss", ("loss", *self.losses), loss.hex(), step)

    def note_epoch(self, epoch: int, batches: int) -> None:
        if self._prefix:
            self._note("epoch", ("epoch", epoch), str(batches), epoch)

    def _note(self, what: str, at: tuple[Any, ...], value: str, name: int) -> None:
        self._tasks.put(functools.partial(self._append, at, value))
        if (earlier := self._earlier.pop(at, None)) is None:
            return
        key = {"loss": "losses", "epoch": "epochs"}[what]
        self._checked[key] = self._checked.get(key, 0) + 1
        if earlier != value and what not in self._reported:
            self._reported.add(what)
            self._report(what, name)
        if self._checked[key].bit_count() == 1 or not any(other[0] == what for other in self._earlier):
            self.publish(self._fit)

    def close(self) -> None:
        if self._prefix:
            self._tasks.put(functools.partial(self._open_next, self._prefix, None, False))
            self._tasks.put(None)
        self._prefix, self._compares_losses = None, False
