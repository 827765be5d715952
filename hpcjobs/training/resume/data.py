"""The place in the training data, and how a resume finds it again. `loaders/` has a way for each kind of loader."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from hpcjobs import words
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.loaders.choosing import resumable_type
from hpcjobs.training.loaders.iterators import NotForWorkers
from hpcjobs.training.loaders.resumable import Position, ResumableLoader
from hpcjobs.training.loaders.streams import StatefulLoader
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.script_state.capture import Snapshot

SHARE_OF_AN_ALLOCATION = 0.25
_SECONDS_TO_JUDGE = 20
Problems = dict[str, Reason]  # by loader


class Try(NamedTuple):
    in_full: bool  # load every batch again that may have left a trace, where otherwise as few as possible are
    insist: bool  # go on past a problem


def loader_name(stage: str, number: int, count: int) -> str:
    return f"{stage}_dataloader" + f"[{number}]" * (count > 1)


class TrainingData(NotForWorkers):
    """A subclass gives out the batches in its framework's way, and knows how far that has read ahead."""

    numbers_its_loaders = False  # in the seeds that earlier formats gave them

    def __init__(self, fit: Fit, loaders: Iterable[Any]) -> None:
        self._fit, self._rank = fit, fit.rank
        self.resumables = [resumable_type(loader)(loader, fit.script_state) for loader in loaders]
        self._stateful = [each for each in self.resumables if isinstance(each, StatefulLoader)]

    @property
    def first_batch(self) -> tuple[str | None, ...] | None:
        digests = tuple(resumable.first_batch for resumable in self.resumables)
        return digests if all(digests) else None

    def resume(self, state: dict[str, Any]) -> None:
        """Go to a saved position and check the next batch. The last state to load is that at the save."""
        raise NotImplementedError

    def marks(self, state: dict[str, Any]) -> list[Position]:
        """Return each loader's part of a saved position."""
        raise NotImplementedError

    def _go_to(self, state: dict[str, Any], how: Try) -> Problems:
        raise NotImplementedError

    def _set_epoch(self, loader: Any, epoch: int) -> None:
        raise NotImplementedError

    def _name_of(self, resumable: ResumableLoader) -> str:
        return loader_name("train", self.resumables.index(resumable), len(self.resumables))

    def _find_place(self, state: dict[str, Any]) -> None:
        problems = self._try(state, Try(in_full=False, insist=True))
        # Workers, and loaders with a faulty state_dict, keep state that only a replay of every batch brings back.
        has_slow_way = self._stateful or any(resumable.has_workers for resumable in self.resumables)
        if has_slow_way and Reason.DATA_DIFFERS in problems.values():
            is_the_only_way = any(resumable.refuses_own_state for resumable in self._stateful)
            problems = self._try(state, Try(in_full=True, insist=is_the_only_way))
            if problems and not is_the_only_way:
                problems = self._try(state, Try(in_full=False, insist=True)) | problems
        for name, problem in problems.items():
            self._rank.lower(problem, name=name)
        if state.get("next") or any(mark["pass"] and mark["pass"].get("fingerprints") for mark in self.marks(state)):
            self._fit.checks.compared_batch()

    def _suspended_state(self) -> str | None:
        return self.resumables[0].suspended_state() if len(self.resumables) == 1 else None

    def _try(self, state: dict[str, Any], how: Try) -> Problems:
        """A stream that was replayed with other batches is in its place all the same if it holds what it held."""
        problems = self._go_to(state, how)
        may_be_in_place = problems and set(problems.values()) <= {Reason.DATA_DIFFERS, Reason.DRAWS_NOT_RECORDED}
        is_in_place = may_be_in_place and state.get("suspended") and state["suspended"] == self._suspended_state()
        return {} if is_in_place and self._has_next_batch(state) else problems

    def _has_next_batch(self, state: dict[str, Any]) -> bool:
        """Return whether the batch that has been loaded ahead is that of the earlier attempt."""
        raise NotImplementedError

    def _replay(self, marks: list[Position], epoch: int, is_over: bool, how: Try) -> None:
        snapshot, replay = self._fit.resume_point.states["script_state"], Replay(self._fit, self._set_epoch)
        leaves_running = bool(snapshot and snapshot["running"])
        for resumable, mark in zip(self.resumables, marks, strict=False):
            resumable.begin_epoch(epoch)
            self._set_epoch(resumable.loader, epoch)
            resumable.go_to({**mark, "leaves_running": leaves_running}, replay, is_over, *how)

    def _check_pass_was_whole(self) -> None:
        for resumable in self._stateful:
            if resumable.was_cut_short():
                self._rank.lower(Reason.CUT_SHORT, name=self._name_of(resumable))


class Replay:
    """It shows progress, lets a stop through, and ends a replay that would leave too little time to train."""

    def __init__(self, fit: Fit, set_epoch: Callable[[Any, int], None] = lambda *_: None) -> None:
        self._fit, self._rank, self.set_epoch = fit, fit.rank, set_epoch
        self.expect(0)

    def load(self, state: Snapshot) -> None:
        self._fit.load_script_state(state)

    def expect(self, batches: int) -> None:
        self._began, self._expected, self._passed, self._has_said = self._rank.now(), batches, 0, False

    def may_go_on(self) -> bool:
        """For a replay whose length is not known."""
        return self.passed_a_batch() and self._rank.now() - self._began < _SECONDS_TO_JUDGE * 6

    def passed_a_batch(self) -> bool:
        self._passed += 1
        self._rank.timer.enter(Phase.SCRIPT)
        self._fit.exit_if_nothing_is_lost()
        seconds = self._rank.now() - self._began
        if not self._expected or seconds < _SECONDS_TO_JUDGE:
            return True
        in_all = seconds * self._expected / self._passed
        if not self._has_said:
            self._has_said = True
            self._rank.say(f"loading {self._expected} batches again to find the place; about {words.duration(in_all)}")
        return in_all < SHARE_OF_AN_ALLOCATION * self._rank.spec.time


def count_shares(fit: Fit, fingerprint: object, at_most: int | None = None) -> int:
    """Return, on rank 0, among how many ranks the data is divided. Every rank must call this at the same point.

    A stream that nothing splits gives all of them the same. `fingerprint` stands for this rank's batch; None is like no
    other. Ranks that split a layer between them count as one. `at_most` is their number, where the fit does not know.
    """
    gathered = fit.group.gather((fit.seeds().rank, fingerprint))
    by_data_rank = dict(gathered)
    expected = min(len(by_data_rank), at_most or len(by_data_rank))
    distinct = len({number if each is None else each for number, each in by_data_rank.items()})
    if not gathered or 2 * distinct > expected:  # a few may be equal by chance
        return max(expected, 1)
    which = "the same batches" if distinct == 1 else f"the same batches in groups, with only {distinct} different ones"
    fit.rank.notice(
        f"The {expected} data-parallel ranks get {which}, so they repeat each other's work and the batch is no larger "
        "for them. Give each rank its share of the data (a DistributedSampler, WebDataset's split_by_node, "
        "hpcjobs.data.shards, or a seed for each rank), or use fewer GPUs."
    )
    return distinct
