"""A resume that has gone wrong says so. A file that is not the run's alone is never cut."""

import pytest

from support import forked
from support.user import SCRIPTS

SCRIPT = SCRIPTS / "resume_cases/switched_off.py"


def killed(folder, *args):
    """It goes back from step 9 to step 7."""
    outcome = forked.run(folder, SCRIPT, args, "kill@9", ["checkpoint_every=7steps"])
    assert outcome.digest and outcome.attempts == 2, outcome.log
    return outcome


def test_with_every_part_it_is_plain_pythons_result(tmp_path):
    outcome = killed(tmp_path / "cut", "nothing")
    assert (outcome.digest, outcome.exactness) == (forked.plain(tmp_path / "plain", SCRIPT, ["nothing"]), "bitwise")
    assert [path.read_text() for path in tmp_path.glob("cut/runs/*/taken-back/**/table.csv")] == ["8\n9\n"]


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ("generator", "The python generator did not come back"),
        ("optimizer", "optimizer.state is not as it was"),
        ("position", "gave other batches"),
        ("state", "seen did not come back"),
        ("file", "table.csv could not be put back"),
    ],
)
def test_each_part_that_is_left_out_is_named(tmp_path, part, named):
    # After a warning no step is redone, so no loss can give it away.
    outcome = killed(tmp_path, part) if part == "file" else forked.run(tmp_path, SCRIPT, [part], "term@9")
    assert outcome.exactness != "bitwise" and any(named in each for each in outcome.notices), outcome


def test_a_table_that_was_there_before_keeps_every_row(tmp_path):
    (table := tmp_path / "out/table.csv").parent.mkdir()
    table.write_text("theirs\n")
    outcome = killed(tmp_path, "nothing")
    assert table.read_text().split() == ["theirs", *map(str, [*range(1, 10), *range(8, 13)])]
    assert outcome.exactness == "unverified" and "not this run's alone" in outcome.notices[-1]


def test_a_table_that_has_lost_rows_is_not_padded(tmp_path):
    outcome = killed(tmp_path, "nothing", "torn")
    assert b"\0" not in (tmp_path / "out/table.csv").read_bytes()
    assert outcome.exactness == "inexact" and "is gone" in outcome.notices[-1]


def test_files_past_the_limit_are_said_to_be(tmp_path):
    outcome = killed(tmp_path, "nothing", "many")
    assert outcome.exactness == "unverified" and "has written over" in outcome.notices[-1]
