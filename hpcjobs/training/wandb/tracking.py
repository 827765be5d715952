"""Every place where we step into wandb, and the wandb runs that this rank has open."""

import atexit
import contextlib
import dataclasses
import functools
import importlib
import inspect
import operator
import os
import threading
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from hpcjobs import versions
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs import wandb_files
from hpcjobs.runs.events import EventWriter, read_events
from hpcjobs.runs.wandb_runs import Part, parts
from hpcjobs.training.board import Ending
from hpcjobs.training.patching import around
from hpcjobs.training.rank import Rank
from hpcjobs.training.wandb.naming import Naming
from hpcjobs.training.wandb.network import Network
from hpcjobs.training.wandb.rows import Row, Rows, Stage

LEAVE_SECONDS = 1.5
Call = Callable[..., Any]


@dataclasses.dataclass
class _Open:
    run: Any
    part: Part
    number: int | str
    rows: Rows | None = None


@functools.cache
def tracking(rank: Rank) -> "Tracking":
    return Tracking(rank)


class Tracking:
    def __init__(self, rank: Rank) -> None:
        self.stage = Stage()
        self._rank = rank
        self._events = EventWriter(rank.state, f"wandb{rank.number}", attempt=rank.assignment.attempt)
        self._open: dict[int, _Open] = {}  # by the identity of wandb's object
        self._rows: dict[str, Rows] = {}
        self._restored: dict[str, Any] = {}  # for wandb runs that the script has yet to open
        self._parts: list[Part] = []
        self._naming: Naming | None = None
        self._repeats = self._closing = self._helper_died = False

    def install(self, wandb: ModuleType) -> None:
        if not hasattr(wandb, "init"):  # a folder of wandb's output, where wandb is not installed
            return
        if refusal := versions.refusal("wandb", wandb.__version__):

            @around(wandb, "init")
            def refuse(*args: Any, **kwargs: Any) -> None:
                raise HpcjobsError(refusal)

            return
        self._wandb, self._network = wandb, Network(self._rank, wandb)
        try:
            run_class = wandb.sdk.wandb_run.Run
            interface = importlib.import_module("wandb.sdk.interface.interface_sock").InterfaceSock
            self._plain_log, plain_step, *_ = operator.attrgetter("_log", "step.fget", "_log_artifact", "_finish")(
                run_class
            )
        except (AttributeError, ImportError):
            self._rank.notice(
                f"hpcjobs does not know wandb {wandb.__version__}, so each attempt opens its own wandb run."
            )
            return
        around(wandb, "init")(self._init)
        around(wandb, "login")(self._network.login)
        around(run_class, "_log")(self._log)
        around(run_class, "_log_artifact")(self._network.log_artifact)
        around(run_class, "_finish")(self._finish)
        around(interface, "_publish")(self._publish)
        run_class.step = property(lambda run: rows.step if (rows := self._rows_of(run)) else plain_step(run))

    def _rows_of(self, run: Any) -> Rows | None:
        known = self._open.get(id(run))
        return known.rows if known and os.getpid() == self._rank.pid else None

    def _read_earlier_attempts(self) -> Naming:
        rank = self._rank
        events = read_events(rank.run)
        ours = events if rank.state == rank.run else read_events(rank.state)
        self._parts = [part for part in parts(ours) if part.rank == rank.number]
        self._repeats = any(event["event"] == "fit_called" for event in events)
        return Naming(rank, ours, sum(event["current_code"] for event in events if event["event"] == "resumed"))

    def _init(self, init: Call, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != self._rank.pid:
            return init(*args, **kwargs)
        given = dict(inspect.signature(init).bind(*args, **kwargs).arguments)
        self._naming = self._naming or self._read_earlier_attempts()
        settings = given.get("settings")
        asked = given.get("id") or (
            settings.get("run_id") if isinstance(settings, dict) else getattr(settings, "run_id", None)
        )
        asked = asked or os.environ.get("WANDB_RUN_ID") or str(given.get("resume_from") or "").partition("?")[0]
        wandb_id, call = self._naming.name(asked or None, os.urandom(4).hex())
        if any(part.id == wandb_id for part in self._parts):
            given.update(id=wandb_id, resume="allow", fork_from=None, resume_from=None)
        elif given.get("resume") not in (True, "auto") or asked:  # those find an id of their own
            given.update(id=wandb_id)
        run = self._network.init(init, {name: value for name, value in given.items() if value is not None})
        if not run.disabled and id(run) not in self._open:
            self._adopt(run, call)
        return run

    def _adopt(self, run: Any, call: dict[str, int | str]) -> None:
        settings = run.settings
        part = Part(
            id=run.id,
            file=os.path.abspath(settings.sync_file),
            offline=run.offline,
            rank=self._rank.number,
            project=settings.project or "",
            entity=settings.entity or "",
            name=settings.run_name or "",
            base_url=settings.base_url,
            journalled=not (getattr(settings, "_shared", False) or self._wandb.patched["tensorboard"]),
        )
        self._events.write("wandb_started", **dataclasses.asdict(part), **call)
        self._open[id(run)] = _Open(run, part, call["number"], self._continue(run, part) if part.journalled else None)
        self._parts.append(part)
        # Registered after wandb's own handler, so that it runs before.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)

    def _continue(self, run: Any, part: Part) -> Rows:
        on_server = self._steps_on_server(run) if run.resumed and not part.offline else 0
        first = self._rank.state.settle(f"first step of wandb run {part.id}", on_server)
        if part.id not in self._rows:
            rows = Rows(part.journal(self._rank.state), self.stage, first_step=first, repeats=self._repeats)
            if part.id in self._restored:
                rows.restore(self._restored.pop(part.id))
            self._rows[part.id] = rows

        rows, following = self._rows[part.id], None
        first_new = rows.first_free_step

        def send(step: int, row: Row) -> None:
            nonlocal following
            # Given a step, wandb refuses a row that it has already. New rows go without one where they can,
            # so that those from the script's child processes displace none.
            self._plain_log(run, row, step=None if step == following and step > first_new else step, commit=True)
            following = step + 1

        earlier = [each for each in self._parts if each.id == part.id]
        if part.offline:
            rows.connect(send, max(first, _steps_on_disk(earlier)), {})
        else:
            rows.connect(send, on_server, _rows_on_disk(earlier, on_server))
        return rows

    def _steps_on_server(self, run: Any) -> int:
        try:
            return int(run._public_api().run(run.path).lastHistoryStep) + 1
        except Exception:
            # `run.step` is 0 until something is logged. This comes second, as it leaves a blank row if nothing follows.
            self._plain_log(run, {}, commit=False)
            return int(run.step)

    def _log(self, log: Call, run: Any, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        rows = self._rows_of(run)
        # What is malformed is left for wandb to refuse.
        if rows is None or not isinstance(data, Mapping) or not all(isinstance(key, str) for key in data):
            log(run, data, step, commit)
        elif not rows.log(data, None if step is None else int(step), commit):
            self._wandb.termwarn("Data for a step that has gone by is ignored; steps must not decrease.", repeat=False)

    def _publish(self, publish: Call, *args: Any, **kwargs: Any) -> None:
        """Where Slurm signals every process, wandb's helper dies while we have yet to finish a step and save."""
        try:
            publish(*args, **kwargs)
        except ConnectionError:
            if not self._helper_died:
                self._helper_died = True  # first, as wandb publishes what we print
                if not self._rank.asked_to_stop:
                    self._rank.notice("wandb's helper process died. `hpcjobs sync` uploads the numbers logged since.")

    def _finish(self, finish: Call, run: Any, *args: Any, **kwargs: Any) -> None:
        known = self._open.pop(id(run), None) if os.getpid() == self._rank.pid else None
        if known is None:
            finish(run, *args, **kwargs)
            return
        if known.rows:
            # After a stop or an error, the next attempt completes the open row.
            if self.stage.name == "start" or not self._closing or self._rank.slot.ending == Ending.FINISHED:
                known.rows.commit()
            known.rows.disconnect()
        try:
            finish(run, *args, **kwargs)
        except ConnectionError:
            self._helper_died = True
        uploaded = not (known.part.offline or self._helper_died or getattr(run, "_finish_timed_out", False))
        fields = {"rank": known.part.rank, "number": known.number, "file": known.part.file}
        self._events.write("wandb_finished", **fields, uploaded=uploaded, by_script=not self._closing)
        if not uploaded and not known.part.offline and self._rank.slot.ending in (Ending.NONE, Ending.FINISHED):
            self._rank.notice("wandb could not upload all of a run in time. `hpcjobs sync` uploads the rest.")

    def _at_exit(self) -> None:
        if os.getpid() != self._rank.pid:
            return
        if self._rank.slot.ending != Ending.FINISHED:
            self.leave(preempted=self._rank.slot.ending not in (Ending.FAILED, Ending.TRANSIENT))
            return
        self._closing = True
        for known in list(self._open.values()):
            with contextlib.suppress(Exception):
                known.run.finish()

    def leave(self, preempted: bool = True) -> None:
        """Whatever does not get out in time is in the journal."""

        def close(run: Any) -> None:
            with contextlib.suppress(Exception):
                if preempted:
                    run.mark_preempting()
                run.finish(exit_code=1)

        self._closing, deadline = True, time.monotonic() + LEAVE_SECONDS
        for known in list(self._open.values()):
            thread = threading.Thread(target=close, args=[known.run], daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts no thread once it is shutting down
                close(known.run)
            else:
                thread.join(max(deadline - time.monotonic(), 0))

    def was_finished(self, wandb_id: str) -> bool:
        """Return whether the script itself finished this wandb run, in an earlier attempt."""
        return self._naming is not None and wandb_id in self._naming.finished_ids

    def capture(self) -> dict[str, Any]:
        return self._restored | {wandb_id: rows.capture() for wandb_id, rows in self._rows.items()}

    def restore(self, states: dict[str, Any]) -> None:
        for wandb_id, state in states.items():
            if wandb_id in self._rows:
                self._rows[wandb_id].restore(state)
            else:
                self._restored[wandb_id] = state


def _steps_on_disk(earlier: list[Part]) -> int:
    for part in reversed(earlier):
        steps = [step for record, _ in wandb_files.read(part.path) if (step := wandb_files.step_of(record)) is not None]
        if steps:
            return max(steps) + 1
    return 0


def _rows_on_disk(earlier: list[Part], since: int) -> dict[int, Row]:
    """Unlike the journal's, these rows have their histograms and name their media files."""
    rows: dict[int, Row] = {}
    for part in reversed(earlier):
        reached_back = False
        for record, _ in wandb_files.read(part.path):
            if (step := wandb_files.step_of(record)) is not None:
                reached_back = reached_back or step <= since
                if step >= since:
                    rows[step] = wandb_files.row_of(record)
        if reached_back:
            break
    return rows
