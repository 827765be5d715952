"""A metric's history is thinned, but never of its best value."""

import pytest

from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.metrics import read_series
from support import forked
from support.user import SCRIPTS


@pytest.mark.parametrize(("adapter", "faults"), [("plain", ""), ("plain", "kill@step:336"), ("lightning", "")])
def test_the_extremes_of_a_metric_are_kept(tmp_path, adapter, faults):
    outcome = forked.run(tmp_path, SCRIPTS / "peaks.py", [adapter], faults, ["checkpoint_every=334steps"])
    assert outcome.attempts == 1 + bool(faults) and outcome.digest, outcome.log
    run = RunFolder(next(tmp_path.glob("runs/*")))
    series = read_series(run, History.of(run), most_points=1000)
    assert (series["score"].lowest, series["score"].highest) == (-9, 9)
    if adapter == "plain":
        assert series["val_acc"].highest == 0.9
        assert [step for step, _ in series["val_acc"].curve] == list(range(5, 401, 5))
    else:
        assert len(series["score"].curve) < 200
        assert {(333, 9), (377, -9)} <= set(read_series(run, History.of(run), most_points=10)["score"].curve)
