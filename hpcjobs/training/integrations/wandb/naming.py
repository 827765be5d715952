"""Which of the earlier attempts' wandb runs is this one? They are told apart as fits are."""

from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.event_types import Event, WandbFinished, WandbStarted
from hpcjobs.runs.events import of_kind
from hpcjobs.training.rank.call_identity import choose_number, identify_call
from hpcjobs.training.rank.rank import Rank


class Naming:
    """Gives each call of `wandb.init` the id that it had in earlier attempts."""

    def __init__(self, rank: Rank, earlier: list[Event], code: int) -> None:
        """`code` counts the resumes that brought new code, after which places in the script say nothing."""
        self._rank, self._code = rank, code
        ours = [event for event in earlier if event.get("rank") == rank.number]
        started = of_kind(ours, WandbStarted)
        self._calls = {event["number"]: event["call"] for event in started if event["code"] == code}
        self._finished = {event["number"] for event in of_kind(ours, WandbFinished) if event["by_script"]}
        self._ids = {event["id"]: event["id"] for event in started}  # by what the script calls them
        self._next = 0
        self.finished_ids = {event["id"] for event in started if event["number"] in self._finished}

    def name(self, asked: str | None, fresh: str) -> tuple[str, dict[str, int | str]]:
        """Return the id for the present call of `wandb.init`, and what later attempts need to know the call by."""
        call = identify_call(self._rank.run.code, not self._rank.spec.find_loops)
        number = choose_number(call, self._next, self._calls, self._finished)
        self._next = number + 1
        # An id that the script makes up anew in each attempt is replaced by the first.
        wandb_id = self._ids.get(asked or "") or choose_once(
            self._rank.state, Choice.WANDB_ID, number, self._rank.number, value=asked or fresh
        )
        self._ids[asked or wandb_id] = self._ids[wandb_id] = wandb_id
        return wandb_id, {"number": number, "call": call, "code": self._code}
