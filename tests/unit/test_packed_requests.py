"""What `--pack` and `--halving` ask for, and refuse."""

import dataclasses
from pathlib import Path

import pytest

from hpcjobs.control.plan import plan, scripts_to_queue
from hpcjobs.errors import InputError
from hpcjobs.explain.axes import Axis
from hpcjobs.runs.packs import places_of_workers
from hpcjobs.schedulers.slurm_commands import parse_node_kinds
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.packing import job_spec, with_packed_request
from hpcjobs.spec.settings import as_assignments

SPEC = JobSpec("grid/1", "train.py", ".", ".", ".", "python", 0, "slurm", gpus=1, cpus=8, mem=1000, pack=4)


def planned(flags, *sweeps, job="", assignments=()):
    Path("job.yaml").write_text(f"script: train.py\n{job}")
    return plan("job.yaml", flags, assignments, [], local=True, sweeps=sweeps)


def request(sharing="NO", **changes):
    kinds = parse_node_kinds(f"gpu*|3|64|64000|9:00:00|gpu:a100:4|{sharing}")
    job = job_spec(with_packed_request(dataclasses.replace(SPEC, **changes), kinds))
    return job.gpus, job.cpus, job.mem


def test_what_the_user_asks_for_is_for_each_run_and_a_default_is_shared():
    assert request() == (1, 32, 4000) and request(defaulted=["cpus", "mem"]) == (1, 8, 1000)
    assert request("EXCLUSIVE") == request(sbatch={"exclusive": "true"}) == (4, 16, 16000)
    assert request(sbatch={"exclusive": "user"}) == request()
    with pytest.raises(InputError, match=r"--mem is for each run, so a job of 4 needs .* --mem to 15200M"):
        request(mem=20000)


@pytest.mark.parametrize(
    ("runs", "at_once", "places"), [(200, None, [None] * 4), (5, None, [None] * 2), (200, 10, [4, 4, 2]), (3, 99, [4])]
)
def test_there_are_a_few_jobs_unless_at_once_says_otherwise(runs, at_once, places):
    assert places_of_workers(dataclasses.replace(SPEC, at_once=at_once), runs) == places


@pytest.mark.parametrize("key", ["pack", "halving", "rungs"])
def test_a_sweep_or_a_parameter_keeps_its_key(key):
    assert [each.spec.args for each in planned({}, f"{key}=1,2")] == [[f"--{key}", "1"], [f"--{key}", "2"]]
    job = f"params: {{{key}: 0}}\nargs: ['{{{{ {key} }}}}']\n"
    assert [each.spec.args for each in planned({"pack": "3"}, f"{key}=1,2", job=job)] == [["1"], ["2"]]
    [one] = planned({}, job=job, assignments=[f"{key}=5"])
    assert one.spec.args == ["5"] and getattr(one.spec, key) is None


def test_rungs_may_be_a_list():
    for how in ({"job": "rungs: [5, 15]\n"}, {"assignments": as_assignments({"rungs": [5, 15]})}):
        spec = planned({"halving": "a: MIN"}, "n=1,2", **how)[0].spec
        assert (spec.halving, spec.rungs) == ("a:min", "5,15")


def test_off_turns_off_what_a_job_file_has():
    job = "pack: 4\nhalving: a:min\nrungs: 10\n"
    spec = planned({"pack": "off", "halving": "off", "gpus": "2"}, "seed=1,2", job=job)[0].spec
    assert (spec.pack, spec.halving) == (None, None)


def test_a_job_has_only_the_search_paths_of_its_runs_and_they_must_agree():
    job = "env: {PYTHONPATH: src}\nvariants: [{name: a, env: {CKPT_PATH: a.pt}}, {name: b}]\n"
    assert [job_spec(each.spec).env for each in planned({"pack": "2"}, job=job)] == [{"PYTHONPATH": "src"}] * 2
    with pytest.raises(InputError, match="differ in a search path"):
        planned({"pack": "2"}, "env.PYTHONPATH=a,b")


def test_a_job_file_that_packs_still_makes_a_single_run_and_a_dry_run_shows_the_shared_job():
    assert planned({}, job="pack: 4\nhalving: a:min\n")[0].spec.pack is None
    [script] = scripts_to_queue(planned({"pack": "2"}, "n=1,2,3"))
    assert "/workers/" in script


@pytest.mark.parametrize(
    ("flags", "sweeps", "message"),
    [
        ({"pack": "2"}, [], "--pack is for a sweep"),
        ({"pack": "0"}, ["n=1,2"], "pack"),
        ({"pack": "2", "gpus": "2"}, ["n=1,2"], "add --gpus 1"),
        ({"pack": "2", "nodes": "2"}, ["n=1,2"], "on one node"),
        ({"pack": "2"}, ["time=1h,2h"], "differ in time"),
        ({"halving": "val/loss"}, ["n=1,2"], "like val/loss:min"),
        ({"halving": "a:min"}, ["seed=1,2"], "at most in their seed"),
        ({"rungs": "10"}, ["n=1,2"], "add, say, --halving"),
        *(({"halving": "a:min", "rungs": text}, ["n=1,2"], "rising") for text in ("0", "5,5", "10%,50", "100%", "x")),
    ],
)
def test_refusals(flags, sweeps, message):
    with pytest.raises(InputError, match=message):
        planned(flags, *sweeps)


@pytest.mark.parametrize(
    ("name", "values", "ticks"),
    [
        ("acc", [0.113, 0.974], ["0.2", "0.4", "0.6", "0.8"]),
        ("gap", [-31, 1701], ["0", "500", "1000", "1500"]),
        ("lr", [1.3e-5, 0.11], ["0.0001", "0.001", "0.01", "0.1"]),
        ("optim.lr", [0.001, 0.006], ["0.001", "0.002", "0.005"]),
        ("acc", [0.99999905, 0.99999945], ["0.9999991", "0.9999992", "0.9999993", "0.9999994"]),
        ("flat", [3, 3], ["3"]),
        ("huge", [-1.7e308, 1.7e308], ["-1e+308", "0", "1e+308"]),
    ],
)
def test_ticks_are_round(name, values, ticks):
    assert list(Axis.around(name, values).ticks) == ticks
