"""Run a one-rank script's attempts as real processes, but with no supervisor, and forked with Lightning imported.

An attempt takes a fraction of a second, so a test can afford hundreds.
"""

import contextlib
import dataclasses
import functools
import json
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from hpcjobs import files
from hpcjobs.control.plan import plan
from hpcjobs.control.rerun import plan_rerun
from hpcjobs.node.rank_config import RankConfig
from hpcjobs.node.shared_state import Ending, SharedState, anonymous_file
from hpcjobs.runs.event_types import ResumeChecked
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.snapshot import take_snapshot

SERVER = multiprocessing.get_context("forkserver")
ALWAYS = ["torch._dynamo", __name__, "hpcjobs.training.run_script", "support.like_a_launcher"]
SERVER.set_forkserver_preload(["lightning.pytorch", "hpcjobs.training.frameworks.lightning.fit_patches", *ALWAYS])
FAILED, FINISHED, STOPPED = 1, 2, 3


class Outcome(NamedTuple):
    digest: str | None  # what the script wrote with `rig.finish`
    attempts: int
    exactness: str
    notices: list[str]
    checked: list[dict]
    log: str


def run(folder, script, args=(), faults="", settings=(), continues=None, before_each=None, **env):
    """`folder` is a new one. `continues` is that of an earlier call. `before_each` gets the run before a restart."""
    env = _prepare(folder := Path(folder), env)
    env |= {"FAULTS": faults, "HPCJOBS_HOME": str(folder), "HPCJOBS_LOCAL_DIR": str(folder / "local")}
    settings = ["memory_checkpoints=off", *settings]  # by default, they go by the clock
    slots = [anonymous_file(), anonymous_file()]
    for attempt in range(1, faults.count("@") + 5):
        if before_each and attempt > 1:
            before_each(_run_in(folder))
        paths = [f"/proc/{os.getpid()}/fd/{slot}" for slot in slots]
        given = (folder, str(script), list(args), settings, continues, attempt, env, paths)
        process = SERVER.Process(target=_attempt, args=given)
        _run_to_its_end(process)
        if process.exitcode not in (0, -9):
            break
    for slot in slots:
        os.close(slot)
    history = History.of(_run_in(folder))
    digest = (folder / "out/digest-0.txt").read_text() if process.exitcode == FINISHED else None
    log = (folder / "log").read_text()
    return Outcome(digest, attempt, history.exactness, history.notices, history.all(ResumeChecked), log)


def plain(folder, script, args=(), **env):
    """Return the digest that the script writes without hpcjobs."""
    env = _prepare(folder := Path(folder), env)
    process = SERVER.Process(target=_plain, args=(folder, str(script), list(args), env))
    _run_to_its_end(process)
    assert process.exitcode == 0, (folder / "log").read_text()[-3000:]
    return (folder / "out/digest-0.txt").read_text()


def _run_to_its_end(process):
    process.start()
    process.join(300)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # what it has left behind, as a launcher would


def _prepare(folder, env):
    path = f"{Path(__file__).parents[1]}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        multiprocessing.forkserver.ensure_running()  # it would not find our own modules to preload
    files.make_folder(folder / "out"), files.make_folder(folder / "local")
    env = {name.upper(): str(value) for name, value in env.items()}
    return env | {"OUT": str(folder / "out"), "HF_HUB_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}


@contextlib.contextmanager
def in_another_environment(preload, **env):
    """Yield a `run` whose attempts are forked from a process with these variables, which has imported `preload`."""
    env = {**os.environ, **env, "PYTHONPATH": f"{Path(__file__).parents[1]}:{env.get('PYTHONPATH', '')}"}
    command = [sys.executable, "-c", f"from {__name__} import _serve; _serve({list(preload)})"]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def call(name, *args, **kwargs):
            print(json.dumps([name, args, kwargs], default=str), file=server.stdin, flush=True)
            return json.loads(next(line for line in server.stdout if line.startswith("[")))[0]

        def run_there(*args, **kwargs):
            return Outcome(*call("run", *args, **kwargs))

        run_there.plain = functools.partial(call, "plain")
        yield run_there


def _run_in(folder):
    """TensorBoard's default folder is `runs`, too."""
    return RunFolder(next(Path(folder).glob("runs/*/spec.json")).parent)


def _serve(preload):
    SERVER.set_forkserver_preload([*preload, *ALWAYS])
    for line in sys.stdin:
        name, args, kwargs = json.loads(line)
        print(json.dumps([globals()[name](*args, **kwargs)]), flush=True)


def _begin(folder, env):
    import torch

    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.current_process().name = "MainProcess"
    torch.set_num_threads(1)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ.update(env)
    os.chdir(folder)


def _plain(folder, script, args, env):
    from hpcjobs.training.run_script import _execute

    _begin(folder, env)
    sys.argv, sys.path[0], sys.dont_write_bytecode = [script, *args], os.path.dirname(script), True
    _execute(Path(script), None)


def _attempt(folder, script, args, settings, continues, attempt, env, slots):
    from hpcjobs.training.run_script import run_rank

    _begin(folder, env)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", GROUP_WORLD_SIZE="1")
    os.environ.update(TORCHELASTIC_RESTART_COUNT=str(attempt - 1), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(HPCJOBS_ATTEMPT=str(attempt))
    if attempt == 1 and continues:
        earlier = _run_in(continues)
        planned = plan_rerun(earlier, {}, settings, args, continues=True, current_code=False, local=True)
        files.make_folder(planned.run.path)
        planned.run.write_spec(dataclasses.replace(planned.spec, workdir=str(folder)))
        planned.fill()
        planned.run.path.rename(files.make_folder(folder / "runs") / planned.run.id)
    elif attempt == 1:
        [planned] = plan(script, {"seed": "1"}, [f"code={Path(script).parent}", *settings], args, local=True)
        files.make_folder(planned.run.path)
        planned.run.write_spec(planned.spec)
        taken = take_snapshot(planned.run, planned.spec, planned.run.code, planned.run.inputs, planned.run.packed_code)
        files.write_json(planned.run.code_record, {"files": taken.copied, "packed": taken.packed})
    shared = SharedState.create(1)
    config = RankConfig(str(_run_in(folder).path), attempt, "cpu", False, [], 30, None, shared.descriptor)
    for descriptor in (opened := [os.open(path, os.O_RDWR) for path in slots]):
        os.set_inheritable(descriptor, True)
    config = dataclasses.replace(config, known_loops=History.of(_run_in(folder)).known_loops)
    run_rank(dataclasses.replace(config, memory_slots=[[each] for each in opened]))
    sys.stdout.flush(), sys.stderr.flush()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(FINISHED if shared.records[0].ending == Ending.FINISHED else FAILED)
