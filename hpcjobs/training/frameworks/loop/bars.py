"""The counts of progress bars. A bar is no part of the script's state, but a loop may read its count."""

import sys
from typing import Any

from hpcjobs.training.script_state.script_state import ScriptState


def _named(state: ScriptState, module: str, cls: str) -> dict[str, Any]:
    return state.find_by_name(getattr(sys.modules[module], cls)) if module in sys.modules else {}


def counts_of(state: ScriptState) -> dict[str, Any]:
    counts: dict[str, Any] = {name: getattr(bar, "n", 0) for name, bar in _named(state, "tqdm.std", "tqdm").items()}
    for name, progress in _named(state, "rich.progress", "Progress").items():
        counts[name] = {
            task.id: {"description": task.description, "total": task.total, "completed": task.completed}
            | {
                "visible": task.visible,
                **{key: each for key, each in task.fields.items() if type(each) in (int, float, str)},
            }
            for task in progress.tasks
        }
    return counts


def put_back(state: ScriptState, counts: dict[str, Any]) -> None:
    for name, bar in _named(state, "tqdm.std", "tqdm").items():
        bar.n = bar.last_print_n = counts.get(name, getattr(bar, "n", 0))
    for name, progress in _named(state, "rich.progress", "Progress").items():
        if (tasks := counts.get(name)) is None:
            continue
        while max(progress.task_ids, default=-1) < max(tasks, default=-1):  # the script holds their numbers
            progress.add_task(**tasks[max(tasks)])
        for task in progress.task_ids:
            progress.update(task, **tasks[task]) if task in tasks else progress.remove_task(task)
