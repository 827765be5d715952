"""Where the runs of a halving stand: why each is paused, and whether it may yet be promoted."""

import time
from dataclasses import dataclass

from hpcjobs.lifecycle import promotion
from hpcjobs.lifecycle.release import release_ready
from hpcjobs.runs.event_types import Ended, Promoted
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.halving import PROMOTED, Ladder, LadderFile
from hpcjobs.runs.history import State
from hpcjobs.runs.index import Group
from hpcjobs.status.run_status import RunStatus

PROMOTION_SECONDS = 15


@dataclass
class HalvingView:
    group: str
    ladder: Ladder
    statuses: list[RunStatus]

    def repair(self) -> None:
        """Tell the ladder of the ends that no supervisor was there for, and start what it has promoted."""
        run, ladder = self.statuses[0].run, self.ladder
        unknown = [each.run for each in self.statuses if each.state.ended and _is_news(each, ladder)]
        if any(each.may_be_promoted for each in self.statuses):
            awaited = {RunFolder(run.path.with_name(key)) for key, each in ladder.entrants.items() if not each.state}
            unknown += awaited - {each.run for each in self.statuses}  # it may have been removed
        if unknown:
            ladder = promotion.note_states(unknown, self.group) or ladder
        if ladder.due and not any(map(may_be_promoting, self.statuses)):
            promotion.promote(run, self.group, ladder, release_ready)


def may_be_promoting(status: RunStatus) -> bool:
    """A supervisor goes first, since the jobs that it queues get the environment of the submit."""
    if status.entry.summary:
        return False
    signs = [*status.history.all(Ended), *status.history.all(Promoted)]
    return status.state is State.RUNNING or any(abs(time.time() - each["time"]) < PROMOTION_SECONDS for each in signs)


def _is_news(status: RunStatus, ladder: Ladder) -> bool:
    entrant = ladder.entrants[status.entry.id]
    return entrant.may_train and (entrant.generation, entrant.state) != (status.generation, status.state)


def _competes(status: RunStatus) -> bool:
    """Of a run that has ended, only the index may be read."""
    is_told = status.state is State.PAUSED or status.why_not_compared
    return bool(is_told or (not status.entry.summary and status.history.halving))


def look_at_halvings(statuses: dict[str, RunStatus]) -> list[HalvingView]:
    """The ladder is read after the runs, so it knows of any promotion that they may have missed."""
    by_group: dict[Group, list[RunStatus]] = {}
    for status in statuses.values():
        if status.entry.group and not status.entry.read_only:
            by_group.setdefault(status.entry.group, []).append(status)
    views = []
    for group, members in by_group.items():
        if any(map(_competes, members)) and (ladder := LadderFile(members[0].run, group.id).read()):
            members = [each for each in members if each.entry.id in ladder.entrants]
            for status in members:
                status.ladder = ladder
                if status.state is State.PAUSED:
                    is_behind = ladder.entrants[status.entry.id].generation > status.generation
                    status.reason = PROMOTED if is_behind else ladder.verdict(status.entry.id)
                    status.may_be_promoted = is_behind or not ladder.is_settled
            views.append(HalvingView(group.id, ladder, members))
    return views
