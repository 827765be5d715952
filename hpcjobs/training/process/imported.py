"""Record the versions of what the script has imported, and name any that an earlier attempt trained without."""

import os
import platform
import re
import sys
import zlib
from pathlib import Path
from types import ModuleType

from hpcjobs import words
from hpcjobs.debug import ignoring
from hpcjobs.runs.event_types import Imported
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files.record import is_below
from hpcjobs.training.process.rank import Rank

GPU = "the GPU"
_INSTALLED = ("site-packages", "dist-packages")


class ImportedVersions:
    """Rank 0 looks at the modules, and each node's first rank at its GPU."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._modules = 0
        self._seen = {"hpcjobs", "__main__", "__mp_main__", *sys.stdlib_module_names}
        self._listed: dict[str, dict[str, str]] = {}
        self._pending = {"Python": platform.python_version()} if rank.number == 0 else {}
        self._own = (os.path.realpath(rank.run.path), str(rank.run.path), rank.spec.code)

    def watch_torch(self, torch: ModuleType) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        if self._rank.on_gpu and self._rank.local_rank == 0:
            self._pending[GPU] = torch.cuda.get_device_name()
        register_optimizer_step_post_hook(self.update)

    def update(self, *_: object) -> None:
        """This is cheap unless the script has imported more."""
        if self._modules == len(sys.modules) or os.getpid() != self._rank.pid:
            return
        self._modules, found, self._pending = len(sys.modules), self._pending, {}
        modules = dict(sys.modules) if self._rank.number == 0 else {}
        for name in modules.keys() - self._seen:
            with ignoring(Exception):
                found |= self._version_of(name, modules[name])
        self._seen.update(modules)
        if found:
            self._compare(found)
            self._rank.events.write(Imported, versions=found)

    def _version_of(self, name: str, module: ModuleType) -> dict[str, str]:
        package = name.partition(".")[0]
        # Not with getattr, which makes a lazy module load.
        held = object.__getattribute__(module, "__dict__")
        if (
            package == "hpcjobs"
            or package in sys.stdlib_module_names
            or not isinstance(path := held.get("__file__"), str)
        ):
            return {}
        if not os.path.isabs(path) or any(is_below(path, folder) for folder in self._own):
            return {}
        folder = next((str(each) for each in Path(path).parents if each.name in _INSTALLED), None)
        if name == package:
            beside = folder or str(Path(path).parents[path.endswith("/__init__.py")])
            version = self._installed_in(beside).get(name.lower()) or held.get("__version__")
            if isinstance(version, str) and folder:
                return {name: str(version)}
        elif folder:
            return {}
        else:
            version = None
        # Only its code tells of a module with no version, and of a checkout, whose version seldom changes.
        code = f"code {zlib.crc32(Path(path).read_bytes()):08x}" if path.endswith(".py") else "compiled"
        return {name: f"{version} ({code})" if isinstance(version, str) else code}

    def _installed_in(self, folder: str) -> dict[str, str]:
        """One listing, where `importlib.metadata` would read several files of each package."""
        if folder not in self._listed:
            matches = (re.fullmatch(r"([^-]+)-([^-]+)\.dist-info", name) for name in os.listdir(folder))
            self._listed[folder] = {match[1].lower(): match[2] for match in matches if match}
        return self._listed[folder]

    def _compare(self, found: dict[str, str]) -> None:
        rank = self._rank
        if rank.config.attempt == 1:
            return
        history, before = History.of(rank.run), dict[str, set[str]]()
        trained = {each.number for each in history.attempts if each.made_progress and each.number < rank.config.attempt}
        for event in history.all(Imported):
            for name, version in event["versions"].items() if event["attempt"] in trained else ():
                before.setdefault(name, set()).add(version)
        changed = {name: now for name, now in found.items() if now not in before.get(name, [now])}
        if changes := [f"{name} was {min(before[name])} and is {now}" for name, now in sorted(changed.items())]:
            text = f"Since an earlier attempt, {words.some(changes)}. The rest of the run may compute differently."
            rank.notice(text, unverified=True, from_any_rank=True)
