"""The launchers that we know by name. Every Python of a job reads this, so it imports nothing."""

# Any other command that calls one of these is taken over too, only later and so more slowly.
LAUNCHERS = frozenset(
    {
        *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
        *("accelerate", "accelerate-launch", "accelerate.commands.launch", "accelerate.commands.accelerate_cli"),
        *("deepspeed", "ds", "deepspeed.launcher.runner", "fabric", "trl"),
    }
)
