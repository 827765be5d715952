"""One Python command of the shell's, as one node's launcher knows it."""

import contextlib
from dataclasses import dataclass, field

from hpcjobs.launcher.commands.callers import Caller
from hpcjobs.launcher.rank_variables import Layout
from hpcjobs.launcher.ranks import Process
from hpcjobs.node.requests import Decision, Run
from hpcjobs.node.shared_state import SharedState


@dataclass(eq=False)
class Command:
    key: str  # the same on all nodes
    since: float
    callers: dict[int, Caller] = field(default_factory=dict)  # by their task
    decision: Decision = field(default_factory=Decision)  # empty until all nodes have it
    request: Run | None = None  # the first caller's, on this node or on the only one that has a caller
    layout: Layout | None = None  # once it has started
    state: SharedState | None = None
    ranks: list[Process] = field(default_factory=list)
    parent: Process | None = None  # the rank that has called `mp.spawn`
    nodes_at_work: set[int] = field(default_factory=set)
    port: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # holds that at which its ranks meet
    error: str = ""  # one that is the shell's to deal with
    dismissed_at: float | None = None  # when its caller was told to end

    @property
    def trains(self) -> bool:
        is_now = any(rank.record.trained or rank.record.stop_aware for rank in self.ranks)
        return is_now or self.decision.get("has_trained", False)

    @property
    def may_train(self) -> bool:
        """Several processes are taken for a training from their start."""
        return self.layout is not None and (self.trains or self.layout.world_size > 1 or self.parent is not None)

    @property
    def is_over_here(self) -> bool:
        has_started = self.layout is not None and len(self.ranks) == self.layout.ranks_per_node
        return has_started and not any(rank.running for rank in self.ranks)

    def answer(self, result: object | None) -> None:
        for caller in self.callers.values():
            caller.answer(result)
        self.port.close()
