"""Run the user's script as `python script.py` would, from the code snapshot and under the run's seed."""

import faulthandler
import functools
import importlib.machinery
import importlib.util
import io
import multiprocessing
import os
import pkgutil
import platform
import random
import shlex
import signal
import sys
import types
from collections.abc import Callable
from pathlib import Path

from hpcjobs import words
from hpcjobs.libraries import versions
from hpcjobs.libraries.internals import mismatch
from hpcjobs.node import stack_sampler
from hpcjobs.node.rank_config import RankConfig
from hpcjobs.node.shared_state import Ending, Phase
from hpcjobs.redaction import SECRETS
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.snapshot import CodeSnapshot
from hpcjobs.spec import programs, staging
from hpcjobs.spec.job import TORCHRUN_VARIABLES, import_root, is_installed_program
from hpcjobs.training import children
from hpcjobs.training.frameworks.loop import marking
from hpcjobs.training.frameworks.loop.finder import Finder
from hpcjobs.training.integrations import hydra
from hpcjobs.training.integrations.wandb.tracking import tracking
from hpcjobs.training.rank import background_work, failures, worker_signals
from hpcjobs.training.rank.editable import redirect_editable_installs
from hpcjobs.training.rank.import_hooks import when_imported
from hpcjobs.training.rank.imported import ImportedVersions
from hpcjobs.training.rank.own_training import OwnTraining
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.rank.stop_signals import stop_signals
from hpcjobs.training.script_files.watcher import Watcher

# What is called once the script has imported each module.
_ADAPTERS = {
    **dict.fromkeys(
        ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"),
        "frameworks.lightning.fit_patches:adapt",
    ),
    "transformers.training_args": "frameworks.huggingface.trainer_patches:adapt_arguments",
    "transformers.trainer": "frameworks.huggingface.trainer_patches:adapt_trainer",
    "accelerate": "frameworks.accelerate:adapt_accelerate",
    "torch.utils.tensorboard": "resume.curves:note_summary_writers",
    "tensorboardX": "resume.curves:note_scalars",
}


class _ScriptRun:
    """Makes this process a rank."""

    def __init__(self, config: RankConfig) -> None:
        self.rank = rank = Rank.current = Rank(config, RunFolder(Path(config.run_dir)))
        # First, so that the signals stay blocked in its thread.
        self._sampler = stack_sampler.Sampler(rank.record, failures.HandledErrors(rank).note)
        stop_signals(rank).install()
        faulthandler.enable()
        faulthandler.register(signal.Signals[stack_sampler.DUMP_SIGNAL], config.stack_file)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(line_buffering=True)
        self.code, self._imported = CodeSnapshot(rank.run, rank.spec), ImportedVersions(rank)
        self.script, self.module = self.code.script, rank.spec.module
        if rank.command:
            first, *rest = rank.command["words"]
            copy = None if first == "-m" else self.code.copy_of(os.path.realpath(first))
            self.script, self.module = (
                (programs.SCRIPT, rest[0]) if first == "-m" else (copy or Path(first).absolute(), None)
            )
        self._finder = Finder(rank)
        self._own = OwnTraining(rank, self.script, self._finder.why_no_fit)
        self._watcher = Watcher(rank, self._own)

    def prepare(self) -> list[str]:
        """Return the script's arguments."""
        rank, spec = self.rank, self.rank.spec
        SECRETS.watch(rank.config.secrets_file)
        SECRETS.add_env_files_in(spec.workdir, spec.code, os.path.dirname(spec.script), os.getcwd())
        local_dir = os.environ["HPCJOBS_LOCAL_DIR"]
        arguments = self._watcher.start(
            [staging.on_this_node(text, spec, rank.run.id, local_dir) for text in rank.arguments]
        )
        if rank.config.with_restart_args and spec.restart_args:
            rank.say(f"this is a restart, so the script also gets {shlex.join(spec.restart_args)}")
        redirect_editable_installs(self.code)
        self._finder.install()
        _prepare(rank, self._sampler, self._own)
        when_imported("torch", self._imported.watch_torch)
        return arguments

    def run(self, script: Callable[[], None]) -> int:
        """Return the process's exit status."""
        rank, watcher = self.rank, self._watcher
        try:
            script()
        except SystemExit as request:
            if request.code not in (None, 0):
                watcher.on_end(request)
                failures.report(rank, request)
                return request.code if isinstance(request.code, int) else 1
        except BaseException as error:
            watcher.on_end(error)
            failures.report(rank, error)
            return 1
        watcher.on_end(None)
        self._imported.update()
        _join_threads(rank)
        rank.record.has_children = any(not child.daemon for child in multiprocessing.active_children())
        rank.flush_events()
        rank.record_ending(Ending.YIELDED if rank.record.may_be_cut_short else Ending.FINISHED)
        return 0


def run_rank(config: RankConfig) -> int:
    """Return the process's exit status."""
    this = _ScriptRun(config)
    rank, code, is_installed = this.rank, this.code, is_installed_program(this.script)

    def script() -> None:
        if rank.command:
            first = code.import_path(os.getcwd()) if is_installed else os.path.dirname(os.path.realpath(this.script))
        else:
            os.chdir(rank.spec.workdir)
            first = str(rank.run.code if is_installed else import_root(this.script, this.module))
        sys.path[:] = [first, *map(code.import_path, sys.path[1:])]
        sys.argv = [str(this.script), *this.prepare()]
        if is_installed:
            _execute_installed(str(this.module), may_be_command=not rank.command)
        else:
            _execute(this.script, this.module)

    return this.run(script)


_spawned: list[_ScriptRun] = []


def prepare_spawned(config: RankConfig) -> None:
    """For a process of `mp.spawn`, in which multiprocessing imports the script, and `run_spawned` follows."""
    _spawned.append(_ScriptRun(config))
    _spawned[0].prepare()


def run_spawned(function: Callable[[], None]) -> None:
    sys.exit(_spawned[0].run(function))


def _prepare(rank: Rank, sampler: stack_sampler.Sampler, own: OwnTraining) -> None:
    for name in () if rank.spec.torchrun_variables or rank.command else TORCHRUN_VARIABLES:
        os.environ.pop(name, None)
    children.watch_children(rank)
    worker_signals.shield_future_children(rank)
    for text in rank.config.notices:
        rank.notice(text)

    # A spawned rank imports nothing before the script does, which may set variables first.
    seed, given = rank.seed, dict(os.environ)
    random.seed(seed)
    _note_version(rank, "python", platform.python_version())
    for name in versions.LIBRARIES.keys() - {"python", "transformers"}:  # the latter counts only with its Trainer
        when_imported(name, lambda module: _note_version(rank, module.__name__, getattr(module, "__version__", "")))
    when_imported("numpy.random", lambda module: module.seed(seed))
    when_imported("torch", lambda _: _set_up_torch(rank, given, sampler, own))
    when_imported("safetensors.torch", own.watch_safetensors)
    when_imported("torchdata.stateful_dataloader", lambda _: _check_internals(rank, "torchdata"))
    when_imported("deepspeed", lambda _: _check_internals(rank, "deepspeed"))
    when_imported("hydra", lambda _: hydra.install(rank))
    when_imported("wandb", tracking(rank).install)
    for name, adapter in _ADAPTERS.items():
        when_imported(name, functools.partial(_call_adapter, adapter, rank))


def _note_version(rank: Rank, name: str, version: str) -> None:
    if not versions.refusal(name, version) and (text := versions.caution(name, version)):
        if versions.LIBRARIES[name].decides_exactness:
            rank.lower(Reason.UNTESTED_LIBRARY, problem=text)
        else:
            rank.notice(text)


def _check_internals(rank: Rank, package: str) -> None:
    if problem := mismatch(package):
        rank.lower(Reason.UNTESTED_LIBRARY, problem=problem)


def _set_up_torch(rank: Rank, given: dict[str, str], sampler: stack_sampler.Sampler, own: OwnTraining) -> None:
    from hpcjobs.training.pytorch import set_up_torch

    set_up_torch(rank, given, sampler, own)


def _call_adapter(adapter: str, rank: Rank, module: types.ModuleType) -> None:
    pkgutil.resolve_name(f"hpcjobs.training.{adapter}")(rank, module)


def _execute(script: Path, module_name: str | None) -> None:
    # Unlike runpy's, this module stays `__main__` to the end, so that its classes can be pickled.
    module = types.ModuleType("__main__")
    module.__file__ = str(script)
    module.__loader__ = importlib.machinery.SourceFileLoader("__main__", str(script))
    if module_name:
        spec = importlib.util.find_spec(f"{module_name}.__main__" if script.name == "__main__.py" else module_name)
        module.__spec__, module.__package__ = spec, spec.parent if spec else None
    sys.modules["__main__"] = module
    code = compile(script.read_bytes(), str(script), "exec", dont_inherit=True)
    exec(marking.with_marks(code, "__main__"), module.__dict__)


def _execute_installed(name: str, may_be_command: bool) -> None:
    snapshot = sys.path.pop(0)
    if may_be_command and (command := programs.console_script(name)):
        sys.argv[0], sys.modules["__main__"] = name, types.ModuleType("__main__")
        sys.exit(command.load()())
    sys.path.insert(0, snapshot)  # `python -m` puts the current folder first
    spec = importlib.util.find_spec(name)
    spec = importlib.util.find_spec(f"{name}.__main__") if spec and spec.submodule_search_locations else spec
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {name!r}")
    sys.argv[0] = spec.origin
    _execute(Path(spec.origin), name)


def _join_threads(rank: Rank) -> None:
    """A thread may still be training or saving, so the script has not ended before this."""
    rank.timer.enter(Phase.SCRIPT)
    try:
        names = background_work.join_threads()
    except BaseException:  # from a signal handler of the script's
        rank.record.script_was_told = rank.record.signalled = True
        return
    if names:
        rank.notice(
            f"The script reached its end, but its thread {words.some(names)} went on and showed no progress, so "
            "hpcjobs did not wait for it. Join it, or start it with daemon=True.",
            from_any_rank=True,
        )
