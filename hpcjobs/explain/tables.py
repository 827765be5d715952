"""Several runs side by side, for the terminal, the page and a CSV file. Each table's first row is its head."""

import csv
import io
import re
from collections.abc import Sequence

from hpcjobs import words
from hpcjobs.explain.comparison import ReportRow, is_one_sweep, percent
from hpcjobs.explain.ranking import Ranking
from hpcjobs.runs.metrics import is_held_out, loss_name

Table = list[list[str]]
MOST_METRICS = 4
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def short_name(line: ReportRow, lines: Sequence[ReportRow]) -> str:
    entry = line.status.entry
    is_one_group = all(each.status.entry.group == entry.group for each in lines)
    return entry.id.removeprefix(f"{entry.group.id}-") if entry.group and is_one_group else entry.id


def _best(line: ReportRow, name: str, ranking: Ranking | None) -> float | None:
    return ranking.value(line) if ranking and name == ranking.metric else line.best_of(name)


def _metrics(lines: Sequence[ReportRow], ranking: Ranking | None) -> list[str]:
    """The one that ranks comes first, and then the same on other data, such as test/acc after val/acc."""

    def measure(name: str) -> str:
        return re.sub(r"(?i)^(val[a-z]*|test|eval)[^a-z]*", "", name)

    names = list(dict.fromkeys(name for line in lines for name in line.best))
    first = [ranking.metric] if ranking else []
    names.sort(key=lambda name: (measure(name) not in map(measure, first), not is_held_out(name)))
    return list(dict.fromkeys([*first, *names]))


def _heading(name: str, lines: Sequence[ReportRow], ranking: Ranking | None) -> str:
    is_given = ranking and name == ranking.metric and not ranking.is_guess
    return f"best {name}" if is_given or any(line.knows_direction(name) for line in lines) else f"lowest {name}"


def results(lines: Sequence[ReportRow], ranking: Ranking | None) -> Table:
    names = _metrics(lines, ranking)
    shown = [name for name in names if is_held_out(name) or (ranking and name == ranking.metric)][:MOST_METRICS]
    shown = shown or list(filter(None, [loss_name(names)]))
    table = [["RUN", "STATE", *lines[0].parameters, *(_heading(name, lines, ranking) for name in shown)]]
    for line in lines:
        figures = ("-" if (value := _best(line, name, ranking)) is None else words.number(value) for name in shown)
        table.append([short_name(line, lines), line.status.state.value, *line.parameters.values(), *figures])
    return table


def means(ranking: Ranking | None) -> Table:
    if not (ranking and (rows := ranking.means)):
        return []
    table = [[*rows[0].parameters, "SEEDS", f"mean {ranking.metric}", "STD"]]
    for row in rows:
        deviation = "-" if row.deviation is None else words.number(row.deviation, 2)
        table.append([*row.parameters.values(), str(row.runs), words.number(row.mean), deviation])
    return table


def speeds(lines: Sequence[ReportRow]) -> Table:
    """A sweep in which every run has the same hardware is no scaling study, and gets none."""

    def figure(value: float | None) -> str:
        return "-" if value is None else words.number(value, 3 if value < 1000 else 6)

    hardware = {(s.nodes, s.gpus, s.gpu_model, s.cpus, s.partition, s.strategy) for s in (each.spec for each in lines)}
    if is_one_sweep(lines) and len(hardware) == 1:
        return []
    table = [["RUN", "STEPS/S", "SAMPLES/S", "SPEED-UP", "EFFICIENCY", "GPU-H", "USEFUL"]]
    for line in lines:
        costs = line.costs
        rates = map(figure, (costs.steps_per_second, line.samples_per_second, line.speed_up))
        cost = [figure(costs.gpu_hours), percent(costs.useful_share)]
        table.append([short_name(line, lines), *rates, percent(line.efficiency), *cost])
    return table


def as_csv(lines: Sequence[ReportRow], ranking: Ranking | None) -> str:
    names = _metrics(lines, ranking)
    own = ["run", "state", "steps", "steps_per_second", "gpu_hours"]
    parameters = [f"args.{name}" if name in (*own, *names) else name for name in lines[0].parameters]
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_not_a_formula, [*own[:2], *parameters, *names, *own[2:]]))
    for line in lines:
        status, costs = line.status, line.costs
        texts = map(_not_a_formula, [status.entry.id, status.state.value, *line.parameters.values()])
        figures = (_best(line, name, ranking) for name in names)
        steps = status.summary.step if status.summary.steps_known else None
        writer.writerow([*texts, *figures, steps, costs.steps_per_second, costs.gpu_hours])
    return text.getvalue()


def _not_a_formula(text: str) -> str:
    """A spreadsheet computes a cell that begins so, quoted or not. A leading apostrophe marks it as text."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not is_number(text) and text != "-"
    return f"'{text}" if is_formula or text.startswith(("\t", "\r")) else text
