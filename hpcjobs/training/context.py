"""What a script may ask about the run that it is in."""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec import places
from hpcjobs.training.frameworks.loop.loop import Loop
from hpcjobs.training.rank.rank import Place, Rank


@dataclass(frozen=True)
class Context:
    """A process's place in its run, as `hpcjobs.context()` returns it."""

    rank: int
    local_rank: int
    world_size: int
    attempt: int  # from 1
    run_dir: Path
    scratch: Path
    local_dir: Path  # on this node's own disk, until the allocation ends

    @property
    def checkpoint_dir(self) -> Path:
        """A folder that lasts for the whole run. A file saved there counts as progress."""
        state = Rank.current.state if Rank.current else RunFolder(self.run_dir)
        return files.make_folder(state.checkpoints)

    @property
    def should_stop(self) -> bool:
        """Whether to save and exit now. The script is then started again.

        Once torch.distributed is initialized, all ranks get the same answer, so all of them must ask
        at the same points, such as once a step. Inside a fit it is always False, as hpcjobs saves and stops there.
        """
        rank = Rank.current
        if rank is None or rank.place is Place.IN_A_FIT:
            return False
        rank.record.stop_aware, rank.steers_itself = True, "it asks should_stop"
        rank.timer.own_step()
        stop = rank.asked_to_stop
        if "torch" in sys.modules:
            from hpcjobs.training.rank.cpu_group import CpuGroup

            stop = bool(CpuGroup().vote(stop).result()[0])
        if stop:
            rank.record.script_was_told = rank.record.signalled = True
        return stop

    def loop(self, **objects: Any) -> Loop:
        """Return the iterators with which a plain training loop is saved, stopped and resumed exactly.

        Name the modules and the optimizers, as in `loop(model=model, optimizer=optimizer)`. What else the script's
        variables hold, such as a scheduler or a running loss, is found without being named.
        """
        if Rank.current:
            Rank.current.steers_itself = "it has a context().loop"
        return Loop(objects)


def context() -> Context:
    """Return this process's place in its run. Outside hpcjobs, the run folder is the current one."""
    rank = Rank.current  # srun and `mp.spawn` set no such variables
    env = {**(rank.command["withheld"] if rank and rank.command else {}), **os.environ}
    return Context(
        rank=int(env.get("RANK", 0)),
        local_rank=int(env.get("LOCAL_RANK", 0)),
        world_size=int(env.get("WORLD_SIZE", 1)),
        attempt=int(env.get("HPCJOBS_ATTEMPT", 1)),
        run_dir=Path(env.get("HPCJOBS_RUN_DIR") or Path.cwd()),
        scratch=Path(env.get("HPCJOBS_SCRATCH") or places.find_scratch()),
        local_dir=Path(env.get("HPCJOBS_LOCAL_DIR") or tempfile.gettempdir()),
    )
