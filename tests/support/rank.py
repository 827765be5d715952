"""A real Rank in the test's own process, with a run folder and shared memory but no launcher."""

from hpcjobs import files
from hpcjobs.control.plan import plan
from hpcjobs.node.memory_slots import Slot
from hpcjobs.node.rank_config import RankConfig
from hpcjobs.node.shared_state import SharedState
from hpcjobs.training.rank.rank import Rank


def make_rank(monkeypatch, *settings, world_size=1):
    [planned] = plan("train.py", {}, list(settings), [], local=True)
    files.make_folder(planned.run.path)
    planned.run.write_spec(planned.spec)
    config = RankConfig(
        str(planned.run.path), 1, "cpu", False, [], 30, None, SharedState.create(1).descriptor, world_size=world_size
    )
    config.memory_slots.extend(Slot.create(1).descriptors for _ in range(2))
    return Rank(config, planned.run)
