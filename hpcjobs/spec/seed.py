"""The argument through which a script takes its own seed."""

import re
from collections.abc import Sequence
from pathlib import Path

from hpcjobs.debug import ignoring
from hpcjobs.spec.arguments import is_hydra_script, reads_overrides, values_in
from hpcjobs.spec.declared import options_in

# As in `torch.manual_seed(args.rng)` or `set_seed(cfg.train.seed)`. A generator's own `manual_seed` is not the run's.
_SEEDS_FROM = re.compile(
    r"\b(?:torch\.manual_seed|(?!manual_seed)\w*seed\w*)\((?:seed=)?(?:int\()?(?:self\.)?\w+\.([\w.]*\w)\b(?![.(])"
)
_READS_SEED = re.compile(r"""\b(cfg|config)(\.seed\b|(\.get\(|\[)["']seed["'])""")
_OF_TRANSFORMERS = re.compile(r"\b(HfArgumentParser|TrlParser)\(")
_TRAINING_ARGUMENTS = re.compile(r"TrainingArguments\b|\bTrlParser\(")
_SEED = re.compile(r"(?i)(^|[^a-z])(seed(_everything)?|random[_-]state)$")


def is_seed(name: str) -> bool:
    return bool(_SEED.search(name))


def seed_argument(script: Path, args: Sequence[str], sources: Sequence[str]) -> str | None:
    """Return its name, as `--sweep` takes it, or None if nothing shows that the script has one."""
    text = "\n".join(sources)
    # A script may also seed from its rank or its fold, which are not for us to change.
    seeded_from: list[str] = [name for name in _SEEDS_FROM.findall(text) if re.search("(?i)seed|random|rng", name)]
    given, declared = {name.lstrip("+"): value for name, value in values_in(args).items()}, options_in(sources)
    for name in ("seed", *seeded_from):
        if name in given or any(flag == f"--{name}" or each.dest == name for flag, each in declared.items()):
            return name
    if any(map(is_hydra_script, sources)):
        # `++` sets the key whether or not the config has it.
        if _config_has_seed(script, text, given.get("config-name") or given.get("cn")) or _READS_SEED.search(text):
            return "++seed"
        return f"++{seeded_from[0]}" if seeded_from else None
    if reads_overrides(sources):
        return "seed" if _READS_SEED.search(text) else next(iter(seeded_from), None)
    if "LightningCLI" in text:
        return "seed_everything"
    return "seed" if _OF_TRANSFORMERS.search(text) and _TRAINING_ARGUMENTS.search(text) else None


def _config_has_seed(script: Path, source: str, chosen: str | None) -> bool:
    named = dict(re.findall(r"""\bconfig_(path|name)\s*=\s*["']([^"']+)["']""", source))
    name = (chosen or named.get("name", "config")).removesuffix(".yaml")
    config = script.parent / named.get("path", "") / f"{name}.yaml"
    with ignoring(OSError):
        return bool(re.search(rb"(?m)^seed\s*:", config.read_bytes()))
    return False
