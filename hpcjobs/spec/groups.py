"""From one submit to its runs: one for each variant, each point of a sweep and each stage."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.spec.job import MAX_RUNS
from hpcjobs.spec.options import OPTIONS, canonical
from hpcjobs.spec.settings import Gathered, Settings, gather
from hpcjobs.spec.target.arguments import split_values
from hpcjobs.spec.yaml_file import Part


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


def expand(
    target: str, flags: Mapping[str, str], assignments: Sequence[str], sweeps: Sequence[str], cluster: str | None
) -> Expansion:
    gathered = gather(target, flags, assignments, cluster)
    stages, variants = gathered.job_file.stages, gathered.job_file.variants
    axes = _axes(sweeps, gathered)
    count = math.prod(map(len, axes)) * max(len(variants), 1) * max(len(stages), 1)
    if count > MAX_RUNS:
        raise InputError(f"That would be {count} runs, and one submit takes {MAX_RUNS}; sweep fewer values.")
    _check_names(stages)
    _check_names(variants)

    points = itertools.product(enumerate(_or_none(variants), 1), itertools.product(*axes))
    is_sweep = bool(variants or axes)
    members = []
    for number, ((place, variant), point) in enumerate(points, 1):
        named = [variant.name or f"variant{place}"] if variant else []
        key = (named[0] if named and not point else str(number)) if is_sweep else ""
        label = ",".join([*named, *(value.assignment for value in point)])
        ours = [value.assignment for value in point if not value.is_the_scripts]
        swept = {"variant": named[0]} if named and point else {}
        swept |= {value.key: value.text.replace("\\,", ",") for value in point}
        own = {value.key.removeprefix("args."): value.text for value in point if value.is_the_scripts}
        for member in _members_at(gathered, variant, ours, key, label):
            members.append(dataclasses.replace(member, swept=swept, script_values=own))
    swept_by_us = [axis[0].assignment for axis in axes if not axis[0].is_the_scripts]
    _check_every_value_counts(target, gathered, members, [*assignments, *swept_by_us], flags)
    return Expansion(gathered.settings, "sweep" if is_sweep else "pipeline" if stages else None, members)


def _or_none(parts: Sequence[Part]) -> Sequence[Part | None]:
    return parts or [None]


def _axes(sweeps: Sequence[str], gathered: Gathered) -> list[list[_Value]]:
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
        is_the_scripts = _is_the_scripts(key, gathered)
        name = (is_the_scripts, canonical(key.removeprefix("args.")))
        if name in axes:
            raise InputError(f"--sweep names {key} twice; give all its values at once.")
        # Hydra reads `\\,` itself, so a script's values keep it for now.
        ours = [choice.replace("\\,", ",") for choice in re.split(r"(?<!\\),", text)]
        axes[name] = [_Value(key, each, is_the_scripts) for each in (split_values(text) if is_the_scripts else ours)]
    return list(axes.values())


def _is_the_scripts(key: str, gathered: Gathered) -> bool:
    """A key is the script's own unless it names a setting or a parameter of the job file."""
    parts = [*gathered.job_file.stages, *gathered.job_file.variants]
    params = [*gathered.settings.values.get("params", {})]
    params += [name for part in parts for entry in part.entries if entry.key == "params" for name in entry.value]
    prefixes = ("env.", "sbatch.", *(f"{stage.name}." for stage in gathered.job_file.stages))
    if canonical(key) in OPTIONS or key in params or key.startswith(prefixes):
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
    return any(
        canonical(entry.key) == canonical(key) or (or_parameter and entry.key == "params" and key in entry.value)
        for entry in part.entries
    )
