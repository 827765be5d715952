"""The node's memory checkpoints, as their owner sees them. Ranks write and read them; they outlive the ranks."""

import functools
import sys
import threading
import time
from collections.abc import Callable

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.node.cgroups import available_bytes
from hpcjobs.node.memory_slots import Label, Slot, write_archives
from hpcjobs.node.protocol import FaultKind, Report
from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.checkpointing.publishing import drop_older, publish
from hpcjobs.runs.event_types import CheckpointSaved
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.ownership import check_owner, newest_attempt_of

# Slots that take less of the node's memory than this are not why it ran out.
NEGLIGIBLE_SHARE = 0.01


class NodeMemory:
    def __init__(self, run: RunFolder, ranks: int, still_busy: Callable[[], None]) -> None:
        self._run, self._still_busy = run, still_busy
        self._slots = [Slot.create(ranks) for _ in range(2)]
        self.ran_out = False  # from then on, ranks keep nothing here

    @property
    def descriptors(self) -> list[list[int]]:
        return [slot.descriptors for slot in self._slots]

    def has_checkpoint_of(self, attempt: int) -> bool:
        return any(label and label.attempt == attempt for label in (slot.buffers[0].label for slot in self._slots))

    def judge(self, report: Report) -> Report:
        """If memory ran out while we held much of it, that proves nothing about the script."""
        if report["kind"] != "fault" or report["fault"] != FaultKind.MEMORY:
            return report
        if self.ran_out or sum(slot.size for slot in self._slots) < NEGLIGIBLE_SHARE * available_bytes():
            return report
        self.ran_out = True
        return {**report, "fault": FaultKind.KILLED, "detail": f"{report['detail']}, beside memory checkpoints"}

    def release(self) -> None:
        """Write the newest checkpoint to the disk, unless that has a newer one, and free the memory."""
        if whole := [(label, slot) for slot in self._slots if (label := slot.whole)]:
            writer = threading.Thread(target=self._write, args=max(whole, key=lambda pair: pair[0]), daemon=True)
            writer.start()
            while writer.is_alive():
                self._still_busy()
                writer.join(0.1)
        for buffer in (buffer for slot in self._slots for buffer in slot.buffers):
            buffer.free()

    def _write(self, label: Label, slot: Slot) -> None:
        run, checkpoint, began = self._run, label.checkpoint, time.monotonic()
        temporary = files.temporary_beside(path := checkpoint.path(run))
        try:
            # Our own supervisor may have claimed the next attempt, and not begun it.
            check = functools.partial(check_owner, run, newest_attempt_of(run, label.attempt))
            check()
            if any(other >= checkpoint for other in list_checkpoints(run)):
                return
            # Each node has the same copy.
            if not files.claim(run.attempt(label.attempt) / path.stem, {}):
                return
            files.make_folder(run.checkpoints)
            write_archives(temporary, [slot.records()])
            publish(run, checkpoint, temporary, check)
            EventWriter(run, "launcher", attempt=label.attempt).write(
                CheckpointSaved,
                **vars(checkpoint),
                name=path.name,
                seconds=time.monotonic() - began,
                stall_seconds=0,
                from_memory=True,
            )
            drop_older(run, checkpoint, run.read_spec().keep_checkpoints, check)
        except Exception as error:
            with ignoring(OSError):
                files.remove(temporary)
                print(f"hpcjobs: the memory checkpoint of step {label.step} was not written: {error}", file=sys.stderr)
