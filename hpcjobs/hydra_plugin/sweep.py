"""From the trials of a Hydra sweeper to runs, and from their results back to the sweeper."""

import dataclasses
import functools
import os
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.core.utils import JobReturn, JobStatus, configure_log
from omegaconf import OmegaConf

from hpcjobs import words
from hpcjobs.control.plan import Plan, plan
from hpcjobs.control.submission import share_code, snapshot_code, submit
from hpcjobs.errors import HpcjobsError, InputError
from hpcjobs.hydra_plugin.config import settings_in
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.event_types import Returned
from hpcjobs.runs.history import State
from hpcjobs.runs.index import IndexEntry
from hpcjobs.spec.arguments import split_values
from hpcjobs.spec.groups import Trial
from hpcjobs.spec.settings import as_assignments
from hpcjobs.status.observe import observe, watch
from hpcjobs.status.run_status import RunStatus

_ONLY_FOR_THE_SWEEP = ("hydra/launcher", "hydra.launcher.", "hydra.mode=")


class Sweep:
    """One `--multirun`. A sweeper may hand over its trials in several batches; they share their code and seed."""

    def __init__(self, context: Any, config: Any) -> None:
        self._context, self._config, self._began = context, config, time.time()
        self._first: Plan | None = None

    def launch(self, trials: Mapping[int, Sequence[str]]) -> list[JobReturn]:
        hydra = self._config.hydra
        configure_log(hydra.hydra_logging, hydra.verbose)  # for what the sweeper has to say
        # The basic sweeper is the one that has no use for results.
        wait = hydra.launcher.wait
        wait = not hydra.sweeper["_target_"].endswith(".BasicSweeper") if wait is None else wait
        configs = {number: self._config_of(number, overrides) for number, overrides in trials.items()}
        folders = {number: _folders_of(config) for number, config in configs.items()}
        try:
            if hydra.launcher.get("halving") and not hydra.sweeper["_target_"].endswith(".BasicSweeper"):
                raise InputError("hydra.launcher.halving would leave this sweeper without results; leave it out.")
            if hydra.launcher.get("halving") and self._first:
                raise InputError("hydra.launcher.halving needs all runs at once; leave out max_batch_size.")
            entries = self._submit(trials, folders)
            statuses = self._wait_for(entries) if wait else [None] * len(entries)
        except HpcjobsError as error:
            _leave(f"Error: {error}", 2 if isinstance(error, InputError) else 1)
        results = []
        for (number, overrides), status in zip(trials.items(), statuses, strict=True):
            task = OmegaConf.masked_copy(configs[number], [key for key in configs[number] if key != "hydra"])
            result = JobReturn(overrides, task, working_dir=folders[number]["run.dir"], task_name=hydra.job.name)
            result.status, result.return_value = _outcome(status) if status else (JobStatus.COMPLETED, None)
            results.append(result)
        return results

    def _config_of(self, number: int, overrides: Sequence[str]) -> Any:
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        config.hydra.job.id, config.hydra.job.num = str(number), number
        return config

    def _submit(self, trials: Mapping[int, Sequence[str]], folders: Mapping[int, dict[str, str]]) -> list[IndexEntry]:
        hydra = self._config.hydra
        launcher: Any = OmegaConf.to_container(hydra.launcher, resolve=True)
        if (host := os.environ.get("HPCJOBS_HOST")) and not launcher["local"]:
            raise InputError(
                f"$HPCJOBS_HOST is {host}, but Hydra's launcher submits only where it runs. "
                "Use `hpcjobs submit SCRIPT --sweep KEY=A,B`, or unset it."
            )
        typed: Any = OmegaConf.to_container(hydra.overrides)
        options = [word for word in sys.argv[1:] if word not in (*typed["task"], *typed["hydra"], "-m", "--multirun")]
        of_hydra = [word for word in typed["hydra"] if not word.lstrip("+~").startswith(_ONLY_FOR_THE_SWEEP)]
        parsed = OverridesParser.create().parse_overrides(typed["task"])
        fixed = {override.get_key_element() for override in parsed if not override.is_sweep_override()}
        as_typed = {spelling: text for override in parsed for spelling, text in _spellings(override).items()}

        def trial(number: int, overrides: Sequence[str]) -> Trial:
            parts = (as_typed.get(each, each).partition("=") for each in overrides)
            swept = {key: text for key, _, text in parts if key not in fixed}
            return Trial(number, [*options, *overrides, *of_hydra, "hydra.mode=RUN"], swept)

        plans = plan(
            _target(),
            {},
            as_assignments(settings_in(launcher)),
            [],
            local=launcher["local"],
            trials=[trial(*each) for each in trials.items()],
            first_trial=self._first,
        )
        first = self._first or plans[0]
        fills = (functools.partial(self._fill, p, first, n, folders[n]) for p, n in zip(plans, trials, strict=True))
        entries = submit([dataclasses.replace(each, fill=fill) for each, fill in zip(plans, fills, strict=True)])
        _tell_submitted(entries, is_first=self._first is None)
        self._first = first
        return entries

    def _fill(self, planned: Plan, first: Plan, number: int, folders: dict[str, str]) -> None:
        """These overrides are not among the run's arguments, since a run made from it must write elsewhere."""
        snapshot_code(planned.run, planned.spec) if planned is first else share_code(first.run, planned.run)
        overrides = [f"hydra.{key}={_quoted(folder)}" for key, folder in folders.items()]
        overrides += [f"hydra.job.num={number}", f"hydra.job.id={number}"]
        choose_once(planned.run, Choice.HYDRA_OVERRIDES, value=overrides)
        choose_once(planned.run, Choice.HYDRA_TIME, value=self._began)

    def _wait_for(self, entries: Sequence[IndexEntry]) -> Sequence[RunStatus | None]:
        assert entries[0].group
        try:
            [statuses] = deque(watch(entries), maxlen=1)
        except KeyboardInterrupt:
            _leave(f"\nNo longer waiting. The runs go on; `hpcjobs cancel {entries[0].group.id}` ends them.", 130)
        for status in statuses:
            value = _outcome(status)[1]
            _say(f"  {value}" if isinstance(value, HpcjobsError) else f"  {status.entry.id} returned {value}")
        return statuses


def _target() -> str:
    main = sys.modules["__main__"]
    if main.__spec__ and main.__spec__.name != "__main__":  # python -m
        return main.__spec__.name.removesuffix(".__main__")
    return str(main.__file__) if sys.argv[0].endswith(".py") else os.path.basename(sys.argv[0])


def _spellings(override: Override) -> dict[str, str]:
    """Return, for each of its values as Hydra writes it, how it was typed: `lr=0.001` for `lr=1e-3`."""
    if override.value_type is not ValueType.SIMPLE_CHOICE_SWEEP:
        return {}
    key, typed = override.get_key_element(), split_values(str(override.input_line).partition("=")[2])
    values = list(override.sweep_string_iterator())
    pairs = zip(values, typed, strict=True) if len(values) == len(typed) else ()
    return {f"{key}={value}": f"{key}={text.strip()}" for value, text in pairs}


def _folders_of(config: Any) -> dict[str, str]:
    """Return where Hydra's own launcher would have this trial write."""
    before = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)  # for ${hydra:...}
    try:
        folder, subfolder = os.path.abspath(config.hydra.sweep.dir), str(config.hydra.sweep.subdir)
    finally:
        HydraConfig.instance().cfg = before
    return {"run.dir": os.path.join(folder, subfolder), "sweep.dir": folder}


def _quoted(text: str) -> str:
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


def _outcome(status: RunStatus) -> tuple[JobStatus, Any]:
    if status.state in (State.COMPLETED, State.PAUSED):
        return JobStatus.COMPLETED, next((each.get("value") for each in reversed(status.history.all(Returned))), None)
    run_id = status.entry.id
    return JobStatus.FAILED, HpcjobsError(f"{run_id} {status.phrase}: {status.reason}. See `hpcjobs why {run_id}`.")


def _tell_submitted(entries: Sequence[IndexEntry], is_first: bool) -> None:
    assert entries[0].group
    sweep = entries[0].group.id
    place = ", to run on this machine" if entries[0].scheduler == "local" else ""
    _say(f"Submitted {words.count(len(entries), 'run' if is_first else 'more run')} of the sweep {sweep}{place}")
    for entry in entries[:20]:
        _say(f"  {entry.id} ({entry.label})")
    if entries[20:]:
        _say(f"  and {len(entries) - 20} more")
    if deferred := sum(status.history.deferred for status in observe(entries, ask_scheduler=False)):
        _say(f"  {deferred} of them wait for room under the site's limit on submitted jobs")
    if is_first:
        _say(f"  next:   hpcjobs status {sweep}")
        _say(f"          hpcjobs report {sweep}")


def _say(text: str) -> None:
    print(words.plain(text), flush=True)


def _leave(text: str, status: int) -> NoReturn:
    """Hydra would print a traceback for an exception."""
    print(text, file=sys.stderr)
    sys.exit(status)
