"""The winner of a sweep, in `report` and `clean`, from recorded runs."""

import csv
import io
import json
import os
import re
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner

from hpcjobs import files
from hpcjobs.cli.main import main
from hpcjobs.cli.output import report_queued
from hpcjobs.cli.status_table import table
from hpcjobs.control.plan import plan
from hpcjobs.runs import index
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.runs.event_types import AttemptStarted, Ended, FitStarted, ScriptCheckpoint, Submitted
from hpcjobs.runs.events import EventWriter
from hpcjobs.status.observe import observe


def record(sweeps, metrics, states=(), args=(), **monitored):
    """Each run logs its `metrics` at step 1, and worse ones at step 2. A state of None leaves it running."""
    plans, now = plan("train.py", {"name": "grid"}, [], args, local=True, sweeps=sweeps), time.time()
    for number, (planned, values) in enumerate(zip(plans, metrics, strict=True)):
        run = planned.run
        run.write_spec(planned.spec)
        name, group = planned.spec.name, planned.group
        index.add(index.IndexEntry(str(run.path), name, "local", now, "other", group, planned.label, number))
        events = EventWriter(run, "test", generation=0, job_id="7")
        events.write(Submitted)
        if (state := dict(states).get(number, "completed")) == "pending":
            continue
        events.write(AttemptStarted, attempt=1, hosts=["a"], world_size=1, checkpoint_mark=0)
        worse = {name: value + (1 if "loss" in name else -1) for name, value in values.items()}
        rows = (json.dumps({"step": step, "metrics": each}) + "\n" for step, each in enumerate([values, worse], 1))
        files.write_text(run.metrics(1), "".join(rows))
        for path in (Checkpoint(0, 1).path(run), Checkpoint(0, 2, True).path(run), run.outputs / "epoch=0.ckpt"):
            files.write_text(path, "weights")
        files.link(run.best, path)
        events.write(ScriptCheckpoint, path=str(path), fit=0, step=1, **monitored)
        if state:
            events.write(Ended, state=state, reason="a long reason " * 20)
    return [planned.run for planned in plans]


def hpcjobs(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def rows_of(*options):
    return list(csv.DictReader(io.StringIO(hpcjobs("report", "--csv", *options).stdout_bytes.decode(), newline="")))


SCORES = [{"val/loss": loss, "val/acc": acc, "val/gain": -acc} for loss, acc in ((3, 0.9), (1, 0.5), (2, 0.7))]


@pytest.mark.parametrize(
    ("options", "monitored", "order", "said"),
    [
        ([], {}, "bca", "lowest val/loss, going by its name"),
        (["--sort", "val/acc"], {}, "acb", "highest val/acc, going by its name; --sort val/acc:min reverses"),
        (["--sort", "val/acc:min"], {}, "bca", "lowest val/acc."),
        ([], {"monitor": "val/gain", "mode": "max"}, "bca", "highest val/gain, as the script ranks it"),
        ([], {"monitor": "val/acc", "mode": "max"}, "acb", "highest val/acc, as the script"),
    ],
)
def test_the_order_and_what_is_said_of_it(options, monitored, order, said):
    runs = record(["model=a,b,c", "depth=3"], SCORES, **monitored)
    assert "".join(row["model"] for row in rows_of(*options)) == order
    text = hpcjobs("report", "grid", *options).stdout
    assert said in text and f"Winner: {runs['abc'.index(order[0])].id} (model={order[0]})" in text
    assert "depth" not in text and "SPEED-UP" not in text
    ranks = {row["id"]: row["rank"] for row in json.loads(hpcjobs("report", "--json", *options).stdout)}
    assert [ranks[run.id] for run in runs] == [order.index(name) + 1 for name in "abc"]
    assert options or list(ranks) == [run.id for run in runs]


def test_a_failed_run_does_not_win_and_a_live_one_only_so_far():
    runs = record(["model=a,b,c,d"], [*SCORES, {}], states={1: "failed", 2: None, 3: "pending"})
    assert [row["model"] for row in rows_of()] == ["c", "a", "b", "d"]
    assert f"Winner so far: {runs[2].id} (model=c), with val/loss 2. It is running." in hpcjobs("report").stdout
    assert "Did you mean 'val/acc'" in hpcjobs("report", "--sort", "val_acc", status=2).stderr


def test_the_mean_over_seeds_may_favour_another_setting():
    record(["lr=1e-3,1e-2", "seed=0,1"], [{"val/acc": acc} for acc in (0.9, 0.1, 0.7, 0.6)])
    text = hpcjobs("report").stdout
    assert re.search(r"1e-2 +2 +0.65 +0.071\n1e-3 +2 +0.5 +0.57\n", text)
    assert "(lr=1e-3, seed=0)" in text and "Best mean over seeds: lr=1e-2, with val/acc 0.65." in text


def test_a_parameter_that_the_script_ignores_is_named():
    record(["lr=1,2", "depth=1,2"], [{"loss": loss} for loss in (1, 2, 1, 2)])
    assert "No loss changes with lr;" in hpcjobs("report").stdout


def test_equal_runs_are_one_seed():
    runs = record(
        ["lr=1,2", "seed=0,1,2"], [{"val/loss": loss, "speed": n} for n, loss in enumerate([3, 3, 3, 1, 1, 2])]
    )
    text = hpcjobs("report").stdout
    assert re.search(r"\n2 +2 +1.5 +0.71\n1 +1 +3 +-\n", text)
    assert f"as another run: {runs[1].id}, {runs[2].id}, {runs[4].id}." in text


@pytest.mark.parametrize(
    ("metric", "values", "seeds", "counted"),
    [
        ("loss", [1, 1.000001], [5, 5], False),  # as on a GPU
        ("loss", [1, 1.000001], [5, 6], True),
        ("loss", [1, 1.1], [5, 5], True),
        ("loss", [1, 1], [5, 6], False),
        ("val/acc", [1, 1], [5, 6], True),
    ],
)
def test_the_seed_that_training_began_with_tells_equal_runs_from_close_ones(metric, values, seeds, counted):
    for run, seed in zip(record(["seed=0,1"], [{metric: value} for value in values]), seeds, strict=True):
        EventWriter(run, "rank0", generation=0).write(FitStarted, attempt=1, step=0, deterministic=False, seed=seed)
    assert ("SEEDS" in hpcjobs("report").stdout) is counted


@pytest.mark.parametrize(
    ("names", "is_highest"),
    [
        (["val/terrain_iou", "val/mIoU", "valAcc", "val/top5", "eval_rouge1", "val/f1", "val_gloss_accuracy"], True),
        (["val/top1_error", "valLoss", "val/score_loss", "val/RMSE", "val/laptops", "val/accumulated"], False),
    ],
)
def test_a_name_is_read_by_its_whole_words(names, is_highest):
    record(["model=a,b"], [dict.fromkeys(names, value) for value in (1, 2)])
    assert {rows_of("--sort", name)[0]["model"] for name in names} == {"b" if is_highest else "a"}


@pytest.mark.parametrize("sort", [[], ["--sort", "val/acc"], ["--sort", "val/win_rate"]])
def test_nothing_is_removed_or_exported_on_a_guessed_direction(sort):
    runs = record(["model=a,b"], [{"val/acc": value, "val/win_rate": value} for value in (1, 2)])
    for command in (["clean", "grid", "--keep-best", "1", "--yes"], ["export", "grid", "--best", "--out", "w.pt"]):
        assert ":max or --sort" in hpcjobs(*command, *sort, status=2).stderr
    assert all(run.best.exists() for run in runs) and not Path("w.pt").exists()


def test_the_scripts_own_direction_is_no_guess():
    runs = record(["model=a,b"], [{"val/win_rate": value} for value in (1, 2)], monitor="val/win_rate", mode="max")
    hpcjobs("clean", "grid", "--keep-best", "1", "--yes")
    assert [run.best.exists() for run in runs] == [False, True]


def test_values_stay_text_in_the_csv_file_and_on_the_page():
    typed = ["=1+1", "@SUM(A1)", "-2+3", 'say "a,b"\tc', "<script>é", "-1e-3", "0010"]
    values = ",".join(text.replace(",", "\\,").replace("\t", " ") for text in typed)
    record([f"+x={values}"], [{"val/loss": number, "=acc<b>": -1} for number in range(len(typed))])
    rows = rows_of("--html", "page.html")
    expected = ["'=1+1", "'@SUM(A1)", "'-2+3", 'say "a,b" c', "<script>é", "-1e-3", "0010"]
    assert [row["'+x"] for row in rows] == expected and rows[0]["'=acc<b>"] == "-1"
    assert not {"script", "b"} & {tag for tag, _ in tags_of("page.html")}


def tags_of(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(Path(page).read_text())
    return tags


def test_the_page_plots_the_metric_against_a_parameter():
    record(["lr=1e-4,1e-1,1e-3"], SCORES)
    hpcjobs("report", "--html", "page.html")
    dots = [(float(each["cx"]), float(each["cy"])) for _, each in tags_of("page.html") if each.get("class") == "run"]
    assert sorted(dots) == [(44, 0), (161.3, 85), (396, 170)]  # a third of the way, on a log scale


def test_separate_runs_show_only_the_argument_that_differs():
    shared = [f"option{number}=value" for number in range(30)]
    runs = [record([], [SCORES[0]], args=[*shared, f"model.lr={lr}"])[0].id for lr in (1, 2)]
    head = hpcjobs("report", *runs).stdout.splitlines()[0]
    assert head.split()[:4] == ["RUN", "STATE", "seed", "model.lr"] and len(head) < 100


def test_clean_keeps_the_best_and_what_a_resume_needs():
    worst, best, failed, live = record(["model=a,b,c,d"], [*SCORES, {"val/loss": 0}], states={2: "failed", 3: None})
    hpcjobs("clean", "grid", "--keep-best", "1", "--sort", "val/loss:min", "--yes")
    left = [len(list(run.path.rglob("*.ckpt"))) for run in (worst, best, failed, live)]
    assert left == [0, 4, 4, 4] and len(rows_of()) == 4
    hpcjobs("clean", "grid", "--keep-best", "1", "--sort", "val/acc:max", "--runs", "--yes")
    assert [entry.folder for entry in index.entries()] == [worst, live]


def test_clean_removes_nothing_where_there_is_no_best():
    runs = record(["model=a,b"], [{}, {}])
    assert "recorded a metric" in hpcjobs("clean", "grid", "--keep-best", "1", "--runs", "-y", status=2).stderr
    assert all(run.best.exists() for run in runs)


@pytest.mark.parametrize("failures", [2, 25])
def test_a_watched_sweep_fits_the_screen(failures):
    states = dict.fromkeys(range(5, 5 + failures), "failed") | {35: None} | dict.fromkeys(range(36, 60), "pending")
    runs = record([f"n={','.join(map(str, range(60)))}"], [{}] * 60, states)
    lines = table(observe(index.entries()), fold=False, screen=os.terminal_size((80, 24))).splitlines()
    assert 20 < len(lines) < 24 and max(map(len, lines)) <= 80
    assert lines[0].startswith(f"60 runs: {failures} failed, 1 running, 24 pending") and lines[2].startswith(runs[5].id)
    listed = [line.split()[0] for line in lines if line.startswith("grid-")]
    assert runs[35].id in listed and lines[-1].startswith(f"and {60 - len(listed)} more")


def test_a_long_submit_counts_the_runs_that_it_does_not_list(capsys):
    record([f"n={','.join(map(str, range(30)))}"], [{}] * 30)
    report_queued(index.entries(), index.entries(), "Submitted", wait=False, follow=False, as_json=False)
    said = capsys.readouterr().out
    assert said.count("(n=") == 20 and "and 10 more" in said
