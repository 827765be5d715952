"""Our patches to wandb, and the wandb runs that this rank has open."""

import atexit
import dataclasses
import functools
import inspect
import os
import threading
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode, HpcjobsError
from hpcjobs.libraries import versions
from hpcjobs.libraries.internals import mismatch, resolve
from hpcjobs.libraries.patching import around, assign
from hpcjobs.node.shared_state import Ending
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.event_types import FitCalled, WandbFinished, WandbStarted
from hpcjobs.runs.events import EventWriter, of_kind, read_events
from hpcjobs.runs.history import History
from hpcjobs.runs.wandb import records as wandb_records
from hpcjobs.runs.wandb.segments import Segment, segments
from hpcjobs.training.integrations.wandb.artifacts import Artifacts
from hpcjobs.training.integrations.wandb.naming import Naming
from hpcjobs.training.integrations.wandb.network import Network
from hpcjobs.training.integrations.wandb.rows import Row, Rows, Stage, plain_part
from hpcjobs.training.rank.rank import Rank

LEAVE_SECONDS = 1.5
Call = Callable[..., Any]


@dataclasses.dataclass
class _Open:
    run: Any
    segment: Segment
    number: int
    rows: Rows | None = None


@functools.cache
def tracking(rank: Rank) -> "Tracking":
    return Tracking(rank)


class Tracking:
    """Makes each `wandb.init` of a later attempt continue the earlier one's run, without repeating rows."""

    def __init__(self, rank: Rank) -> None:
        self.stage = Stage()
        self._rank = rank
        self._events = EventWriter(rank.state, f"wandb{rank.number}", attempt=rank.config.attempt)
        self._open: dict[int, _Open] = {}  # by the identity of wandb's object
        self._rows: dict[str, Rows] = {}
        self._artifacts: dict[str, Artifacts] = {}
        self._restored: dict[str, Any] = {}  # for wandb runs that the script has yet to open
        self._segments: list[Segment] = []
        self._naming: Naming | None = None
        self._repeats = self._closing = self._helper_died = False

    def install(self, wandb: ModuleType) -> None:
        if not hasattr(wandb, "init"):  # a folder of wandb's output, where wandb is not installed
            return
        if self._rank.config.rehearsal_pass:
            os.environ.update(WANDB_MODE="offline", WANDB_DIR=str(files.make_folder(self._rank.state.outputs)))
        if refusal := versions.refusal("wandb", wandb.__version__):

            @around(wandb, "init")
            def refuse(*args: Any, **kwargs: Any) -> None:
                raise HpcjobsError(refusal, code=ErrorCode.LIBRARY)

            return
        self._wandb, self._network = wandb, Network(self._rank, wandb)
        if problem := mismatch("wandb"):
            self._rank.notice(f"{problem} Until then, each attempt opens its own wandb run.")
            return
        run_class = resolve("wandb", "sdk.wandb_run.Run")
        interface = resolve("wandb", "sdk.interface.interface_sock.InterfaceSock")
        self._plain_log, plain_step = run_class._log, run_class.step.fget
        around(wandb, "init")(self._init)
        around(wandb, "login")(self._network.login)
        around(run_class, "_log")(self._log)
        around(run_class, "_log_artifact")(self._network.log_artifact)
        around(run_class, "_finish")(self._finish)
        around(interface, "_publish")(self._publish)
        assign(run_class, "step", property(lambda run: rows.step if (rows := self._rows_of(run)) else plain_step(run)))

    def _rows_of(self, run: Any) -> Rows | None:
        known = self._open.get(id(run))
        return known.rows if known and os.getpid() == self._rank.pid else None

    def _read_earlier_attempts(self) -> Naming:
        rank = self._rank
        events = read_events(rank.run)
        ours = events if rank.state == rank.run else read_events(rank.state)
        self._segments = [segment for segment in segments(ours) if segment.rank == rank.number]
        self._repeats = bool(of_kind(events, FitCalled))
        return Naming(rank, ours, History(events, [], 0).code_version)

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
        if any(segment.id == wandb_id for segment in self._segments):
            given.update(id=wandb_id, resume="allow", fork_from=None, resume_from=None)
        elif given.get("resume") not in (True, "auto") or asked:  # those find an id of their own
            given.update(id=wandb_id)
        run = self._network.init(init, {name: value for name, value in given.items() if value is not None})
        if not run.disabled and id(run) not in self._open:
            self._adopt(run, call)
        return run

    def _adopt(self, run: Any, call: dict[str, Any]) -> None:
        settings = run.settings
        segment = Segment(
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
        self._events.write(WandbStarted, **dataclasses.asdict(segment), **call)
        self._open[id(run)] = _Open(
            run, segment, call["number"], self._continue(run, segment) if segment.journalled else None
        )
        if segment.id not in self._artifacts and segment.offline:
            artifacts = Artifacts(segment.journal(self._rank.state).with_suffix(".artifacts"))
            for record in artifacts.lost_from([each for each in self._segments if each.id == segment.id]):
                run._interface._publish(record)
            self._artifacts[segment.id] = artifacts
        self._segments.append(segment)
        # Registered after wandb's own handler, so that it runs before.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)

    def _continue(self, run: Any, segment: Segment) -> Rows:
        on_server = self._steps_on_server(run) if run.resumed and not segment.offline else 0
        first = choose_once(self._rank.state, Choice.WANDB_FIRST_STEP, segment.id, value=on_server)
        if segment.id not in self._rows:
            rows = Rows(segment.journal(self._rank.state), self.stage, first_step=first, repeats=self._repeats)
            if segment.id in self._restored:
                rows.load_state_dict(self._restored.pop(segment.id))
            self._rows[segment.id] = rows

        rows, following = self._rows[segment.id], None
        first_new = rows.first_free_step

        def send(step: int, row: Row) -> None:
            nonlocal following
            # Given a step, wandb refuses a row that it has already. New rows go without one where they can,
            # so that those from the script's child processes displace none.
            self._plain_log(run, row, step=None if step == following and step > first_new else step, commit=True)
            following = step + 1

        earlier = [each for each in self._segments if each.id == segment.id]
        if segment.offline:
            rows.connect(send, max(first, _steps_on_disk(earlier)), {})
        else:
            rows.connect(send, on_server, _rows_on_disk(earlier, on_server))
        return rows

    def _steps_on_server(self, run: Any) -> int:
        try:
            api = self._wandb.Api({"base_url": run.settings.base_url}, api_key=run.settings.api_key)
            return int(api.run(run.path).lastHistoryStep) + 1
        except Exception:
            # `run.step` is 0 until something is logged. This comes second, as it leaves a blank row if nothing follows.
            self._plain_log(run, {}, commit=False)
            return int(run.step)

    def _log(self, log: Call, run: Any, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        rows = self._rows_of(run)
        if self.stage.is_muted:
            return
        if isinstance(data, Mapping):
            self._rank.log_metrics(data)
        # What is malformed is left for wandb to refuse.
        if rows is None or not isinstance(data, Mapping) or not all(isinstance(key, str) for key in data):
            log(run, data, step, commit)
        elif not rows.log(data, None if step is None else int(step), commit):
            self._wandb.termwarn("Data for a step that has gone by is ignored; steps must not decrease.", repeat=False)
        elif self._helper_died:
            lost = data.keys() - plain_part(dict(data)).keys()
            if media := sorted(key for key in lost if type(data[key]).__module__.startswith("wandb.")):
                self._rank.notice(f"wandb's helper process had ended, so the run lacks some of {', '.join(media)}.")

    def _publish(self, publish: Call, interface: Any, record: Any, *args: Any, **kwargs: Any) -> None:
        """Where Slurm signals every process, wandb's helper dies while we have yet to finish a step and save."""
        artifacts = self._artifacts.get(record.artifact.run_id) if record.HasField("artifact") else None
        if artifacts and os.getpid() == self._rank.pid and not artifacts.admit(record):
            return
        try:
            publish(interface, record, *args, **kwargs)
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
            if self.stage.name == "start" or not self._closing or self._rank.record.ending == Ending.FINISHED:
                known.rows.commit()
            known.rows.disconnect()
        try:
            finish(run, *args, **kwargs)
        except ConnectionError:
            self._helper_died = True
        uploaded = not (known.segment.offline or self._helper_died or getattr(run, "_finish_timed_out", False))
        fields: dict[str, Any] = {"rank": known.segment.rank, "number": known.number, "file": known.segment.file}
        self._events.write(WandbFinished, **fields, uploaded=uploaded, by_script=not self._closing)
        if not uploaded and not known.segment.offline and self._rank.record.ending in (Ending.NONE, Ending.FINISHED):
            self._rank.notice("wandb could not upload all of a run in time. `hpcjobs sync` uploads the rest.")

    def _at_exit(self) -> None:
        if os.getpid() != self._rank.pid:
            return
        if self._rank.record.ending != Ending.FINISHED:
            self.exit(preempted=self._rank.record.ending != Ending.FAILED)
            return
        self._closing = True
        for known in list(self._open.values()):
            with ignoring(Exception):
                known.run.finish()

    def exit(self, preempted: bool = True) -> None:
        """Whatever does not get out in time is in the journal."""

        def close(run: Any) -> None:
            with ignoring(Exception):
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

    def state_dict(self) -> dict[str, Any]:
        return self._restored | {wandb_id: rows.state_dict() for wandb_id, rows in self._rows.items()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for wandb_id, state in states.items():
            if wandb_id in self._rows:
                self._rows[wandb_id].load_state_dict(state)
            else:
                self._restored[wandb_id] = state


def _steps_on_disk(earlier: list[Segment]) -> int:
    for segment in reversed(earlier):
        steps = [
            step
            for record, _ in wandb_records.read(segment.path)
            if (step := wandb_records.step_of(record)) is not None
        ]
        if steps:
            return max(steps) + 1
    return 0


def _rows_on_disk(earlier: list[Segment], since: int) -> dict[int, Row]:
    """Unlike the journal's, these rows have their histograms and name their media files."""
    rows: dict[int, Row] = {}
    for segment in reversed(earlier):
        reached_back = False
        for record, _ in wandb_records.read(segment.path):
            if (step := wandb_records.step_of(record)) is not None:
                reached_back = reached_back or step <= since
                if step >= since:
                    rows[step] = wandb_records.row_of(record)
        if reached_back:
            break
    return rows
