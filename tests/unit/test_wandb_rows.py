import pytest
from wandb.proto.wandb_internal_pb2 import Record

from hpcjobs.runs.wandb import records as wandb_records
from hpcjobs.training.integrations.wandb.rows import Rows, Stage


def attempt(journal, stored, repeats=True):
    """Start an attempt whose wandb run holds the rows in `stored`, and adds to them."""
    rows = Rows(journal, Stage("fit 0"), first_step=0, repeats=repeats)

    def send(step, row):
        stored.append((step, {key: value for key, value in row.items() if key != "_timestamp"}))

    rows.connect(send, stored[-1][0] + 1 if stored else 0, {})
    return rows


def train(rows, steps):
    for step in steps:
        rows.log({"loss": step}, 10 * step, None)
        rows.log({"rate": step}, None, False)


@pytest.mark.parametrize("lost", ["nothing", "wandb's end", "the journal's end"])
def test_rows_with_the_scripts_own_steps_come_out_as_without_a_kill(tmp_path, lost):
    journal, stored = tmp_path / "rows.jsonl", []
    rows = attempt(journal, stored)
    train(rows, range(3))
    checkpoint, journal_then = rows.state_dict(), journal.read_bytes()
    train(rows, range(3, 6))
    rows.disconnect()
    if lost == "wandb's end":
        del stored[1:]
    if lost == "the journal's end":
        journal.write_bytes(journal_then + b'{"step": 2')

    rows = attempt(journal, stored)
    rows.load_state_dict(checkpoint)
    train(rows, range(3, 8))
    rows.commit()
    rows.disconnect()
    assert stored == [(10 * step, {"loss": step, "rate": step}) for step in range(8)]


def test_a_row_that_only_a_later_attempt_logs_displaces_none(tmp_path):
    journal, stored = tmp_path / "rows.jsonl", []
    rows = attempt(journal, stored)
    rows.log({"loss": 0}, None, None)
    checkpoint = rows.state_dict()
    rows.log({"loss": 1}, None, None)
    rows.disconnect()

    rows = attempt(journal, stored)
    rows.log({"resumed": True}, None, None)
    rows.load_state_dict(checkpoint)
    for step in (1, 2):
        rows.log({"loss": step}, None, None)
    rows.disconnect()
    assert stored == list(enumerate([{"loss": 0}, {"loss": 1}, {"resumed": True}, {"loss": 2}]))


def test_a_file_is_read_across_blocks_from_any_record_and_up_to_a_torn_end(tmp_path):
    records = [Record(uuid="x" * size) for size in (32740, 5, 100_000, 1, 40_000)]
    wandb_records.write(path := tmp_path / "run.wandb", records)
    read = list(wandb_records.read(path))
    assert [record for record, _ in read] == records
    for number, (_, offset) in enumerate(read):
        assert list(wandb_records.read(path, offset)) == read[number + 1 :]
    path.write_bytes(path.read_bytes()[:-9])
    assert list(wandb_records.read(path)) == read[:-1]
