"""Halving on `mnist` with real data, beside the full sweep, and beside Optuna's pruner on that sweep's curves."""

import os
import sys

from benchmarks.figures import row
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.metrics import read_series
from support.user import ROOT, User, real_data

SETTINGS, VALIDATIONS, METRIC = 81, 27, "val/loss"
# The highest learning rate, and the sampler's seed.
CASES = (("1e-2", 0), ("1e-2", 1), ("1e-2", 2), ("1e-1", 0), ("1e-1", 1))
# How many trials Optuna wants at a rung before it promotes one. Its default is 0.
BOOTSTRAP_COUNTS = (0, 3)


def sweep(user, rate, seed, *options):
    """Return each run's curve, and the steps that it has made."""
    fixed = [f"data={real_data('mnist')}", f"epochs={VALIDATIONS}", "profile_steps=0"]
    space = [f"lr=loguniform(1e-5,{rate})", "width=8,16,32", "batch_size=64,128,256"]
    options = [*options, "--samples", SETTINGS, "--seed", seed, "--cpus", 1, "--pack", os.cpu_count()]
    options += [word for flag, texts in (("--set", fixed), ("--sweep", space)) for t in texts for word in (flag, t)]
    runs = user.submit_group("mnist", *options)
    user.run("wait", "last")
    histories = {run: History.of(RunFolder(run.folder)) for run in runs}
    curves = [read_series(RunFolder(run.folder), each, 10**6)[METRIC].curve for run, each in histories.items()]
    return curves, [(each.step + each.steps_redone, each.completed) for each in histories.values()]


def by_optuna(curves, bootstrap_count):
    sys.path.append(str(ROOT / ".venv" / "peer-optuna"))
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.SuccessiveHalvingPruner(1, reduction_factor=3, bootstrap_count=bootstrap_count)
    study, made = optuna.create_study(pruner=pruner), []
    for curve in curves:
        trial = study.ask()
        for validation, (_, value) in enumerate(curve, 1):
            trial.report(value, validation)
            if validation < len(curve) and trial.should_prune():
                break
        is_whole = validation == len(curve)
        study.tell(trial, value) if is_whole else study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        made.append((curve[validation - 1][0], is_whole))
    return made


def judged(curves, made):
    """Return the place in the full sweep of the best run that was trained to its end, and the share of the steps."""
    order = sorted(range(len(curves)), key=lambda number: min(value for _, value in curves[number]))
    place = next((place for place, number in enumerate(order, 1) if made[number][1]), None)
    return place, sum(steps for steps, _ in made) / sum(curve[-1][0] for curve in curves)


def in_words(place, share):
    return f"place {place} for {share:.1%}" if place else f"no run finished, for {share:.1%}"


def measure(lab, root):
    (root.folder / "local").mkdir()
    user = User(root.folder / "local")
    for rate, seed in CASES:
        curves, _ = sweep(user, rate, seed)
        parts, made = sweep(user, rate, seed, "--halving", f"{METRIC}:min")
        assert all(part == curve[: len(part)] for part, curve in zip(parts, curves, strict=True))
        place, share = judged(curves, made)
        theirs = (f"bootstrap {n}: {in_words(*judged(curves, by_optuna(curves, n)))}" for n in BOOTSTRAP_COUNTS)
        title = f"Halving of {SETTINGS} settings, rates up to {rate}, sampler seed {seed}"
        beside, is_met = f"Optuna, {'; '.join(theirs)}", place <= 3 and share <= 0.15
        yield row(title, in_words(place, share), beside, "", "place ≤ 3 for ≤ 15%", is_met)
