"""Run the user's `on_end` command, once for each time that a run ends."""

import os
import subprocess
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import State
from hpcjobs.spec import expansion

TIMEOUT_SECONDS = 60


def _is_ours_to_run(run: RunFolder, generation: int, is_supervisor: bool) -> bool:
    try:
        return files.claim(run.notified(generation), {})
    except OSError:
        return is_supervisor  # a full disk is just what the user wants to hear of


def notify(run: RunFolder, generation: int, state: State, reason: str, wait: bool) -> None:
    """Whatever goes wrong with it, the run has ended as it has."""
    with ignoring(HpcjobsError, OSError):
        spec = run.read_spec()
        if not spec.on_end or spec.rehearsal or not _is_ours_to_run(run, generation, is_supervisor=wait):
            return
        told = {
            "RUN_ID": run.id,
            "RUN_NAME": spec.name,
            "RUN_DIR": str(run.path),
            "STATE": state.value,
            "REASON": reason,
        }
        path = Path(os.devnull)
        with ignoring(OSError):
            files.append_text(run.logs / "on-end.log", "")
            path = run.logs / "on-end.log"
        with path.open("a") as log:
            env = os.environ | {f"HPCJOBS_{name}": text for name, text in told.items()}
            try:
                process = subprocess.Popen(
                    [expansion.in_the_job(word, env) for word in spec.on_end],
                    cwd=spec.workdir,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                if wait:
                    process.wait(TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
            except (HpcjobsError, OSError) as error:
                print(f"hpcjobs: cannot run {spec.on_end[0]}: {getattr(error, 'strerror', error)}", file=log)
