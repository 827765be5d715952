"""Record the versions of what the script has imported, and name any that an earlier attempt trained without."""

import os
import platform
import re
import sys
import zlib
from pathlib import Path
from types import ModuleType

from hpcjobs import files, words
from hpcjobs.debug import ignoring
from hpcjobs.runs.event_types import Imported
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files.record import is_below
from hpcjobs.training.rank.rank import Rank

GPU = "the GPU"


class ImportedVersions:
    """Rank 0 looks at the modules, and each node's first rank at its GPU."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._modules = 0
        self._unversioned = {"hpcjobs", "sitecustomize", "__main__", "__mp_main__", *sys.stdlib_module_names}
        self._seen: set[str] = set()
        self._listed: dict[str, dict[str, str]] = {}
        self._pending = {"Python": platform.python_version()} if rank.number == 0 else {}
        self._own = tuple(f"{each}/" for each in (os.path.realpath(rank.run.path), rank.run.path))

    def watch_torch(self, torch: ModuleType) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        needs_name = self._rank.on_gpu and self._rank.local_rank == 0

        def note_gpu() -> None:
            nonlocal needs_name
            if needs_name and torch.cuda.is_initialized():  # asking would start it
                self._pending[GPU], needs_name = torch.cuda.get_device_name(), False
            self.update()

        def after_step(*_: object) -> None:
            if self._modules != len(sys.modules):
                torch.compiler.disable(note_gpu)()  # the script may have compiled its optimizer's step

        register_optimizer_step_post_hook(after_step)

    def update(self) -> None:
        self._modules, found, self._pending = len(sys.modules), self._pending, {}
        if os.getpid() != self._rank.pid:
            return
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
        held = object.__getattribute__(module, "__dict__")  # getattr would make a lazy module load
        path = held.get("__file__")
        if package in self._unversioned or not isinstance(path, str) or path.startswith(self._own):
            return {}
        is_installed, version = "-packages/" in path, None
        if not is_installed and is_below(path, self._rank.spec.code):
            return {}  # it is frozen
        if name == package:
            folder = Path(path).parents[path.endswith("/__init__.py")]
            version = self._installed_in(str(folder)).get(name.lower()) or held.get("__version__")
        if is_installed and (name != package or isinstance(version, str)):
            return {name: str(version)} if version else {}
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
        if trained and not before:  # a run of an earlier release has only the list of its first job's packages
            listed = re.findall(r"(?m)^(.+)==(.+)$", files.read_text(rank.run.packages))
            before = {name: {version} for name, version in listed if re.fullmatch(r"\d\S*", found.get(name, ""))}
        changed = {name: now for name, now in found.items() if now not in before.get(name, [now])}
        if changes := [f"{name} was {min(before[name])} and is {now}" for name, now in sorted(changed.items())]:
            rank.lower(Reason.VERSIONS_CHANGED, changes=words.some(changes))
