"""What a run's spare nodes cost, and what they saved."""

from dataclasses import dataclass

from hpcjobs import words
from hpcjobs.explain.costs import Costs, Span
from hpcjobs.runs.event_types import AllocationStarted, NodeReleased, NodeReplaced
from hpcjobs.runs.history import History


@dataclass(frozen=True)
class SpareCosts:
    idle_node_hours: float
    idle_gpu_hours: float
    replacements: int
    estimated_seconds_saved: float  # if each replacement had waited for an allocation as long as the run's others did

    @property
    def text(self) -> str:
        idle = (
            f"{self.idle_gpu_hours:.3g} GPU-hours" if self.idle_gpu_hours else f"{self.idle_node_hours:.3g} node-hours"
        )
        if not self.replacements:
            return f"Spare nodes stood idle for {idle}, and none was needed."
        return (
            f"Spare nodes stood idle for {idle}, and replaced {words.count(self.replacements, 'node')}. "
            f"That saved an estimated {words.duration(self.estimated_seconds_saved)}, by the mean wait in the queue."
        )


def spare_costs(history: History, costs: Costs) -> SpareCosts | None:
    """Return None for a run that never had a spare."""
    starts = [start for start in history.all(AllocationStarted) if start.get("spares")]
    if not starts:
        return None
    node_seconds = gpu_seconds = 0.0
    for start in starts:
        own = (span for span in costs.spans if span.job_id == start["job_id"])
        span = min(own, key=lambda span: abs(span.start - start.get("since", start["time"])))
        idle = sum(_idle_until(spare, span, history) - span.start for spare in start["spares"])
        node_seconds += idle
        gpu_seconds += idle * start.get("gpus", 0) / len(start["hosts"])
    replacements = len(history.all(NodeReplaced))
    saved = replacements * costs.seconds["queue"] / len(costs.spans)
    return SpareCosts(node_seconds / 3600, gpu_seconds / 3600, replacements, saved)


def _idle_until(spare: str, span: Span, history: History) -> float:
    ends = [event["time"] for event in history.all(NodeReplaced) if event["spare"] == spare]
    ends += [event["time"] for event in history.all(NodeReleased) if event["host"] == spare]
    return min([span.end, *(end for end in ends if end >= span.start)])
