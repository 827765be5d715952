"""All about one run."""

import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcjobs import words
from hpcjobs.cli.output import labelled, next_step, request_in_words
from hpcjobs.cli.status_table import bar, remark
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.event_types import NodeGivenUp, NodeReplaced, OwnCheckpointsKept
from hpcjobs.runs.history import Attempt, State
from hpcjobs.runs.metrics import Curve, loss_name, sample_curve
from hpcjobs.schedulers import scheduler_named
from hpcjobs.status.run_status import RunStatus, Summary

_EXACTNESS = {
    "bitwise": "bit for bit, as far as checks show; `hpcjobs rehearse` tests more",
    "state": "the same state and data order; the same bits need --deterministic",
    "unverified": "not known to be exact; see the notes",
    "inexact": "not exact; see the notes",
}
_MOST_NODES, _MOST_METRICS, _MOST_FOLDERS = 16, 20, 6
_PLOT_WIDTH, _PLOT_HEIGHT = 66, 8


def detail(status: RunStatus) -> str:
    summary, history, entry = status.summary, status.history, status.entry
    metrics = [f"{name} = {words.number(value, 5)}" for name, value in summary.metrics.items()]
    above = [
        ("run", entry.id),
        (entry.group.kind if entry.group else "", entry.group and f"{entry.group.id}, as {entry.label}"),
        ("state", ": ".join(filter(None, [status.shown_state, remark(status) or status.reason]))),
        ("job", status.job_id),
        ("request", _request(status)),
        ("folder", entry.dir),
        ("kept in", summary.kept_in),
        *_command(status),
        ("loop", summary.loop),
        ("step", _progress(status)),
        ("checkpoint", _checkpoint(status)),
        ("in memory", _in_memory(status)),
        *_kept(status),
        *resuming(summary),
        *map(_attempt, history.attempts[-5:]),
        *_nodes(status.node_metrics.get("nodes", [])),
        *_spares(status),
        ("excluded", words.some(history.excluded_nodes)),
        *(("metric", text) for text in metrics[:_MOST_METRICS]),
        ("", f"and {len(metrics) - _MOST_METRICS} more" if metrics[_MOST_METRICS:] else ""),
    ]
    below = [*(("note", text) for text in summary.notices), ("next", next_step(status))]
    loss = loss_name(summary.metrics)
    curve = sample_curve(status.run, history, loss, most_rows=2000) if loss else []
    return "\n".join(filter(None, [labelled(above), _plot(str(loss), curve), labelled(below)]))


def resuming(summary: Summary) -> list[tuple[str, str | None]]:
    """Return how exact the run is, and what that rests on."""
    exactness, checked = _EXACTNESS.get(summary.exactness or ""), summary.checked
    if summary.resumable is False:
        return [("resuming", "hpcjobs cannot resume this script; a restart runs it from the top")]
    if not checked:
        return [("resuming", exactness), ("checked", exactness and "nothing yet; each resume checks itself")]
    parts = [f"the script's state ({words.count(checked['objects'], 'object')})"]
    parts += ["the data's batches"] if checked["batches"] else []
    # A step may have several losses, and one that was cut short has a loss but does not count as redone.
    parts += ["each loss that was computed again"] if checked["losses"] else []
    parts += [f"the length of {words.count(checked['epochs'], 'redone epoch')}"] if checked["epochs"] else []
    return [
        ("resuming", exactness),
        ("checked", f"in {words.count(checked['resumes'], 'resume')}: {', '.join(parts)}"),
        ("", checked["in_part"] and f"too large or too closed to compare in full: {words.some(checked['in_part'])}"),
    ]


def _request(status: RunStatus) -> str:
    """Slurm is asked, since `scontrol update` may have changed a job that waits."""
    is_live = status.job_id and status.job and status.job.alive
    now = scheduler_named(status.entry.scheduler).request_of(str(status.job_id)) if is_live else None
    return request_in_words(now or status.history.request_of(status.job_id))


def _command(status: RunStatus) -> list[tuple[str, str]]:
    try:
        spec = status.spec
    except HpcjobsError:
        return []  # `state` says that the folder is gone
    script = Path(spec.shell_file or spec.script)
    shown = script.relative_to(spec.workdir) if script.is_relative_to(spec.workdir) else script
    target = spec.command if spec.command and not spec.shell_file else [spec.module or str(shown)]
    spares = f" --spare-nodes {spec.spare_nodes}" if spec.spare_nodes else ""
    size = f"--nodes {spec.nodes}{spares} --gpus {':'.join(filter(None, [spec.gpu_model, str(spec.gpus)]))}"
    return [
        ("command", shlex.join([*target, *spec.args])),
        ("", f"in {spec.workdir}, with {size} --seed {spec.seed}"),
        ("on restart", shlex.join(spec.restart_args)),
        *_listed("outputs", status.outputs),
    ]


def _listed(label: str, paths: list[str]) -> Iterator[tuple[str, str]]:
    for number, path in enumerate(paths[:_MOST_FOLDERS]):
        yield "" if number else label, path
    if paths[_MOST_FOLDERS:]:
        yield "", f"and {len(paths) - _MOST_FOLDERS} more"


def _kept(status: RunStatus) -> Iterator[tuple[str, str]]:
    for event in status.history.all(OwnCheckpointsKept):
        if (folder := status.run.kept_after(event["after_attempt"])).is_dir():
            yield "kept", f"{folder.relative_to(status.run.path)}: {words.some(event['paths'])}"


def _spares(status: RunStatus) -> Iterator[tuple[str, str]]:
    history = status.history
    if status.state is State.RUNNING:
        yield "spares", words.some(history.standing_by)
    yield "replaced", words.some(f"{event['host']} by {event['spare']}" for event in history.all(NodeReplaced)[::-1])
    for event in [event for event in history.all(NodeGivenUp) if event.get("was_spare")][-3:]:
        yield "given up", f"spare {event['host']}: {event['reason']}"


def _attempt(attempt: Attempt) -> tuple[str, str]:
    step = "" if attempt.known_step is None else f"to step {attempt.known_step}; "
    return f"attempt {attempt.number}", step + (attempt.detail or "not ended")


def _progress(status: RunStatus) -> str | None:
    summary, forecast = status.summary, status.forecast
    if not summary.steps_known:
        return "not known" if summary.attempts else None
    text = (
        f"{summary.step} of {summary.total_steps} {bar(summary.step / summary.total_steps)}"
        if summary.total_steps
        else ""
    )
    parts = [text or str(summary.step), f"{summary.steps_redone} redone"]
    parts += [f"{words.number(forecast.steps_per_second, 3)} a second"] if forecast.steps_per_second else []
    parts += [f"{words.duration(forecast.seconds_left)} to go"] if forecast.seconds_left is not None else []
    return ", ".join(parts)


def _checkpoint(status: RunStatus) -> str | None:
    for checkpoint in reversed(list_checkpoints(status.run)):
        path = checkpoint.path(status.run)
        try:
            return f"{path.relative_to(status.run.path)}, {words.duration(time.time() - path.stat().st_mtime)} old"
        except OSError:
            continue  # the job has just replaced it
    return None


def _in_memory(status: RunStatus) -> str | None:
    attempts = status.history.attempts
    step = attempts[-1].step_in_memory if attempts and status.state is State.RUNNING else None
    return None if step is None else f"a checkpoint of step {step}"


def _nodes(nodes: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    fullest = sorted(nodes, key=lambda node: -node.get("memory", 0)) if nodes[_MOST_NODES:] else nodes
    for node in fullest[:_MOST_NODES]:
        text = f"{node['host']}: memory {words.size(node.get('memory', 0))}"
        text += f" of {words.size(node['memory_limit'])}" if node.get("memory_limit") else ""
        if gpus := node.get("gpus"):
            busy = "/".join("?" if gpu[0] is None else str(gpu[0]) for gpu in gpus)
            text += (
                f"; GPUs {busy}% busy, up to {max(gpu[1] for gpu in gpus) / 1024:.1f} of {gpus[0][2] / 1024:.0f} GiB"
            )
        yield "node", text if gpus else f"{text}; no GPU in use"
    if nodes[_MOST_NODES:]:
        yield "", f"and {len(nodes) - _MOST_NODES} more nodes, which use less memory"


def _plot(name: str, curve: Curve) -> str:
    if len(curve) < 2:
        return ""
    first, last = curve[0][0], curve[-1][0]
    bins: dict[int, list[float]] = {}
    for step, value in curve:
        bins.setdefault((step - first) * (_PLOT_WIDTH - 1) // (last - first), []).append(value)
    means = {column: sum(value / len(values) for value in values) for column, values in bins.items()}
    low, high = min(means.values()), max(means.values())
    grid = [[" "] * _PLOT_WIDTH for _ in range(_PLOT_HEIGHT)]
    for column, mean in means.items():
        grid[round((high / 2 - mean / 2) / (high / 2 - low / 2 or 1) * (_PLOT_HEIGHT - 1))][column] = "*"
    labels = [words.number(high, 3), *[""] * (_PLOT_HEIGHT - 2), words.number(low, 3)]
    rows = [f"{label:>10} |{''.join(row)}".rstrip() for label, row in zip(labels, grid, strict=True)]
    steps = f"{'':12}step {first}".ljust(12 + _PLOT_WIDTH - len(str(last))) + str(last)
    return "\n".join([f"{'curve':12}{words.plain(name)[:_PLOT_WIDTH]}", *rows, steps])
