"""What a launcher tells a rank."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

# torch prefers the last two on ROCm.
VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class CommandConfig(TypedDict):
    """For a rank of one of the Python commands that the job's shell or launcher runs."""

    number: int
    part: int  # 0, or which of its calls of `mp.spawn`
    words: list[str]  # the script, or -m and the module, and then the arguments
    withheld: dict[str, str]  # torchrun's variables, if the script does not get them


@dataclass(frozen=True)
class RankConfig:
    run_dir: str
    attempt: int
    device: str  # cuda, rocm or cpu
    has_bf16: bool
    notices: list[str]
    warning_seconds: float | None  # from a preemption's signal to the kill; None without Slurm
    rehearsal_pass: str | None
    shared_state: int  # a file descriptor
    stack_file: int = 2  # the descriptor to which it dumps its stack
    with_restart_args: bool = False
    known_loops: Any = field(default_factory=dict)  # a `KnownLoops` of runs/history.py
    memory_slots: list[list[int]] = field(default_factory=list)  # each one's descriptors, by local rank
    memory_ran_out: bool = False  # in an earlier attempt on this node
    secrets_file: int | None = None  # the descriptor to which it reports what its log must not show
    number: int = 0
    local_rank: int = 0
    world_size: int = 1
    nodes: int = 1
    command: CommandConfig | None = None

    @property
    def descriptors(self) -> list[int]:
        slots = (each for slot in self.memory_slots for each in slot)
        return [self.shared_state, self.stack_file, *filter(None, [self.secrets_file]), *slots]

    def renumbered(self, new: Mapping[int, int]) -> "RankConfig":
        """For a process that has got the descriptors through a socket."""
        return dataclasses.replace(
            self,
            shared_state=new[self.shared_state],
            stack_file=new[self.stack_file],
            secrets_file=self.secrets_file and new[self.secrets_file],
            memory_slots=[[new[each] for each in slot] for slot in self.memory_slots],
        )

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "RankConfig":
        return cls(**json.loads(text))
