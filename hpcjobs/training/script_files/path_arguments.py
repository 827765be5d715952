"""The script's arguments that may be paths, with their defaults, and pointing some into the run's own folder."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from hpcjobs.libraries.patching import around
from hpcjobs.runs.script_files import claims, separation
from hpcjobs.runs.script_files.record import Argument, Record, is_below, place_in
from hpcjobs.training.rank.import_hooks import when_imported
from hpcjobs.training.rank.rank import Rank


class Arguments:
    def __init__(self, rank: Rank, record: Record) -> None:
        self._rank = rank
        self.seen: set[Argument] = set()  # as the script has got them, and so without those that were changed
        self.made: set[str] = set()  # folders that stand in for ones that the script may expect to exist
        self._own = separation.redirected(record)
        stages = separation.earlier_stages(rank.spec)
        self._of_stages = [(stage, each.path) for stage in stages for each in separation.redirected(stage.record)]

    def on_command_line(self, words: Sequence[str], instead: Callable[[str], str | None]) -> list[str]:
        """Return the script's arguments. `instead` gives another path for one that names an input."""
        result = []
        for before, word in zip(["", *words], words, strict=False):
            key, equals, value = word.partition("=")
            if not equals or os.sep in key:
                key, equals, value = "", "", word
            name = key or (before if before.startswith("-") and "=" not in before else "")
            is_option = not equals and word.startswith("-")
            result.append(word if is_option else key + equals + (self._changed(name, value) or instead(value) or value))
        return result

    def _changed(self, name: str, value: Any) -> str | None:
        # The other lines of a shell file would still look in the old place.
        if self._rank.spec.shell_file or not separation.may_be_path(name, value):
            return None
        rank, text = self._rank, os.fspath(value)
        argument = Argument(name, os.path.realpath(os.path.expanduser(text)))
        for stage, folder in self._of_stages:
            # The stage that wrote there has had its argument changed, and this one follows it.
            if is_below(argument.path, folder) and not self._is_the_users(argument.path):
                return _like(text, place_in(stage.run.outputs, stage.spec, argument.path))
        if argument not in self._own:
            self.seen.add(argument)
            return None
        target = place_in(rank.state.outputs, rank.spec, argument.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        if os.path.isdir(argument.path) and not target.exists():
            target.mkdir(exist_ok=True)
            self.made.add(str(target))
        return _like(text, target)

    def _is_the_users(self, path: str) -> bool:
        return os.path.isfile(path) and not claims.claim_on(self._rank.run, path)

    def watch_defaults(self) -> None:
        """Only a parser knows those. What is on the command line has been changed already."""

        @around(argparse.ArgumentParser, "parse_known_args")
        def parse(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
            values, rest = original(parser, *args, **kwargs)
            for action in parser._actions:
                value, default = getattr(values, action.dest, None), action.default
                is_path = isinstance(value, str | Path) and isinstance(default, str | Path) and not action.choices
                if is_path and Path(str(value)) == Path(default):
                    name = max(action.option_strings, key=len, default="")
                    setattr(values, action.dest, self._default(name, value))
            return values, rest

        when_imported("click", self._watch_click)

    def _watch_click(self, click: ModuleType) -> None:
        @around(click.Parameter, "get_default")
        def get_default(original: Callable[..., Any], parameter: Any, *args: Any, **kwargs: Any) -> Any:
            value = original(parameter, *args, **kwargs)
            is_path = isinstance(value, str | Path) and not isinstance(parameter.type, click.Choice)
            return self._default(max(parameter.opts, key=len), value) if is_path else value

    def _default(self, name: str, value: Any) -> Any:
        changed = self._changed(name, value)
        return type(value)(changed) if changed else value


def _like(text: str, path: Path) -> str:
    """A script may put `./` before a relative path, or join a name to `out/` with no separator of its own."""
    is_absolute = os.path.isabs(os.path.expanduser(text))
    return (str(path) if is_absolute else os.path.relpath(path.resolve())) + (os.sep if text.endswith(os.sep) else "")
