"""The script of a submitit job's ranks: load the pickled function, call it, and store what it returns."""

import itertools
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from submitit.core.utils import DelayedSubmission, JobPaths, cloudpickle_dump
from submitit.helpers import TorchDistributedEnvironment

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.libraries.internals import require
from hpcjobs.libraries.patching import around
from hpcjobs.runs.snapshot import CodeSnapshot
from hpcjobs.training.rank.rank import STOP_SIGNALS, Rank


def store(value: Any, path: Path) -> None:
    """submitit's own way leaves a moment with no file, and fails on what a killed attempt left."""
    with files.replacing(path) as temporary:
        cloudpickle_dump(value, temporary)
        files.flush_to_disk(temporary)


def checkpoint_when_warned(rank: Rank, submission: DelayedSubmission, path: Path) -> None:
    calls = itertools.count()

    def stop(*_: object) -> None:
        if os.getpid() != rank.pid or next(calls):
            return
        rank.handle_signal()
        if rank.number == 0:  # as in submitit. The others must not leave first, and take it with them
            rank.record.saving = True
            if (next_submission := submission._checkpoint_function()) is not None:
                store(next_submission, path)
                files.write_text(rank.state.checkpoints / "submitit", str(path))
            rank.exit()

    rank.record.stop_aware = hasattr(submission.function, "checkpoint")
    rank.steers_itself = "it has a `checkpoint` method for submitit" if rank.record.stop_aware else None
    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    if rank.record.signalled:
        rank.exit()


def keep_our_rendezvous() -> None:
    """submitit refuses to export torchrun's variables where they are set already, as they are here."""

    @around(TorchDistributedEnvironment, "export")
    def export_again(
        export: Callable[..., Any], environment: Any, set_cuda_visible_devices: bool = True, *_: Any, **__: Any
    ) -> Any:
        environment.master_addr = os.environ["MASTER_ADDR"]  # it may name a faster network
        return export(environment, set_cuda_visible_devices, overwrite=True)


def main(folder: str, *import_paths: str) -> None:
    require("submitit")
    rank = Rank.current
    assert rank is not None
    sys.path[:] = dict.fromkeys([*map(CodeSnapshot(rank.run, rank.spec).import_path, import_paths), *sys.path[1:]])
    os.environ.update(SUBMITIT_EXECUTOR="hpcjobs", SUBMITIT_FOLDER=folder, SUBMITIT_HPCJOBS_ID=rank.run.id)
    paths = JobPaths(folder, rank.run.id, rank.number)
    for log in (paths.stdout, paths.stderr):
        with ignoring(OSError):
            files.link(log, rank.run.rank_log(rank.config.attempt, rank.number))
    paths.result_pickle.unlink(missing_ok=True)
    keep_our_rendezvous()
    try:
        submission = DelayedSubmission.load(paths.submitted_pickle)
        checkpoint_when_warned(rank, submission, paths.submitted_pickle)
        result = submission.result()
        for number in STOP_SIGNALS:
            signal.signal(number, rank.handle_signal)
        store(("success", result), paths.result_pickle)
    except Exception:
        store(("error", traceback.format_exc()), paths.result_pickle)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
