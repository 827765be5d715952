"""What a launcher tells a rank, beyond torchrun's variables."""

import dataclasses
import json
from dataclasses import dataclass, field

# torch prefers the last two on ROCm.
VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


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
    memory_slots: list[list[int]] = field(default_factory=list)  # each one's descriptors, by local rank
    memory_ran_out: bool = False  # in an earlier attempt on this node
    secrets_file: int | None = None  # the descriptor to which it reports what its log must not show

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "RankConfig":
        return cls(**json.loads(text))
