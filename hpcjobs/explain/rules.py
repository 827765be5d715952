"""What `why` knows. To teach it more, add a row.

Texts may use {run}, {host}, {more_memory}, {by} and the pattern's named groups.
"""

from typing import NamedTuple

from hpcjobs.errors import ErrorCode
from hpcjobs.node.error_kinds import GPU_MEMORY
from hpcjobs.runs.history import Cause
from hpcjobs.spec.expansion import UNSET


class Explanation(NamedTuple):
    name: str
    pattern: str  # searched in the error, and then in the lines around it
    meaning: str
    next_step: str


_RESUME = "`hpcjobs resume {run}`"
_THEN_RESUME = "then `hpcjobs resume {run} --current-code`."
FROM_THE_TOP = "A resume starts this script from the top. Arguments that make it load its checkpoint go after `--`."
_HOST_MEMORY = Explanation(
    "host_memory",
    r"oom[-_]kill|OUT_OF_MEMORY|Exceeded \w+ memory limit|\bMemoryError|Cannot allocate memory|can't allocate memory",
    "The node ran out of host memory, not GPU memory.",
    "`hpcjobs resume {run} --mem {more_memory}`. Fewer loader workers would need less, too.",
)

# For what other programs print, and for the line with which stored batch scripts report a failed set-up.
# The first that matches counts.
BY_TEXT = [
    Explanation(
        "unset_variable",
        rf"(?P<name>\w+): {UNSET}",
        "The job file uses ${name}, which is not set in the job, even after `setup`.",
        "Export it and resume the run, or set it in `setup`. For a dollar sign as text, write $$ and submit again.",
    ),
    Explanation(
        "changed_variable",
        r"setup has changed (?P<name>\w+), which the job file took",
        "`setup` gives ${name} another value than your shell had, and the script's arguments hold your shell's.",
        "Submit again with it unset, as in `env -u {name} hpcjobs submit …`, and the job's own value is used.",
    ),
    Explanation(
        "purged",
        r"(?P<what>.*); was scratch purged\? (?P<way_out>.+)",
        "Files that it needs were removed: {what}.",
        "{way_out}.",
    ),
    Explanation(
        "no_workdir",
        r"line \d+: cd: (?P<path>.*): (No such file|Permission denied)",
        "The job's first node cannot enter {path}.",
        "Submit from a folder that the compute nodes have under the same name.",
    ),
    Explanation(
        "setup_failed",
        r"a set-up line failed with status \d+: (?P<line>.*)",
        "The set-up line `{line}` failed, so the job never got to the script.",
        "Try that line on a compute node, fix `setup` in the job file or site profile, and submit again.",
    ),
    Explanation(
        "gpu_memory",
        GPU_MEMORY,
        "A GPU ran out of memory, not the host.",
        "Halve the batch size and double accumulate_grad_batches, or use bf16-mixed or a sharding strategy, "
        f"{_THEN_RESUME} Or move to larger GPUs: `hpcjobs resume {{run}} --gpus MODEL:N`.",
    ),
    Explanation(
        "shared_memory",
        r"Bus error|insufficient shared memory|unable to (allocate|open|write to).*(shared memory|/torch_)",
        "The loader's workers ran out of shared memory.",
        "Use fewer workers or a lower prefetch_factor, or `hpcjobs resume {run} --mem {more_memory}`.",
    ),
    _HOST_MEMORY,
    Explanation(
        "disk_full",
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing",
        "A disk or your quota is full.",
        f"Free some space (`hpcjobs clean` shows what it could), then {_RESUME}.",
    ),
    Explanation(
        "not_writable",
        r"Read-only file system|Permission denied|Operation not permitted",
        "A file or folder is read-only, or closed to you.",
        f"Check its owner, mode and mount, then {_RESUME}.",
    ),
    Explanation(
        "device_map",
        r"loaded with `device_map='auto'` in any distributed mode",
        "The script spreads one model over all GPUs, but hpcjobs starts a rank for each GPU.",
        "`hpcjobs resume {run} --ranks-per-node 1` gives one process all of them.",
    ),
    Explanation(
        "gpu_kernel",
        r"device-side assert|illegal (memory access|instruction) was encountered|(CUDA|HIP) error: misaligned address",
        "A GPU kernel failed on the script's data: most often a label or index that is out of range.",
        "The traceback may point at a later line; `hpcjobs resume {run} --set env.CUDA_LAUNCH_BLOCKING=1` shows "
        f"the real one. Fix it, {_THEN_RESUME}",
    ),
    Explanation(
        "no_hpcjobs",
        r"No module named '?hpcjobs|python[\d.]*: (not found|No such file)|execve\(\): .*No such file",
        "The job's Python, or hpcjobs in it, is not to be found on the compute node.",
        "Install hpcjobs in the environment that `setup` activates, on a disk that the nodes share.",
    ),
    Explanation(
        "missing_module",
        r"No module named '(?P<module>[\w.]+)'",
        "The job's Python has no module {module}.",
        f"Install it in the job's environment, then {_RESUME}. If it is your own, add --current-code.",
    ),
    Explanation(
        "missing_file",
        r"FileNotFoundError(?:.*No such file or directory)?:? ?(?P<path>.*)",
        "A file is missing: {path}",
        "Relative paths start from the folder that you submitted from, and the nodes must share that disk. "
        f"Put the file there, then {_RESUME}.",
    ),
    Explanation(
        "unused_parameters",
        r"parameters that were not used in producing|Expected to have finished reduction",
        "Some parameters had no part in the loss, so DDP got no gradients for them.",
        f"Use all of them, or set strategy='ddp_find_unused_parameters_true', {_THEN_RESUME}",
    ),
    Explanation(
        "no_internet",
        r"Name or service not known|Temporary failure in name resolution|Network is unreachable|LocalEntryNotFound",
        "The script tried to reach a host that compute nodes cannot.",
        "Download on the login node, with `prepare:` in the job file, and submit again.",
    ),
    Explanation(
        "segmentation_fault",
        r"SIGSEGV|Segmentation fault",
        "A segmentation fault: compiled code crashed, under the innermost Python line below.",
        f"Look for an extension built against another torch or CUDA. Rebuild it, then {_RESUME}.",
    ),
    Explanation(
        "collective_timeout",
        r"collective operation timeout|Timed out waiting \d+ms|Connection (closed|reset) by|nccl(Remote|System)Error",
        "A collective failed though no rank is known to have: the network failed, or a rank was late or had left.",
        "`hpcjobs logs {run} --rank all --tail 50` shows what each did last. Every rank must make the same calls.",
    ),
]

BY_CAUSE = {
    Cause.OUT_OF_MEMORY: _HOST_MEMORY,
    Cause.NON_FINITE: Explanation(
        "non_finite_loss",
        "",
        "Training diverged: the loss is not finite. The last healthy checkpoint is kept.",
        f"Lower the learning rate, clip gradients or check that batch's data, {_THEN_RESUME}",
    ),
    Cause.HUNG: Explanation(
        "hang",
        "",
        "Training stood still, so the ranks were ended. Every rank's stack is in its log.",
        "If the script needs that long, `hpcjobs resume {run} --hang-timeout 1h`.",
    ),
    Cause.BAD_NODE: Explanation("bad_node", "", "A node failed its checks.", "Tell the help desk about {host}."),
    Cause.NODE_LOST: Explanation("node_lost", "", "A node died under the job.", f"{_RESUME}."),
    Cause.PREEMPTED: Explanation("preempted", "", "A job of higher priority preempted it.", f"{_RESUME}."),
    Cause.REQUEUED: Explanation("requeued", "", "You or an administrator requeued its job.", f"{_RESUME}."),
    Cause.TIME_LIMIT: Explanation(
        "time_limit", "", "Its allocation reached the time limit.", "`hpcjobs resume {run} --time …`."
    ),
    Cause.CANCELLED: Explanation("cancelled", "", "It was cancelled{by}.", f"Go on with {_RESUME}."),
    Cause.SIGNALLED: Explanation("signalled", "", "Something other than Slurm signalled it to stop.", f"{_RESUME}."),
    Cause.COLLIDED: Explanation("collided", "", "It was stopped before it touched another run's file.", f"{_RESUME}."),
    Cause.OWN_RANKS: Explanation(
        "own_ranks", "", "The script starts its ranks itself, so it now runs only once.", f"{_RESUME}."
    ),
    Cause.LOOP: Explanation(
        "loop", "", "It was started again for the sake of its training loop.", f"{_RESUME}, or --set find_loops=false."
    ),
    Cause.PAUSED: Explanation("paused", "", "Halving paused it.", f"{_RESUME} trains it to its end."),
    Cause.SQUEEZED: Explanation(
        "squeezed", "", "It ran out of the memory that it shared with other runs.", "A lower --pack avoids that."
    ),
    Cause.BUDGET: Explanation("budget", "", "It used up a budget.", f"{_RESUME} starts its budgets afresh."),
}

BY_CODE: dict[str | None, Explanation] = {
    ErrorCode.NO_GPUS: Explanation(
        "no_gpus",
        "",
        "Slurm granted GPUs that torch cannot use.",
        f"Install a torch built for them or load their module in `setup`, then {_RESUME}; `hpcjobs doctor` checks it.",
    ),
    ErrorCode.COPIES: Explanation(
        "copies",
        "",
        "The script is written for one process, so its ranks each ran the same training.",
        "`hpcjobs resume {run} --gpus 1 --nodes 1`, or `hpcjobs resume {run} --set allow_copies=true`.",
    ),
    ErrorCode.NESTED_LAUNCH: Explanation(
        "nested_launch",
        "",
        "The script starts ranks of its own, and did so once on each of the job's ranks.",
        "Submit it so that it runs once on each node, as the message says.",
    ),
    ErrorCode.COMMANDS: Explanation(
        "commands",
        "",
        "The shell file could not be brought back to where it was interrupted.",
        "Change it as the message says, then `hpcjobs resume {run} --current-code`.",
    ),
    ErrorCode.LAYOUTS: Explanation(
        "layouts",
        "",
        "The script fits on different numbers of devices, but a job has one layout.",
        "Have it fit once, and submit it with --sweep gpus=…, as the message says.",
    ),
    ErrorCode.LIBRARY: Explanation(
        "library_version",
        "",
        "hpcjobs cannot work with the version of a library in the job's environment.",
        f"Install the version that the message names, then {_RESUME}.",
    ),
}

STARTED_AGAIN = Explanation(
    "started_again",
    "",
    "The script fails only because it was started again: an earlier attempt got past this place with the same code. "
    "Most likely it refuses a folder or a name that it made then, or misses a file that it has moved or removed.",
    "Let it accept what it finds (exist_ok=True, or the library's option to overwrite, such as force_reset=True), or "
    f"take a new name at each start; hpcjobs puts its checkpoints there. Change that, {_THEN_RESUME}",
)
# Errors that a second start may cause too.
NOT_THE_ROOT = ("missing_file",)

# For when no text matches.
OTHERWISE = {
    Cause.SCRIPT_ERROR: Explanation(
        "script_error", "", "The script failed with an error of its own.", f"Fix it, {_THEN_RESUME}"
    ),
    Cause.TRANSIENT: Explanation(
        "transient", "", "The network, a file system or a device failed.", f"{_RESUME} once it is back."
    ),
    Cause.RANK_KILLED: Explanation(
        "rank_killed", "", "A process was killed from outside; hpcjobs does not know by what.", f"{_RESUME}."
    ),
    Cause.NOT_SAVED: Explanation(
        "not_saved", "", "Its result, or a copy of its checkpoints, could not be saved.", f"Fix that, {_THEN_RESUME}"
    ),
    Cause.CANNOT_LAUNCH: Explanation(
        "cannot_launch", "", "The job could not run the script.", f"Fix that, then {_RESUME}."
    ),
}
# For a job that ended with no word from its supervisor, by Slurm's state.
BY_JOB_STATE = {"NODE_FAIL": Cause.NODE_LOST, "TIMEOUT": Cause.TIME_LIMIT, "PREEMPTED": Cause.PREEMPTED}
UNKNOWN = Explanation(
    "unknown",
    "",
    "hpcjobs does not know why. All that it found is below.",
    f"{_RESUME} tries again. `hpcjobs collect {{run}}` packs everything for the help desk.",
)
