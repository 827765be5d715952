"""Run the user's script as `python script.py` would, from the frozen code and under the run's seed."""

import faulthandler
import importlib.machinery
import importlib.util
import io
import os
import platform
import random
import signal
import sys
import types
from pathlib import Path

from hpcjobs import versions
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.snapshot import FrozenCode
from hpcjobs.spec import staging
from hpcjobs.spec.job import import_root
from hpcjobs.training import failures, stacks, workers
from hpcjobs.training.assignment import Assignment
from hpcjobs.training.board import Ending
from hpcjobs.training.editable import redirect_editable_installs
from hpcjobs.training.import_hooks import when_imported
from hpcjobs.training.rank import STOP_SIGNALS, Rank
from hpcjobs.training.seeds import script_seed
from hpcjobs.training.wandb.tracking import tracking


def run_rank(assignment: Assignment) -> int:
    """Return the process's exit status."""
    rank = Rank.current = Rank(assignment, RunFolder(Path(assignment.run_dir)))
    for number in STOP_SIGNALS:
        signal.signal(number, rank.take_note)
    sampler = stacks.Sampler(rank.slot)  # first, so that the signals stay blocked in its thread
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    faulthandler.enable()
    faulthandler.register(signal.Signals[stacks.DUMP_SIGNAL], assignment.stack_file)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)

    code = FrozenCode(rank.run, rank.spec)
    try:
        _prepare(rank, code, sampler)
        _execute(code.script, rank.spec.module)
    except SystemExit as request:
        if request.code not in (None, 0):
            failures.report(rank, request)
            return 1
    except BaseException as error:
        failures.report(rank, error)
        return 1
    rank.flush_events()
    rank.record_ending(Ending.YIELDED if _left_early(rank) else Ending.FINISHED)
    return 0


def _prepare(rank: Rank, code: FrozenCode, sampler: stacks.Sampler) -> None:
    os.chdir(rank.spec.workdir)
    local_dir = os.environ["HPCJOBS_LOCAL_DIR"]
    arguments = (staging.on_this_node(text, rank.spec, rank.run.id, local_dir) for text in rank.spec.args)
    sys.argv = [str(code.script), *map(code.argument, arguments)]
    sys.path[:] = [str(import_root(code.script, rank.spec.module)), *map(code.import_path, sys.path[1:])]
    redirect_editable_installs(code)
    workers.shield_future_children()
    for text in rank.assignment.notices:
        rank.notice(text)
    if rank.number == 0 and (changed := code.changed_configs()):
        rank.notice(
            f"{', '.join(changed)} changed after the submit. The script sees the change if it opens the file "
            "from its working directory, and the frozen copy if it gets the path from an argument or __file__."
        )

    # A spawned rank imports nothing before the script does, which may set variables first.
    seed = script_seed(rank.spec.seed)
    given = dict(os.environ)
    random.seed(seed)
    _note_version(rank, "python", platform.python_version())
    for name in versions.LIBRARIES.keys() - {"python"}:
        when_imported(name, lambda module: _note_version(rank, module.__name__, getattr(module, "__version__", "")))
    when_imported("numpy.random", lambda module: module.seed(seed))
    when_imported("torch", lambda _: _set_up_torch(rank, given, sampler))
    when_imported("wandb", tracking(rank).install)
    for package in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"):
        when_imported(package, lambda module: _adapt(rank, module))


def _note_version(rank: Rank, name: str, version: str) -> None:
    if not versions.refusal(name, version) and (text := versions.caution(name, version)):
        rank.notice(text, unverified=versions.LIBRARIES[name].decides_exactness)


def _set_up_torch(rank: Rank, given: dict[str, str], sampler: stacks.Sampler) -> None:
    from hpcjobs.training.torch_setup import set_up_torch

    set_up_torch(rank, given, sampler)


def _adapt(rank: Rank, package: types.ModuleType) -> None:
    from hpcjobs.training.lightning.install import adapt

    adapt(rank, package)


def _execute(script: Path, module_name: str | None) -> None:
    # Unlike runpy's, this module stays `__main__` to the end, so that its classes can be pickled.
    module = types.ModuleType("__main__")
    module.__file__ = str(script)
    module.__loader__ = importlib.machinery.SourceFileLoader("__main__", str(script))
    if module_name:
        spec = importlib.util.find_spec(module_name + ".__main__" * (script.name == "__main__.py"))
        module.__spec__, module.__package__ = spec, spec.parent if spec else None
    sys.modules["__main__"] = module
    exec(compile(script.read_bytes(), str(script), "exec", dont_inherit=True), module.__dict__)


def _left_early(rank: Rank) -> bool:
    """Return whether a script that exited cleanly did so because it was asked to stop."""
    handles_it_itself = signal.getsignal(signal.SIGTERM) != rank.take_note
    return rank.told_script_to_stop or (rank.asked_to_stop and handles_it_itself)
