"""One attempt of a job with a command, on one node.

The first node runs the shell. Each Python that it starts, here or through srun, hands its script over, and the launcher
of its node runs that as ranks of its own. So stops, faults, logs and memory checkpoints are as in any other run.
"""

import contextlib
import dataclasses
import json
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode, HpcjobsError
from hpcjobs.launcher import rank_variables
from hpcjobs.launcher.commands import environments, shell, verdict
from hpcjobs.launcher.commands.callers import Caller, Inbox, Listener, Peers, in_thread
from hpcjobs.launcher.commands.starter import Starter
from hpcjobs.launcher.node_memory import NodeMemory
from hpcjobs.launcher.rank_variables import Layout
from hpcjobs.launcher.ranks import FLUSH_SECONDS, Process, Ranks
from hpcjobs.node import processes, requests
from hpcjobs.node.protocol import Fault, FaultKind, RankSummary, Report, Start, Status
from hpcjobs.node.rank_config import CommandConfig, RankConfig
from hpcjobs.node.requests import Decision, Result, Run
from hpcjobs.node.shared_state import Ending, RankRecord, SharedState
from hpcjobs.redaction import SECRETS
from hpcjobs.runs.event_types import Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.logs.writing import MOST_WAITING, LogWriter
from hpcjobs.runs.snapshot import CodeSnapshot
from hpcjobs.spec.job import JobSpec
from hpcjobs.training.takeover.bookkeeping import record_of

# For the other tasks of a step to come to the same script.
TASKS_SECONDS = 60
FIRST_TASK_SECONDS = 900  # it may be preparing data meanwhile
# For a process that the shell has left in the background to get as far as its first line.
BACKGROUND_SECONDS = 3
FIRST_PYTHON_SECONDS = 300


@dataclass
class _Command:
    key: str
    since: float
    callers: dict[int, Caller] = field(default_factory=dict)  # by their task
    decision: Decision | None = None
    request: Run | None = None  # the first caller's
    layout: Layout | None = None  # once it has started
    state: SharedState | None = None
    config: RankConfig | None = None
    ranks: list[Process] = field(default_factory=list)
    parent: Process | None = None  # the rank that has called `mp.spawn`
    nodes_at_work: set[int] = field(default_factory=set)
    error: str = ""
    is_dismissed: bool = False  # its caller was told to end

    @property
    def trains(self) -> bool:
        has_trained = bool(self.decision and self.decision.get("has_trained"))
        return has_trained or any(rank.record.trained or rank.record.stop_aware for rank in self.ranks)

    @property
    def is_one_process(self) -> bool:
        return self.layout is not None and self.layout.world_size == 1 and self.parent is None

    @property
    def is_over_here(self) -> bool:
        started = self.layout is not None and len(self.ranks) == self.layout.ranks_per_node
        return started and not any(rank.running for rank in self.ranks)


class Commands(Ranks):
    """Its own record stands for the shell."""

    def __init__(
        self,
        run: RunFolder,
        spec: JobSpec,
        layout: Layout,
        report: Callable[[Report], None],
        is_signalled: Callable[[], bool],
        memory: Callable[[int], NodeMemory],
    ) -> None:
        """`memory` gives the node's memory checkpoints for so many ranks."""
        super().__init__(run, dataclasses.replace(layout, ranks_per_node=1), report, is_signalled)
        self._spec, self._memory, self._code = spec, memory, CodeSnapshot(run, spec)
        self._inbox, self._peers = Inbox(), Peers(layout.node, layout.nodes, report, self._take_word)
        self._commands: dict[str, _Command] = {}
        self._calls: Counter[tuple[object, ...]] = Counter()
        self._warm: dict[str, Starter] = {}
        self._ports = contextlib.ExitStack()
        self._shell: shell.Shell | None = None
        self._shell_ended_at: float | None = None
        self._shell_status = 0
        self._over_at: float | None = None  # from then on nothing starts, and no caller is answered
        self._has_heard = self._has_finished_one = False

    def begin(self, config: RankConfig, start: Start, given: Mapping[str, str]) -> None:
        """`given` is the launcher's environment."""
        self.attempt, self._config, self._start, self._given = config.attempt, config, start, given
        spec, layout, run = self._spec, self._layout, self._run
        self._began = self._now()
        if layout.node == 0:
            self._shell = shell.Shell(run, spec, config.attempt, self._appender)
        self._job = job = requests.Job(
            run=str(run.path),
            attempt=config.attempt,
            rehearsal_pass=config.rehearsal_pass,
            address=f"hpcjobs-{run.id[-60:]}-{config.attempt}-{start['port']}",
            job_id=given.get("SLURM_JOB_ID") or str(os.getppid()),
            first_host=given.get("SLURMD_NODENAME", ""),
            nodes=layout.nodes,
            processes=spec.processes_set,
            uses_all_nodes="nodes" in spec.sized,
            tasks=spec.ranks_per_node,
            gpus=spec.gpus,
            log=self._shell.inode if self._shell else 0,
            inherited=[],
            packages=str(run.shell_tools / "packages"),
        )
        node = {requests.NODE: str(layout.node)} if layout.emulated else {}
        self._env = shell.environment(given, spec, run, job) | node
        self._listener = Listener(
            requests.address(job, node.get(requests.NODE, "")), self._inbox, self._take, self._dismiss
        )
        self._appender.start()
        if self._shell:
            try:
                self._shell.start({**self._env, requests.JOB: json.dumps(job)}, config.with_restart_args)
            except HpcjobsError as error:
                self._fail(FaultKind.LAUNCH, str(error))
            self._outputs |= self._shell.outputs

    # What callers and other launchers say.

    def hear(self, relay: Any) -> None:
        self._peers.hear(relay)

    def _take(self, caller: Caller) -> None:
        self._has_heard = True
        if self._over_at is None:
            take = {"warm": self._take_warm, "run": self._take_run, "spawn": self._take_spawn, "attach": self._attach}
            take[caller.request["kind"]](caller)
        else:
            caller.answer(None)

    def _for_other_nodes(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """They have variables of their own, so only what the shell has changed goes to them."""
        env = request["env"]
        changed = {name: env.get(name) for name in {*env, *self._env} if env.get(name) != self._env.get(name)}
        return {**request, "env": changed, "cpus": []}

    def _from_first_node(self, request: Any) -> Any:
        return {
            **request,
            "env": {name: text for name, text in (self._env | request["env"]).items() if text is not None},
        }

    def _take_warm(self, caller: Caller) -> None:
        caller.answer(None)
        if caller.request["spreads"]:
            self._peers.tell_all(what="warm", request=self._for_other_nodes(caller.request))
        else:
            self._warm_up(caller.request)

    def _warm_up(self, request: requests.Warm) -> None:
        if self._spec.start_method != "spawn":
            env = environments.for_interpreter(request["env"], request["env"].get("PWD", ""), self._code, self._spec)
            with ignoring(OSError):
                preload = self._code.frameworks or ["torch"]
                self._warm[request["caller"]] = Starter(request["python"], env, preload, str(self._run.path))

    def _take_run(self, caller: Caller) -> None:
        request: Run = caller.request
        for name, value in request["env"].items():
            SECRETS.add_variable(name, value)
        if request["step"] is None or request["spreads"]:
            key = f"{request['caller']} {self._now()}"
        else:
            call = request["step"], *request["words"][: 1 + (request["words"][0] == "-m")]
            self._calls[(*call, request["task"])] += 1
            key = repr((*call, self._calls[(*call, request["task"])]))
        command = self._command(key)
        command.callers[request["task"]] = caller
        if decision := request["decision"]:
            host = (
                self._start["host"]
                if self._layout.node == 0
                else self._given.get("SLURMD_NODENAME", "") + self._spec.host_suffix
            )
            port = self._ports.enter_context(rank_variables.reserve_port()) if request["each"] or request["step"] else 0
            decision |= {"host": host or self._start["host"], "port": port or self._start["port"]}
            spread = self._for_other_nodes(request) if request["spreads"] else None
            if request["tasks"] > 1 and not decision["is_skipped"]:
                command.decision = decision  # it holds once all of this node's tasks have come
            else:
                self._peers.tell_all(what="decided", key=key, decision=decision, request=spread)

    def _command(self, key: str) -> _Command:
        return self._commands.setdefault(key, _Command(key, self._now()))

    def _take_word(self, word: dict[str, Any]) -> None:
        match word["what"]:
            case "warm":
                self._warm_up(self._from_first_node(word["request"]))
            case "decided":
                command = self._command(word["key"])
                command.decision, command.since = word["decision"], -1
                if word["request"] and not command.callers:
                    command.request = self._from_first_node(word["request"])
            case "began":
                self._command(word["key"]).nodes_at_work.add(word["node"])
            case "ended":
                self._command(word["key"]).nodes_at_work.discard(word["node"])
            case "over":
                self.shared_state.records[0].ending = Ending.FINISHED
                self._be_over()

    def _dismiss(self, caller: Caller) -> None:
        """The caller has been signalled, or is gone."""
        command = next((each for each in self._commands.values() if caller in each.callers.values()), None)
        self._pass_on_signal()
        if command is None or caller.is_answered or self._over_at is not None:
            return
        if command.trains or (command.layout and not command.is_one_process and caller.request.get("step")):
            self._report(Status(kind="signalled"))
            self.ask_to_stop()
            return
        command.is_dismissed = True
        for each in command.callers.values() if command.layout is None else ():
            each.answer(Result(status=-signal.SIGTERM))
        for rank in (rank for rank in command.ranks if rank.running):
            self._kill(rank)

    def _kill(self, rank: Process) -> None:
        rank.blameless = True
        with ignoring(psutil.Error):
            for each in (*(top := psutil.Process(rank.pid)).children(recursive=True), top):
                with ignoring(psutil.Error):
                    each.kill()

    # Starting a command's ranks.

    def _start_when_ready(self, command: _Command) -> None:
        first = command.callers.get(0)
        request = command.request or (first.request if first else None)
        is_complete = request is not None and (command.request or len(command.callers) == request["tasks"])
        if request and command.since >= 0 and (is_complete or self._is_alone(command)) and command.decision:
            decision = command.decision | {"is_left_alone": not is_complete}
            self._peers.tell_all(what="decided", key=command.key, decision=decision, request=None)
        if command.decision is None and command.callers and self._now() - command.since > FIRST_TASK_SECONDS:
            command.decision, command.since = Decision(is_skipped=False, is_left_alone=True), -1
        if command.decision is None or command.since >= 0:
            return
        if command.decision["is_skipped"] or command.decision.get("is_left_alone"):
            self._has_finished_one |= command.decision["is_skipped"]
            for caller in command.callers.values():
                caller.answer(Result(status=0, is_left_alone=not command.decision["is_skipped"]))
            if request and (starter := self._warm.pop(request["caller"], None)):
                starter.dismiss()
        elif request and is_complete and not command.is_dismissed:
            command.request = request
            self._start_ranks(command, request, command.decision)

    def _is_alone(self, command: _Command) -> bool:
        """As in `if [ $SLURM_PROCID = 0 ]; then python prepare.py; fi`."""
        step = command.callers[0].request["step"]
        waiting = (each for other in self._commands.values() if other is not command for each in other.callers.values())
        others_are_ahead = any(
            each.request.get("step") == step and not each.is_answered and each.request["task"]
            for each in waiting
            if 0 not in self._callers_with(each)
        )
        return len(command.callers) == 1 and (others_are_ahead or self._now() - command.since > TASKS_SECONDS)

    def _callers_with(self, caller: Caller) -> dict[int, Caller]:
        return next(each.callers for each in self._commands.values() if caller in each.callers.values())

    def _prepare(self, command: _Command, layout: Layout) -> None:
        command.layout, command.state = layout, SharedState.create(layout.ranks_per_node)
        memory = self._memory(layout.ranks_per_node)
        command.config = dataclasses.replace(
            self._config,
            shared_state=command.state.descriptor,
            memory_slots=memory.descriptors,
            memory_ran_out=memory.ran_out,
        )
        self._states.append(command.state)
        self._tick()

    def _new_rank(
        self, command: _Command, local_rank: int, own: CommandConfig, caller: Caller | None
    ) -> tuple[Process, RankConfig, list[int]]:
        """Also return the ends of its pipes, for stdout and stderr."""
        assert command.layout and command.state and command.config and command.decision
        config = self._config_of(command.config, command.layout, local_rank)
        rank = self._new_process(config, command.state.records[local_rank])
        files = caller.files if caller else {}
        is_one_stream = not caller or (1 in files and 2 in files and os.path.sameopenfile(files[1], files[2]))
        is_in_our_log = is_one_stream or (1 in files and os.fstat(files[1]).st_ino == self._job["log"])
        path = command.decision.get("output_copy") if config.number == 0 else None
        copy = LogWriter(Path(path), self._appender) if path else None

        def take(number: int, chunk: bytes) -> None:
            # What a plain process prints into a pipe may be data, or a token.
            is_a_training = command.trains or not command.is_one_process
            if number == 2 or is_in_our_log or is_a_training:
                rank.take(chunk)
            if number == 1 and copy and is_a_training:
                copy.feed(chunk)
            if caller:
                caller.write(number, chunk)

        writers = []
        for number in (1,) if is_one_stream else (1, 2):
            reader, writer = os.pipe()
            self._outputs[reader] = lambda chunk, number=number: take(number, chunk)  # type: ignore[misc]
            writers.append(writer)
        return rank, dataclasses.replace(config, command=own), [writers[0], writers[-1]]

    def _start_ranks(self, command: _Command, first: Run, decision: Decision) -> None:
        spec, count = self._spec, first["each"] or first["tasks"]
        node = self._layout.node if first["node"] is None else first["node"]
        if spec.device != "cpu" and 0 < spec.gpus < (first["each"] or 0) and rank_variables.gpu_kind():
            detail = f"its launcher asks for {count} processes on a node with {spec.gpus} GPU(s); give --gpus {count}"
            return self._fail(FaultKind.LAUNCH, detail)
        self._prepare(command, layout := Layout(node, first["nodes"], count, self._layout.emulated))
        if layout.nodes > 1:
            self._peers.tell_all(what="began", key=command.key, node=self._layout.node)
        meeting: Any = {**self._start, "host": decision["host"], "port": decision["port"]}
        shared = {
            name: text
            for name, text in rank_variables.torchrun_variables(self._run, spec, layout, meeting).items()
            if name != "PWD"
        }
        callers = [command.callers.get(0 if first["each"] else number) for number in range(count)]
        asked: list[Run] = [caller.request if caller else first for caller in callers]
        is_of_srun = "SLURM_STEP_ID" in first["env"]
        devices = environments.devices_of_tasks(
            [each["env"] for each in asked[: 1 if first["each"] else count]], self._given
        )
        ranks, messages, writers = [], [], set()
        for local_rank, (caller, request) in enumerate(zip(callers, asked, strict=True)):
            variables = shared | rank_variables.of_rank(dataclasses.replace(layout, emulated=True), local_rank)
            env, words = environments.of_rank(request, layout, local_rank, variables)
            env |= devices[local_rank % len(devices)] if is_of_srun else {}
            own = CommandConfig(
                number=decision["number"], part=0, words=words, withheld={} if first["each"] else variables
            )
            rank, config, pipes = self._new_rank(command, local_rank, own, caller)
            files = {**(caller.files if caller else {}), 1: pipes[0], 2: pipes[1]}
            env = environments.for_interpreter(env, request["cwd"], self._code, spec)
            message = {**request, "env": env, "files": files, "config": config.to_json()}
            ranks.append(rank)
            messages.append((message, list({*files.values(), *config.descriptors})))
            writers.update(pipes)
        preload = environments.to_preload(first, self._code, spec)
        base = environments.for_interpreter(first["env"], first["cwd"], self._code, spec)
        if (starter := self._warm.pop(first["caller"], None)) and not (preload and starter.fits(first["python"], base)):
            starter.dismiss()
            starter = None

        def start(starter: Starter | None) -> None:
            pids = None
            with ignoring(OSError):
                starter = starter or Starter(first["python"], base, preload if count > 1 else [], str(self._run.path))
                pids = starter.start(messages)
            for writer in writers:
                os.close(writer)
            self._inbox.put(self._started, command, ranks, pids)

        return in_thread(start, starter)

    def _started(self, command: _Command, ranks: list[Process], pids: list[int] | None) -> None:
        if pids is None or len(pids) != len(ranks):
            assert command.request
            detail = f"{command.request['python'][0]} could not start its ranks (see the job's log)"
            return self._fail(FaultKind.KILLED, detail)
        for rank, pid in zip(ranks, pids, strict=True):
            rank.pid = pid
            if command.is_dismissed or self._over_at is not None:
                self._kill(rank)
        command.ranks += ranks
        self._processes += ranks
        return None

    def _take_spawn(self, caller: Caller) -> None:
        request, command = caller.request, self._command(caller.request["key"])
        outer, parent = next(
            (each, rank) for each in self._commands.values() for rank in each.ranks if rank.pid == request["parent"]
        )
        assert outer.layout
        command.callers[0], command.parent, command.decision, command.request = (
            caller,
            parent,
            outer.decision,
            outer.request,
        )
        self._prepare(command, dataclasses.replace(outer.layout, ranks_per_node=request["count"]))

    def _attach(self, caller: Caller) -> None:
        command = self._commands[caller.request["key"]]
        outer = next(each for each in self._commands.values() if command.parent in each.ranks)
        assert command.decision and command.request and command.layout
        index, part = caller.request["index"], command.callers[0].request["part"]
        meeting: Any = {**self._start, "host": command.decision["host"], "port": command.decision["port"]}
        variables = rank_variables.torchrun_variables(self._run, self._spec, command.layout, meeting)
        variables |= rank_variables.of_rank(dataclasses.replace(command.layout, emulated=True), index)
        own = CommandConfig(
            number=command.decision["number"], part=part, words=command.request["words"], withheld=variables
        )
        rank, config, pipes = self._new_rank(command, index, own, outer.callers.get(0))
        rank.pid = caller.pid
        caller.answer({"config": config.to_json(), "outputs": pipes}, [*{*pipes}, *config.descriptors], list({*pipes}))
        command.ranks.append(rank)
        self._processes.append(rank)

    # Watching them.

    def poll(self) -> bool:
        self._inbox.run_all()
        super().poll()
        for command in list(self._commands.values()):
            if command.layout is None and self._over_at is None:
                self._start_when_ready(command)
            elif command.is_over_here:
                self._end_command(command)
        if self._over_at is None:
            self._watch_shell()
        if self._over_at is None:
            return True
        if not any(self._may_be_saving(command, rank) for command in self._commands.values() for rank in command.ranks):
            for rank in self._running():
                rank.blameless = True
                self._end(rank, rank.record)
                rank.kill_at = min(rank.kill_at, self._now() + FLUSH_SECONDS)
        return bool(self._running())

    def _exit_statuses(self) -> dict[int, int]:
        statuses = super()._exit_statuses()
        for command in (each for each in self._commands.values() if each.parent):
            for rank in (rank for rank in command.ranks if rank.running and rank.pid not in statuses):
                if (status := processes.status_of_grandchild(rank.pid)) is not None:
                    statuses[rank.pid] = status
        return statuses

    def _may_be_saving(self, command: _Command, rank: Process) -> bool:
        """Nothing else is worth waiting for, as the shell will not go on."""
        assert self._over_at is not None
        if not rank.running or self.shared_state.records[0].ending == Ending.FINISHED:
            return False
        is_waiting = any(caller.pid == rank.pid for each in self._commands.values() for caller in each.callers.values())
        is_new = self._now() < self._over_at + FLUSH_SECONDS and not rank.record.signalled
        return not is_waiting and (
            command.trains or not command.is_one_process or rank.record.script_was_told or is_new
        )

    def _blame(self, process: Process, fault: FaultKind, code: str | None, detail: str, when: float) -> None:
        command = next(each for each in self._commands.values() if process in each.ranks)
        if process.blameless:
            return
        is_the_shells = command.is_one_process and not command.trains and code in (None, ErrorCode.TRANSIENT)
        if is_the_shells and fault is FaultKind.ERROR:
            process.blameless, command.error = True, detail
        else:
            self._kill_shell()
            super()._blame(process, fault, code, detail, when)

    def _end_command(self, command: _Command) -> None:
        assert command.state and command.layout
        if self._layout.node in command.nodes_at_work:
            if not self._are_finished(command.state.records):
                return
            self._peers.tell_all(what="ended", key=command.key, node=self._layout.node)
        if command.nodes_at_work:
            return
        records, own = command.state.records, self.shared_state.records[0]
        if self._are_finished(records):
            result = Result(status=0, is_not_saved=any(record.not_saved for record in records))
        elif command.error or command.is_dismissed:
            status = -signal.SIGTERM if command.is_dismissed else command.ranks[0].status or 1
            result = Result(status=status, error=command.error or ("" if command.is_one_process else "was ended"))
        else:
            return
        for _ in range(100):  # a process that it has left behind may go on writing
            if not self.copy_output(timeout=0):
                break
        own.step, own.trained = (
            max(own.step, *(each.step for each in records)),
            own.trained or any(each.trained for each in records),
        )
        own.not_saved = own.not_saved or next((each.not_saved for each in records if each.not_saved), b"")
        if command.parent:
            command.parent.record.progress_at = self._now()
        self._has_finished_one |= command.trains
        for rank in command.ranks:
            rank.close()
            self._processes.remove(rank)
        self._states.remove(command.state)
        command.state.close()
        del self._commands[command.key]
        if command.trains and not any(each.trains and each.ranks for each in self._commands.values()):
            self._memory(command.layout.ranks_per_node).release()
        for caller in command.callers.values():
            caller.answer(result)

    def _watch_shell(self) -> None:
        if self._shell is None:
            return None
        if self._shell.pid in self._statuses:
            self._shell_status, self._shell.pid, self._shell_ended_at = (
                self._statuses.pop(self._shell.pid),
                None,
                self._now(),
            )
            self._pass_on_signal()
        if not self._has_heard and self._now() > self._began + FIRST_PYTHON_SECONDS:
            self._has_heard = True
            in_thread(self._say_if_never_fired)
        if self._shell_ended_at is None or self._over_at is not None or self._has_background_work():
            return None
        if self._shell_status < 0:
            return self._fail(
                FaultKind.KILLED, f"{self._shell.name} was killed by {signal.Signals(-self._shell_status).name}"
            )
        record = record_of(self._job)
        if problem := verdict.why_unfinished(self._run, record, self.attempt, self._shell.name, self._shell_status):
            return self._fail(FaultKind.ERROR, problem)
        return self._peers.tell_all(what="over")

    def _has_background_work(self) -> bool:
        """As after `nohup python train.py &`. Once a training has finished, anything else is taken for its helper."""
        assert self._shell_ended_at is not None
        if self._shell_status:
            return False
        if any(each.layout and (each.trains or not each.is_one_process) for each in self._commands.values()):
            return True
        others = [each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE]
        if self._listener.connections:
            # A caller that has its answer is recording it.
            return not self._has_finished_one or not any(each.ranks for each in self._commands.values())
        return bool(others) and not self._has_finished_one and self._now() < self._shell_ended_at + BACKGROUND_SECONDS

    def _say_if_never_fired(self) -> None:
        record = record_of(self._job)
        if self._shell and not (record.rows("began") or record.rows("left_alone")):
            text = verdict.NEVER_FIRED.format(name=self._shell.name)
            EventWriter(self._run, "launcher", attempt=self.attempt).write(Notice, text=text, outside_fit=True)

    # Ending the attempt.

    def _be_over(self) -> None:
        self._over_at = self._over_at or self._now()

    def _kill_shell(self) -> None:
        self._be_over()
        if self._shell:
            self._shell.kill()

    def _fail(self, fault: FaultKind, detail: str) -> None:
        self._pass_on_signal()
        self._kill_shell()
        self._report(Fault(kind="fault", fault=fault, detail=detail, time=time.time()))

    def on_signal(self) -> None:
        if self._shell:
            self._shell.kill()

    def ask_to_stop(self) -> None:
        self._kill_shell()
        super().ask_to_stop()
        self.shared_state.records[0].signalled = True

    def abort(self, force: bool) -> None:
        self._kill_shell()
        super().abort(force)

    @property
    def all_finished(self) -> bool:
        return bool(self.shared_state.records[0].ending == Ending.FINISHED)

    @property
    def running_records(self) -> dict[int, RankRecord]:
        """Only a training can be said to hang. The shell may wait for anything, on any node."""
        watched = (each for each in self._commands.values() if each.trains or not each.is_one_process)
        parents = [each.parent for each in self._commands.values()]
        return {
            rank.pid: rank.record for each in watched for rank in each.ranks if rank.running and rank not in parents
        }

    def summary(self) -> RankSummary:
        return {**super().summary(), "waiting": [record.waiting - 1 for record in self.running_records.values()][:64]}

    def _wakers(self) -> list[int]:
        return [self._inbox.readable.fileno()]

    def _is_behind(self) -> bool:
        callers = (caller for command in self._commands.values() for caller in command.callers.values())
        return super()._is_behind() or any(caller.waiting_bytes > MOST_WAITING for caller in callers)

    def clean_up(self, still_busy: Callable[[], None]) -> None:
        """What the ranks said last is on its way through the shell's pipes, and a finished one is being recorded."""
        deadline = time.monotonic() + (0.5 if self._commands else 0)
        while self.copy_output(timeout=0.02) or time.monotonic() < deadline:
            self._inbox.run_all()
            if time.monotonic() > deadline + 1:
                break
        self._listener.close()
        for caller in (caller for command in self._commands.values() for caller in command.callers.values()):
            caller.answer(None)  # a step lasts for as long as we hold its tasks' output
        if self._shell:
            self._shell.end_steps()
        if not self._has_heard and not self._shell_status:
            self._say_if_never_fired()
        super().clean_up(still_busy)
        self._ports.close()
        self._inbox.close()

    def _close_logs(self) -> None:
        super()._close_logs()
        if self._shell:
            self._shell.close()
