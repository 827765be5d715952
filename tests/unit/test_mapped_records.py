import torch

from hpcjobs.node.memory_slots import Buffer
from hpcjobs.node.shared_state import anonymous_file
from hpcjobs.training.checkpoints.mapped_records import MappedRecords


def test_a_tensor_that_is_kept_outlives_its_slot_and_never_changes_it():
    buffer, records = Buffer(anonymous_file()), MappedRecords()
    stored = torch.arange(1 << 19)
    buffer.write(stored.numpy().tobytes(), 4160)
    kept, dropped = (records.read(buffer, 4160, stored.nbytes).view(torch.int64)[1:] for _ in range(2))
    kept[0] = -1
    assert torch.equal(dropped, stored[1:])
    del dropped
    records.detach()
    buffer.write(bytes(stored.nbytes), 4160)
    buffer.free()
    assert kept[0] == -1 and torch.equal(kept[1:], stored[2:])
