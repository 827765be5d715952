"""Which callers, on this node and on others, make one command, and when its ranks can start.

The command's first caller brings the decision. Its launcher tells the others, and each starts its node's ranks.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hpcjobs.launcher.commands.callers import Caller, Peers
from hpcjobs.launcher.commands.command import Command
from hpcjobs.launcher.rank_variables import reserve_port
from hpcjobs.node.requests import Decision, Result, Run

# For the other tasks of a step to come to the first one's script, and for the first to come to theirs.
TASKS_SECONDS, FIRST_TASK_SECONDS = 60, 900


class Gathering:
    """`commands` are those that have not ended, by their keys."""

    def __init__(self, peers: Peers, env: Mapping[str, str], address: str, warm_up: Callable[[Any], None]) -> None:
        """`env` is what a shell would have on this node, and `address` is the node's."""
        self._peers, self._env, self._address, self._warm_up = peers, env, address, warm_up
        self.commands: dict[str, Command] = {}
        self._calls: Counter[tuple[object, ...]] = Counter()

    def command(self, key: str) -> Command:
        return self.commands.setdefault(key, Command(key, time.monotonic()))

    def take_warm(self, caller: Caller) -> None:
        caller.answer(None)
        if caller.request["spreads"]:
            self._peers.tell_all(what="warm", request=self._for_other_nodes(caller.request))
        else:
            self._warm_up(caller.request)

    def take_run(self, caller: Caller) -> None:
        request: Run = caller.request
        is_shared = request["step"] is not None and not request["spreads"]
        call = (
            request["step"] if is_shared else request["caller"],
            *request["words"][: 1 + (request["words"][0] == "-m")],
        )
        self._calls[of_task := (*call, request["task"])] += 1
        command = self.command(repr((*call, self._calls[of_task])))
        command.callers[request["task"]] = caller
        command.request = command.request or (request if request["task"] == 0 else None)

    def take_word(self, word: dict[str, Any]) -> None:
        match word["what"]:
            case "warm":
                self._warm_up(self._from_first_node(word["request"]))
            case "decided":
                (command := self.command(word["key"])).decision = word["decision"]
                command.request = command.request or (word["request"] and self._from_first_node(word["request"]))
            case "began":
                self.command(word["key"]).nodes_at_work.add(word["node"])
            case "ended" if word["key"] in self.commands:
                self.commands[word["key"]].nodes_at_work.discard(word["node"])

    def _for_other_nodes(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """They have variables of their own, so only what the shell has changed goes to them."""
        env = request["env"]
        changed = {name: env.get(name) for name in {*env, *self._env} if env.get(name) != self._env.get(name)}
        return {**request, "env": changed, "cpus": []}

    def _from_first_node(self, request: Any) -> Any:
        env = {**self._env, **request["env"]}
        return {**request, "env": {name: text for name, text in env.items() if text is not None}}

    def ready(self) -> Iterator[Command]:
        """Yield those that are to start now, and those that were skipped. Callers that need no ranks are answered."""
        for command in [each for each in self.commands.values() if each.layout is None and each.dismissed_at is None]:
            request = command.request
            is_complete = request is not None and (request["spreads"] or len(command.callers) == request["tasks"])
            if not command.decision:
                self._decide(command, is_complete)
            if command.decision.get("is_skipped") or command.decision.get("is_left_alone"):
                command.answer(Result(status=0, is_left_alone=not command.decision.get("is_skipped")))
                if is_complete:
                    del self.commands[command.key]
                    yield command
            elif command.decision and is_complete:
                yield command

    def _decide(self, command: Command, is_complete: bool) -> None:
        request, waited = command.request, time.monotonic() - command.since
        if not (request and (decision := request["decision"])):
            if command.callers and waited > FIRST_TASK_SECONDS:
                command.decision = Decision(is_left_alone=True)
            return
        # As in `if [ $SLURM_PROCID = 0 ]; then python prepare.py; fi`.
        waiting = (each for other in self.commands.values() if not other.request for each in other.callers.values())
        are_others_ahead = any(each.request["step"] == request["step"] and not each.is_answered for each in waiting)
        is_alone = not is_complete and len(command.callers) == 1 and (are_others_ahead or waited > TASKS_SECONDS)
        if is_complete or is_alone:
            port = command.port.enter_context(reserve_port())
            command.decision = {**decision, "host": self._address, "port": port, "is_left_alone": is_alone}
            if request["nodes"] > 1:
                spread = self._for_other_nodes(request) if request["spreads"] else None
                self._peers.tell_all(what="decided", key=command.key, decision=command.decision, request=spread)
