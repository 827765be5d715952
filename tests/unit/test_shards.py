import gzip
from pathlib import Path
from unittest import mock

import pytest
import webdataset
from hypothesis import assume, given
from hypothesis import strategies as st

import hpcjobs
from hpcjobs.data.order import ShardOrder
from hpcjobs.errors import InputError
from support.shards import write_shards


def batches_by_rank(counts, world, batch_size, shuffle, epoch=0):
    order = ShardOrder(counts, batch_size, shuffle, seed=0, drop_last=False)
    order.set_epoch(epoch)
    result = []
    for rank in range(world):
        with mock.patch.object(order, "_place", return_value=(rank, world)):
            result.append(list(order))
            assert len(result[-1]) == len(order)
    return result


@given(st.lists(st.integers(0, 30), min_size=1, max_size=40), st.integers(1, 8), st.integers(1, 9), st.booleans())
def test_every_sample_once_and_as_many_batches_on_each_rank(counts, world, batch_size, shuffle):
    assume(sum(counts) >= world)
    ranks = batches_by_rank(counts, world, batch_size, shuffle)
    seen = sorted(number for batches in ranks for batch in batches for number in batch)
    assert all(1 <= len(batch) <= batch_size for batches in ranks for batch in batches)
    # Batches of one cannot always give both: training keeps the equal count, evaluation every sample.
    if batch_size > 1 or shuffle:
        assert len({len(batches) for batches in ranks}) == 1
    if batch_size > 1 or not shuffle:
        assert seen == list(range(sum(counts)))


def test_the_order_changes_with_the_epoch_but_not_with_the_world_size():
    def first_24(world, epoch):
        return {
            n for batches in batches_by_rank([50, 50], world, 12 // world, True, epoch) for b in batches[:2] for n in b
        }

    assert first_24(1, 0) == first_24(4, 0) != first_24(4, 1)


def test_samples_are_what_webdataset_reads(tmp_path):
    write_shards(tmp_path, [3, 0, 4])
    pattern = f"{tmp_path}/part-{{0..2}}.tar"
    theirs = webdataset.WebDataset(pattern, shardshuffle=False).decode()
    keys = ("__key__", "__url__", "cls", "txt")
    for _ in ("scanned", "from the cached index"):
        ours = [sample for batch in hpcjobs.data.shards(pattern, batch_size=2, collate=list) for sample in batch]
        assert ours == [{key: sample[key] for key in keys} for sample in theirs]


def test_shards_that_cannot_be_read_are_explained(tmp_path):
    write_shards(tmp_path, [3])
    Path("zipped.tar").write_bytes(gzip.compress(Path("part-0.tar").read_bytes()))
    for path, message in (("zipped.tar", "Unpack compressed"), ("part-{0..1}.tar", "part-1.tar: No such file")):
        with pytest.raises(InputError, match=message):
            hpcjobs.data.shards(path, batch_size=1)
