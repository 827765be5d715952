"""The resolved description of a job, as stored in its run folder."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAX_RUNS = 1000  # from one submit
# What torchrun sets, and so does hpcjobs for each rank.
TORCHRUN_VARIABLES = (
    *("RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE", "GROUP_WORLD_SIZE"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_USE_AGENT_STORE"),
)


@dataclass(frozen=True)
class JobSpec:
    """The settings of `options.py` after merging, with paths absolute and placeholders filled.

    Older run folders lack newer fields, so every new field needs a default.
    """

    name: str
    script: str
    code: str
    workdir: str
    scratch: str
    python: str
    seed: int
    scheduler: str
    args: list[str] = field(default_factory=list)
    params: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    nodes: int = 1
    spare_nodes: int = 0
    gpus: int = 0
    gpu_model: str | None = None
    gpu_option: str = "gres"
    task_per_gpu: bool = False
    cpus: int | None = None
    mem: int | None = None  # megabytes
    time: int = 4 * 3600  # seconds
    time_min: int | None = None  # seconds
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    mail: str | None = None
    sbatch: dict[str, str] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)
    batch_script: str | None = None
    local_dir: str | None = None
    host_suffix: str = ""
    requeue: bool = True
    prefer_successor: bool = True
    device: str = "auto"
    deterministic: bool = False
    checkpoint_every: str = "auto"
    keep_checkpoints: int = 3
    memory_checkpoints: str = "auto"
    restart: bool = True
    restart_args: list[str] = field(default_factory=list)
    copy_checkpoints: bool = True
    max_restarts: int = 3
    max_attempts: int = 500
    start_method: str = "auto"
    allow_copies: bool = False
    torchrun_variables: bool = True
    rehearsal: bool = False
    strategy: str | None = None
    internet: bool | None = None
    requires: list[str] = field(default_factory=list)
    prepare: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)  # run folders
    group: str | None = None  # the id of its sweep or pipeline
    position: int = 0  # in that group
    swept: dict[str, str] = field(default_factory=dict)  # its values in a sweep, as they were typed
    at_once: int | None = None
    pack: int | None = None  # runs on each GPU
    packed_request: dict[str, Any] = field(default_factory=dict)  # the gpus, cpus and mem of the job that they share
    halving: str | None = None  # METRIC:min or METRIC:max
    rungs: str | None = None
    hang_timeout: str = "auto"
    stop_on_nan: bool | None = None  # None: it stops, but not in a loop that hpcjobs has found by itself
    find_loops: bool = True
    max_total_time: float = 60 * 86400  # seconds
    max_gpu_hours: float | None = None
    on_end: list[str] = field(default_factory=list)
    stage_in: list[str] = field(default_factory=list)
    stage_out: list[str] = field(default_factory=list)
    container: str | None = None
    container_runtime: str = "auto"
    container_python: str = "python3"
    container_mounts: list[str] = field(default_factory=list)
    module: str | None = None  # the name under which `script` runs, as with `python -m`
    borrowed_packages: str | None = None  # a folder of links to what `python` lacks of hpcjobs
    site: str | None = None
    allocation: str | None = None  # the Slurm job inside which a local run was submitted
    tasks_per_node: int | None = None  # ranks or srun's tasks, where they are not one for each GPU
    sized: list[str] = field(default_factory=list)  # which of nodes, gpus and ranks_per_node the user has set
    # For a target that starts the training itself: a launcher or other program, or the shell of `shell_file`.
    command: list[str] = field(default_factory=list)
    shell_file: str | None = None
    is_batch_file: bool = False
    shell_env: dict[str, str] = field(default_factory=dict)  # Slurm's variables that differ from our own job's
    streams: dict[str, str] = field(default_factory=dict)  # sbatch's --input, --output and --error
    from_run: str | None = None  # the folder of the run that `submit --from` named
    purge_after: float | None = None  # seconds
    keep_results: str | None = None
    user: str | None = None
    umask: int | None = None
    # The two names of a folder that holds `workdir`, if the user's shell came there through a link: real, and as typed.
    linked: list[str] = field(default_factory=list)
    expanded: dict[str, str] = field(default_factory=dict)  # variables that were read at submit, if it has `setup`
    filled_from: list[str] = field(default_factory=list)  # which of nodes and gpus the job file's values have used
    # Resources that the user left to us. They are worked out again when a resume changes the others.
    defaulted: list[str] = field(default_factory=list)

    @property
    def ranks_per_node(self) -> int:
        return self.tasks_per_node or max(self.gpus, 1)

    @property
    def processes_set(self) -> int | None:
        """Return how many processes a launcher starts on each node, if the user's settings say so."""
        if "ranks_per_node" in self.sized:
            return self.tasks_per_node
        return self.gpus if "gpus" in self.sized and self.gpus else None

    @property
    def is_submitits(self) -> bool:
        return Path(self.script).parent.name == "submitit_plugin"

    @property
    def has_setup(self) -> bool:
        """Return whether the job's environment may differ from the one that submits."""
        return bool(self.setup or self.batch_script)

    @property
    def allocated_nodes(self) -> int:
        """Spares need a queue to take nodes from, so a local run has none."""
        return self.nodes + (self.spare_nodes if self.scheduler == "slurm" else 0)

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node


def with_texts_changed(spec: JobSpec, change: Callable[[str], str]) -> JobSpec:
    """For a run, or its project, that has another path now."""

    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: changed(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, str) else value

    return JobSpec(**changed(vars(spec)))


def with_folder_moved(spec: JobSpec, old: str, new: str) -> JobSpec:
    folder = re.compile(rf"(?<![\w./-]){re.escape(old)}(?![\w.-])")
    return with_texts_changed(spec, lambda text: folder.sub(lambda _: new, text))


def import_root(script: Path, module: str | None) -> Path:
    """Return the folder that Python puts first on its path to run this script or module."""
    if is_installed_program(script):
        return script.parent
    return script.parents[module.count(".") + (script.name == "__main__.py")] if module else script.parent


def is_installed_program(script: Path | str) -> bool:
    """See `programs.py`. An upgrade may have moved it. A job with a `command` has that script too."""
    return Path(script).parts[-3:] == ("hpcjobs", "spec", "programs.py")
