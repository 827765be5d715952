"""Jobs that cannot run as one process on each rank."""

from hpcjobs.errors import InputError
from hpcjobs.spec.job import JobSpec, is_installed_program

# This only spares the wait in the queue. A rank notices any launcher as it starts its processes.
_LAUNCHERS = {
    **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), "SCRIPT.py"),
    **dict.fromkeys(("accelerate", "accelerate-launch", "accelerate.commands.launch"), "SCRIPT.py"),
    **dict.fromkeys(("deepspeed", "deepspeed.launcher.runner", "fabric"), "SCRIPT.py"),
    "trl": "trl.scripts.COMMAND",
}


def launcher_refusal(name: str) -> InputError | None:
    if name not in _LAUNCHERS:
        return None
    return InputError(
        f"{name} starts processes of its own, but hpcjobs already starts one for each GPU. Leave it and its options "
        f"out: hpcjobs submit {_LAUNCHERS[name]} --gpus N -- ARGS"
    )


def check_layout(spec: JobSpec) -> None:
    if spec.world_size == 1:
        return
    if is_installed_program(spec.script) and (refusal := launcher_refusal(str(spec.module))):
        raise refusal
    if not spec.torchrun_variables:
        raise InputError(
            f"torchrun_variables=false is for one process, but this job has {spec.world_size} ranks. Use --gpus 1 on "
            "one node, or leave the setting out."
        )
