"""From one submit to its runs: one for each variant, each point of a sweep and each stage."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.spec import commands, placeholders, sampling
from hpcjobs.spec.arguments import split_values, values_in, with_values
from hpcjobs.spec.batch_file import ARRAY_TASK
from hpcjobs.spec.declared import options_in
from hpcjobs.spec.job import MAX_RUNS, import_root
from hpcjobs.spec.options import OF_A_SWEEP, OPTIONS, canonical
from hpcjobs.spec.places import project_root
from hpcjobs.spec.seed import is_seed, seed_argument
from hpcjobs.spec.settings import Gathered, Settings, gather
from hpcjobs.spec.sources import command_sources, program_sources, trains_without_arguments
from hpcjobs.spec.yaml_file import Part

_Sources = Callable[[Settings], tuple[str, ...]]


@dataclass(frozen=True)
class Member:
    settings: Settings
    key: str = ""  # ends its run's id; empty for a run that is alone
    label: str = ""
    after: list[str] = field(default_factory=list)  # the keys of the members that it waits for
    earlier: dict[str, str] = field(default_factory=dict)  # the keys of all stages that are done by then, by name
    swept: dict[str, str] = field(default_factory=dict)  # its values in a sweep, as they were typed
    script_values: dict[str, str] = field(default_factory=dict)  # those of them that are the script's own
    args: list[str] = field(default_factory=list)  # its own arguments, after the shared ones
    sources: tuple[str, ...] = ()  # of its script, in a sweep


@dataclass(frozen=True)
class Trial:
    """A point that another program's sweeper has chosen."""

    number: int
    args: list[str]
    swept: dict[str, str]

    def as_member(self, base: Member) -> Member:
        label = ",".join(f"{key}={text}" for key, text in self.swept.items()) or str(self.number)
        return dataclasses.replace(base, key=str(self.number), label=label, swept=self.swept, args=self.args)


@dataclass(frozen=True)
class _Value:
    """One value of a --sweep."""

    key: str
    text: str
    is_the_scripts: bool

    @property
    def assignment(self) -> str:
        return f"{self.key}={self.text}"


@dataclass(frozen=True)
class Expansion:
    shared: Settings
    kind: str | None  # sweep or pipeline
    members: list[Member]
    args: list[str]  # that all runs get from the command line
    notes: list[str]


def expand(
    target: str,
    flags: Mapping[str, str],
    assignments: Sequence[str],
    script_args: Sequence[str],
    sweeps: Sequence[str],
    cluster: str | None,
    samples: int | None = None,
) -> Expansion:
    gathered = gather(target, script_args, flags, assignments, cluster)
    script_args, flags = gathered.args, {name: text for name, text in flags.items() if name != "array"}
    stages, variants = gathered.job_file.stages, gathered.job_file.variants
    sources, find_seed = _source_reader(script_args), functools.cache(seed_argument)
    axes = _axes(sweeps, gathered, sources, is_sampled=samples is not None)
    drawn = _axes_to_draw(axes, samples)
    if gathered.batch.array:
        axes.insert(0, [_Value(f"env.{ARRAY_TASK}", str(task), False) for task in gathered.batch.array])
    count = math.prod(len(axis) for axis in axes if axis[0].key not in drawn) * (samples or 1)
    count *= max(len(variants), 1) * max(len(stages), 1)
    if count > MAX_RUNS:
        raise InputError(f"That would be {count} runs, and one submit takes {MAX_RUNS}; sweep fewer values.")
    _check_names(stages)
    _check_names(variants)

    draws = sampling.draw(drawn, samples, gathered.settings.values.get("seed", 0)) if samples else [{}]
    points = itertools.product(enumerate(_or_none(variants), 1), _points(axes, draws))
    is_sweep = bool(variants or axes)
    members: list[Member] = []
    to_check = []
    for number, ((place, variant), point) in enumerate(points, 1):
        named = [variant.name or f"variant{place}"] if variant else []
        key = (named[0] if named and not point else str(number)) if is_sweep else ""
        key = point[0].text if gathered.batch.array and len(point) == 1 and not named else key
        label = ",".join([*named, *(value.assignment for value in point)]).replace(f"env.{ARRAY_TASK}=", "task=")
        ours = [value.assignment for value in point if not value.is_the_scripts]
        swept = {"variant": named[0]} if named and point else {}
        swept |= {value.key: value.text.replace("\\,", ",") for value in point}
        own = {value.key.removeprefix("args."): value.text for value in point if value.is_the_scripts}
        at_point = []
        for member in _members_at(gathered, variant, ours, key, label):
            its_sources = sources(member.settings) if is_sweep else ()
            member = dataclasses.replace(member, swept=swept, script_values=own, sources=its_sources)
            _check_not_replaced(member, variant, script_args)
            at_point.append(_with_own_seed(member, script_args, find_seed) if "seed" in swept else member)
        members += at_point
        to_check += [(value, variant, at_point) for value in point if not value.is_the_scripts]
    swept_by_us = [axis[0].assignment for axis in axes if not axis[0].is_the_scripts]
    _check_every_value_counts(target, gathered, members, [*assignments, *swept_by_us], flags)
    if own_keys := [axis[0].key for axis in axes if axis[0].is_the_scripts]:
        _check_arguments_are_read(own_keys, members)
    for value, variant, at_point in to_check:
        _check_it_arrives(value, stages, variant, at_point)
    kind = "sweep" if is_sweep else "pipeline" if stages else None
    ranges = [] if samples else [each for each in sweeps if sampling.is_a_range(each.partition("=")[2])]
    notes = [f"{each} is taken as text. To draw from it, add --samples N." for each in ranges]
    return Expansion(gathered.settings, kind, members, gathered.args, [*gathered.batch.notes, *notes])


def _axes_to_draw(axes: list[list[_Value]], samples: int | None) -> dict[str, list[str]]:
    """A list of seeds is not drawn from: each point runs with all of them, so that `report` has their mean."""
    if samples is None:
        return {}
    if samples < 1:
        raise InputError(f"--samples takes a number from 1, not {samples}.")
    drawn = {axis[0].key: [each.text for each in axis] for axis in axes if not is_seed(axis[0].key)}
    if ranges := [axis[0] for axis in axes if axis[0].key not in drawn and sampling.is_a_range(axis[0].text)]:
        raise InputError(f"--sweep {ranges[0].key}: list the seeds, as in 0,1,2. Each point runs with all of them.")
    if not drawn:
        raise InputError("--samples draws from a sweep; add one, as in --sweep 'lr=loguniform(1e-5,1e-2)'.")
    return drawn


def _points(axes: list[list[_Value]], draws: list[dict[str, str]]) -> Iterator[tuple[_Value, ...]]:
    for texts in draws:
        yield from itertools.product(
            *(
                [dataclasses.replace(axis[0], text=texts[axis[0].key])] if axis[0].key in texts else axis
                for axis in axes
            )
        )


def _or_none(parts: Sequence[Part]) -> Sequence[Part | None]:
    return parts or [None]


def _source_reader(typed: Sequence[str]) -> _Sources:
    """Each script is read once, however many runs it has."""

    @functools.cache
    def read(script: Path, module: str | None, code: str | None) -> tuple[str, ...]:
        root = Path(code or project_root(import_root(script, module) / script.name))
        return tuple(program_sources(script, module, root))

    read_command = functools.cache(command_sources)

    def sources(settings: Settings) -> tuple[str, ...]:
        given = settings.values
        if given.get("command"):
            return tuple(read_command(given["shell_file"], (*given.get("args", []), *typed), str(Path.cwd())))
        return read(Path(given["script"]), given.get("module"), given.get("code")) if "script" in given else ()

    return sources


def _axes(sweeps: Sequence[str], gathered: Gathered, sources: _Sources, is_sampled: bool) -> list[list[_Value]]:
    axes: dict[tuple[bool, str], list[_Value]] = {}
    for sweep in sweeps:
        key, equals, text = sweep.partition("=")
        if not equals or not text or not key.removeprefix("args."):
            raise InputError(f"--sweep takes KEY=A,B,C, not {sweep!r}.")
        if canonical(key) in ("name", "site", "scratch", "after", "at_once"):
            raise InputError(
                f"--sweep: the runs of one sweep share their {key}; submit them apart, "
                f"or write args.{key} for the script's own."
            )
        is_the_scripts = _is_the_scripts(key, gathered, sources)
        name = (is_the_scripts, canonical(key.removeprefix("args.")))
        if name in axes:
            raise InputError(f"--sweep names {key} twice; give all its values at once.")
        # Hydra reads `\\,` itself, so a script's values keep it for now.
        choices = split_values(text) if is_the_scripts or is_sampled else re.split(r"(?<!\\),", text)
        texts = choices if is_the_scripts else [choice.replace("\\,", ",") for choice in choices]
        axes[name] = [_Value(key, each, is_the_scripts) for each in texts]
    return list(axes.values())


def _is_the_scripts(key: str, gathered: Gathered, sources: _Sources) -> bool:
    """A key is the script's own unless it names a setting or a parameter of the job file."""
    parts = [*gathered.job_file.stages, *gathered.job_file.variants]
    params = [*gathered.settings.values.get("params", {})]
    params += [name for part in parts for entry in part.entries if entry.key == "params" for name in entry.value]
    prefixes = ("env.", "sbatch.", *(f"{stage.name}." for stage in gathered.job_file.stages))
    setting = None if canonical(key) in OF_A_SWEEP else OPTIONS.get(canonical(key))
    if setting and setting.added_later and key not in params and not gathered.job_file.stages:
        # A sweep that is older than the setting must go on reaching the script.
        return any(each.dest == canonical(key) for each in options_in(sources(gathered.settings)).values())
    if setting or key in params or key.startswith(prefixes):
        return False
    if gathered.job_file.stages:
        raise InputError(
            f"--sweep: {key!r} is no parameter or setting, and stages take different arguments.{_near(key, params)} "
            "Add it under `params`, and use it in the `args` of the stages that take it."
        )
    if not key.startswith("args.") and (hint := _near(key, params)):
        raise InputError(f"--sweep: the job has no parameter {key!r}.{hint} Write args.{key} for the script's own.")
    return True


def _near(key: str, names: Sequence[str]) -> str:
    """Only a slip of the finger counts: `model` is not a misspelt `module`."""
    import difflib

    return did_you_mean(key, difflib.get_close_matches(key, names, cutoff=0.8))


def _check_names(parts: Sequence[Part]) -> None:
    seen = set()
    for part in parts:
        if part.name is not None and not re.fullmatch(r"\w[\w-]{0,39}", part.name, re.ASCII):
            raise InputError(f"{part.where}: name it with up to 40 letters, digits, '_' and '-', not {part.name!r}.")
        if part.name is not None and part.name in seen:
            raise InputError(f"{part.where}: the name {part.name!r} is taken; choose another.")
        seen.add(part.name)


def _members_at(gathered: Gathered, variant: Part | None, point: Sequence[str], key: str, label: str) -> list[Member]:
    """What is written for one stage or variant outranks what is typed for all of them."""
    members: dict[str | None, Member] = {}
    for stage in _or_none(gathered.job_file.stages):
        settings = gathered.settings.copy()
        settings.add_typed({}, point)
        outside = settings.values.pop("after", [])
        for part in filter(None, (variant, stage)):
            settings.add(part.entries, gathered.base)
            for entry in part.entries:
                for parameter in entry.value if entry.key == "params" and part is variant else ():
                    settings.literal_params.pop(parameter, None)
        name = stage.name if stage else None
        own = {k.removeprefix(f"{name}."): v for k, v in settings.literal_params.items() if k.startswith(f"{name}.")}
        settings.add_typed({}, [f"{setting}={text}" for setting, text in own.items()] if stage else [])
        before = _stages_before(settings, members) if stage else []
        settings.values["after"] = [*outside, *([] if stage else settings.values.get("after", []))]
        if "script" not in settings.values:
            where = f"{stage.where}: stage {name}" if stage else "The job file"
            raise InputError(f"{where} names no script; add a line like `script: train.py`.")
        earlier = {n: k for each in before for n, k in [*members[each].earlier.items(), (each, members[each].key)]}
        own_key, own_label = ("-".join(filter(None, [text, name])) for text in (key, label))
        members[name] = Member(settings, own_key, own_label, [members[each].key for each in before], earlier)
    return list(members.values())


def _stages_before(settings: Settings, so_far: Mapping[str | None, Member]) -> list[str]:
    names = [name for name in so_far if name]
    for name in settings.values.get("after", []):
        if name not in names:
            raise InputError(f"{settings.where['after']}: {name!r} is not a stage above.{did_you_mean(name, names)}")
    return list(settings.values.get("after", names[-1:]))


def _check_it_arrives(value: _Value, stages: Sequence[Part], variant: Part | None, members: list[Member]) -> None:
    """Refuse a swept setting or parameter that would label these runs, though none of them gets it."""
    if variant and _sets(variant, value.key, or_parameter=True):
        raise InputError(
            f"{variant.where}: this variant sets its own {value.key}, so --sweep cannot change it there. "
            "Remove that from the job file; `hpcjobs init TEMPLATE` gives you a copy of a template."
        )
    for stage, member in zip(_or_none(stages), members, strict=True):
        settings, prefix = member.settings, f"{stage.name}." if stage else ""
        name = value.key.removeprefix(prefix)
        if stage and name == value.key and (_sets(stage, name) or prefix + name in settings.literal_params):
            continue
        if name in settings.values.get("params", {}):
            if placeholders.uses(name, settings):
                return
        elif canonical(name) in OPTIONS or name.startswith(("env.", "sbatch.")):
            return
    whose = f"{variant.where}: this variant" if variant else "--sweep: the job"
    raise InputError(
        f"{whose} does not use {value.key}, so its runs would be equal. Use its placeholder in `args`, "
        f"or sweep args.{value.key} for an argument of the script."
    )


def _check_arguments_are_read(keys: list[str], members: list[Member]) -> None:
    for sources, member in {member.sources: member for member in members}.items():
        if (file := member.settings.values.get("shell_file")) and not commands.takes_arguments(file):
            raise InputError(
                f'--sweep: {file} reads no arguments, so it would not get {keys[0]}. Pass "$@" on to the script, or '
                "sweep a variable, as in --sweep env.LR=0.1,0.2."
            )
        if not member.settings.values.get("command") and trains_without_arguments(sources):
            raise InputError(
                f"--sweep: {member.settings.values['script']} reads no arguments, so it would not get {keys[0]}. "
                "Give it that option, with argparse for example."
            )


def _check_not_replaced(member: Member, variant: Part | None, script_args: Sequence[str]) -> None:
    """The arguments after `--` come last, so they would override a parameter that sets this run apart."""
    of_variant = [name for entry in variant.entries if entry.key == "params" for name in entry.value] if variant else []
    swept = {*member.swept, *(key.partition(".")[2] for key in member.swept if not key.startswith("args."))}
    later = with_values(script_args, member.script_values, member.sources)
    for name in member.settings.values.get("params", {}):
        if name not in (*swept, *of_variant):
            continue
        if argument := placeholders.replaced_argument(name, member.settings, later, member.sources):
            raise InputError(
                f"The runs differ in the parameter {name}, but the script would not get it, as its argument "
                f"{argument} is given again on the command line; leave that out."
            )


def _with_own_seed(member: Member, script_args: Sequence[str], find: Callable[..., str | None]) -> Member:
    """A script that seeds itself overrides the run's seed, so it gets the swept one as an argument too."""
    given = member.settings.values
    if given.get("shell_file") and not commands.takes_arguments(given["shell_file"]):
        return member
    args = (*given.get("args", []), *script_args)
    key = find(Path(given["script"]), args, member.sources)
    if key is None or key.lstrip("+") in (name.lstrip("+") for name in member.script_values):
        return member
    if placeholders.holding("seed", member.settings)(values_in(args).get(key.lstrip("+"), "")):
        return member  # the job file passes it on
    return dataclasses.replace(member, script_values={**member.script_values, key: str(given["seed"])})


def _check_every_value_counts(
    target: str, gathered: Gathered, members: list[Member], assignments: list[str], flags: Mapping[str, str]
) -> None:
    """Refuse a value that no run would use."""
    known = list(dict.fromkeys(name for member in members for name in member.settings.values.get("params", {})))
    stages, variants = gathered.job_file.stages, gathered.job_file.variants
    for key in (*flags, *(assignment.partition("=")[0] for assignment in assignments)):
        name = key
        for stage in stages:
            name = key.removeprefix(f"{stage.name}.") if key.startswith(f"{stage.name}.") else name
        if canonical(name) not in OPTIONS and name not in known and not name.startswith(("env.", "sbatch.")):
            hint = _near(name, [*known, *OPTIONS]) or (
                f" Its parameters are {', '.join(known)}."
                if known
                else " The script's own arguments go after `--`, as the script takes them."
            )
            raise InputError(f"{target} has no parameter or setting {name!r}.{hint}")
        if variants and all(_sets(variant, key, or_parameter=True) for variant in variants):
            raise InputError(f"Every variant of {target} sets its own {key}; change them in the job file.")
        if stages and all(_sets(stage, key) for stage in stages):
            raise InputError(f"Every stage of {target} sets its own {key}; use --set {stages[0].name}.{key}=VALUE.")


def _sets(part: Part, key: str, or_parameter: bool = False) -> bool:
    if canonical(key) in ("after", "setup"):  # these add up
        return False
    group, _, name = key.partition(".")
    return any(
        canonical(entry.key) == canonical(key)
        or (or_parameter and entry.key == "params" and key in entry.value)
        or (entry.key == group and group in ("env", "sbatch") and name in entry.value)
        for entry in part.entries
    )
