"""Start a command's ranks on this node, each with its caller's environment and with its output passed on to that."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.launcher import rank_variables
from hpcjobs.launcher.commands import environments
from hpcjobs.launcher.commands.callers import Caller, in_thread
from hpcjobs.launcher.commands.command import Command
from hpcjobs.launcher.commands.starter import Starter
from hpcjobs.launcher.node_memory import NodeMemory
from hpcjobs.launcher.ranks import Process, Ranks, config_of
from hpcjobs.node import requests
from hpcjobs.node.protocol import Start
from hpcjobs.node.rank_config import CommandConfig, RankConfig
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.logs.writing import LogWriter
from hpcjobs.runs.snapshot import CodeSnapshot
from hpcjobs.spec.job import JobSpec


@dataclasses.dataclass
class RankMaker:
    """For commands that have their layout and their shared state."""

    run: RunFolder
    spec: JobSpec
    ranks: Ranks
    memory: Callable[[int], NodeMemory]  # the node's memory checkpoints for so many ranks
    config: RankConfig
    start: Start
    given: Mapping[str, str]  # the launcher's environment
    log: int  # the inode of the shell's own output
    _warm: dict[str, Starter] = dataclasses.field(default_factory=dict)  # by their callers

    @functools.cached_property
    def _code(self) -> CodeSnapshot:
        return CodeSnapshot(self.run, self.spec)

    def warm_up(self, request: requests.Warm) -> None:
        if self.spec.start_method != "spawn":
            env = environments.for_interpreter(request["env"], request["env"].get("PWD", ""), self._code, self.spec)
            with ignoring(OSError):
                preload = self._code.frameworks or ["torch"]
                self._warm[request["caller"]] = Starter(request["python"], env, preload, str(self.run.path))

    def forget(self, caller: str) -> None:
        if starter := self._warm.pop(caller, None):
            starter.dismiss()

    def start_ranks(self, command: Command, then: Callable[[list[Process], list[int] | None], None]) -> None:
        """`then` is called from a thread, with the ranks and their process ids."""
        assert command.request and command.layout
        first, layout = command.request, command.layout
        callers = [command.callers.get(0 if first["each"] else number) for number in range(layout.ranks_per_node)]
        asked: list[requests.Run] = [caller.request if caller else first for caller in callers]
        devices = environments.devices_of_tasks(
            [each["env"] for each in asked[: 1 if first["each"] else None]], self.given
        )
        ranks, messages, writers = [], [], set()
        for local_rank, (caller, request) in enumerate(zip(callers, asked, strict=True)):
            variables = self._variables(command, local_rank)
            env, words = environments.of_rank(request, layout, local_rank, variables)
            env = environments.for_interpreter(
                env | devices[local_rank % len(devices)], request["cwd"], self._code, self.spec
            )
            rank, config, pipes = self._new_rank(
                command, local_rank, caller, 0, words, {} if first["each"] else variables
            )
            files = {**(caller.files if caller else {}), 1: pipes[0], 2: pipes[1]}
            message = {**request, "env": env, "files": files, "config": config.to_json()}
            ranks.append(rank)
            messages.append((message, list({*files.values(), *config.descriptors})))
            writers.update(pipes)
        starter = self._starter_for(first, layout.ranks_per_node)

        def hand_over() -> None:
            pids = starter.start(messages) if starter else None
            for writer in writers:
                os.close(writer)
            then(ranks, pids)

        in_thread(hand_over)

    def _starter_for(self, request: requests.Run, ranks: int) -> Starter | None:
        preload = environments.to_preload(request, self._code, self.spec)
        env = environments.for_interpreter(request["env"], request["cwd"], self._code, self.spec)
        if preload and (warm := self._warm.get(request["caller"])) and warm.fits(request["python"], env):
            return self._warm.pop(request["caller"])
        self.forget(request["caller"])
        with ignoring(OSError):
            return Starter(request["python"], env, preload if ranks > 1 else [], str(self.run.path))
        return None

    def attach(self, command: Command, process: Caller, parents_caller: Caller | None) -> Process:
        """Make a rank of a process that `mp.spawn` has started."""
        assert command.request
        index, part = process.request["index"], command.callers[0].request["part"]
        words, variables = command.request["words"], self._variables(command, index)
        rank, config, pipes = self._new_rank(command, index, parents_caller, part, words, variables)
        process.answer({"config": config.to_json(), "outputs": pipes}, [*{*pipes}, *config.descriptors], [*{*pipes}])
        rank.pid = process.pid
        return rank

    def _variables(self, command: Command, local_rank: int) -> dict[str, str]:
        """Return torchrun's. Slurm's stay as the caller has them."""
        assert command.layout
        meeting: Any = {**self.start, "host": command.decision["host"], "port": command.decision["port"]}
        variables = rank_variables.torchrun_variables(self.run, self.spec, command.layout, meeting)
        variables |= rank_variables.of_rank(dataclasses.replace(command.layout, emulated=True), local_rank)
        return {name: text for name, text in variables.items() if name != "PWD"}

    def _new_rank(
        self,
        command: Command,
        local_rank: int,
        caller: Caller | None,
        part: int,
        words: list[str],
        withheld: dict[str, str],
    ) -> tuple[Process, RankConfig, list[int]]:
        """Also return the ends of its pipes, for stdout and stderr."""
        assert command.layout and command.state
        memory = self.memory(command.layout.ranks_per_node)
        config = dataclasses.replace(
            config_of(self.config, command.layout, local_rank, command.state, memory),
            command=CommandConfig(number=command.decision["number"], part=part, words=words, withheld=withheld),
        )
        rank, files = self.ranks.new_process(config, command.state.records[local_rank]), caller.files if caller else {}
        is_one_stream = not caller or (1 in files and 2 in files and os.path.sameopenfile(files[1], files[2]))
        is_in_our_log = is_one_stream or (1 in files and os.fstat(files[1]).st_ino == self.log)
        path = command.decision.get("output_copy") if config.number == 0 else None
        copy = LogWriter(Path(path), self.ranks.appender) if path else None

        def take(number: int, chunk: bytes) -> None:
            # What a plain process prints into a pipe may be data, or a token.
            if number == 2 or is_in_our_log or command.may_train:
                rank.take(chunk)
            if number == 1 and copy and command.may_train:
                copy.feed(chunk)
            if caller:
                caller.write(number, chunk)

        writers = []
        for number in (1,) if is_one_stream else (1, 2):
            reader, writer = os.pipe()
            self.ranks.outputs[reader] = functools.partial(take, number)
            writers.append(writer)
        return rank, config, [writers[0], writers[-1]]
