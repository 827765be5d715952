"""Every setting, once. Job files, site profiles, flags and the reference page all come from here."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hpcjobs.errors import did_you_mean
from hpcjobs.redaction import is_secret_name
from hpcjobs.spec import values
from hpcjobs.spec.filling import TAG
from hpcjobs.spec.job import TORCHRUN_VARIABLES, JobSpec

Written = str | list[str] | dict[str, str]


@dataclass(frozen=True)
class Option:
    name: str
    parse: Callable[[Any], Any]
    help: str
    shape: type | tuple[type, ...] = str
    flag: str | None = None  # the flag's metavar; empty for a switch, None where there is no flag
    is_path: bool = False  # relative to the file that names it
    one_for_list: bool = False  # a single value stands for a list of one
    # Job files that are older than the setting may have a parameter of this name, which stays theirs.
    added_later: bool = False

    @property
    def description(self) -> str:
        return self.help.replace("{default}", str(getattr(JobSpec, self.name, "")).lower())


# They say how a sweep is run, so a sweep's key of the same name is never theirs.
OF_A_SWEEP = ("pack", "halving", "rungs")

# These would break supervision or repeat a setting. Each maps to the setting to use, if there is one.
OUR_SBATCH_OPTIONS = {
    "job-name": "name",
    "cpus-per-task": "cpus",
    "cpus-per-gpu": "cpus",
    "gpus-per-node": "gpus",
    "gpus-per-task": "gpus",
    "mail-user": "mail",
    "no-requeue": "requeue",
    **{name: name for name in ("nodes", "gpus", "mem", "time", "partition", "account", "qos")},
    **{name: name for name in ("constraint", "requeue")},
    "ntasks-per-node": "task_per_gpu",
    **dict.fromkeys(("ntasks", "output", "error", "open-mode", "chdir")),
    **dict.fromkeys(("array", "wrap", "wait", "test-only", "clusters")),
}


def _sbatch(written: dict[str, str]) -> dict[str, str]:
    options = {}
    for key, value in written.items():
        name = key.removeprefix("--").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise ValueError(f"has {key!r}, which is not the long name of an sbatch option")
        if name in OUR_SBATCH_OPTIONS:
            ours = OUR_SBATCH_OPTIONS[name]
            fix = f"use the setting {ours!r}" if ours else "remove it"
            raise ValueError(f"may not set --{name}, which hpcjobs manages; {fix}")
        options[name] = warning_signal(value) if name == "signal" else value and values.line(value)
    return options


def warning_signal(text: str) -> str:
    """Whichever signal is asked for, the supervisor gets the one that it takes for a warning. USR2 is its cancel."""
    if not (match := re.fullmatch(r"(?:(R?)B?R?:)?\w+(@[0-9]{1,5})?", text.strip())):
        raise ValueError(f"has the signal {text!r}; write it like USR1@90")
    return f"{match[1] or ''}B:USR1{match[2] or ''}"


def _env(written: dict[str, str]) -> dict[str, str]:
    for name in written:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"has {name!r}, which is not a valid name for a variable")
        if name in (*TORCHRUN_VARIABLES, "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS"):
            raise ValueError(
                f"may not set {name}, which hpcjobs sets for each rank; remove it. To run one process without RANK "
                "and the like, as plain `python` does, use --ranks-per-node 1"
            )
        _refuse_secret(name)
    return written


def _refuse_secret(name: str) -> None:
    if is_secret_name(name):
        raise ValueError(
            f"has {name}, which looks like a secret and would be stored in the run folder; "
            "export it in your shell instead, and the job inherits it"
        )


def _setup(written: list[str]) -> list[str]:
    # `export HF_TOKEN=$(cat ~/.token)` stores nothing.
    for name in re.findall(r"""(\w+)=["']?[\w-]""", "\n".join(written)):
        _refuse_secret(name)
    return [line.replace("\r\n", "\n") for line in written]


def _memory(text: str) -> int | None:
    return None if text.strip().lower() == "none" else values.megabytes(text)


def _module(text: str) -> str:
    if not all(part.replace("-", "_").isidentifier() for part in text.split(".")):
        raise ValueError(f"must be a name as `python -m` takes it, like package.train, not {text!r}")
    return text


def _required(written: list[str]) -> list[str]:
    for name in written:
        if name not in OPTIONS and name != "gpu_model":
            raise ValueError(f"has {name!r}, which is not a setting")
    return written


def _command(written: str | list[str]) -> list[str]:
    """Split before placeholders are filled, so that a value stays one word whatever it holds."""
    if isinstance(written, list):
        return written
    tags = iter(TAG.findall(written))
    try:
        words = [re.sub("\0", lambda _: next(tags, "\0"), word) for word in shlex.split(TAG.sub("\0", written))]
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {str(error).lower()}") from None
    if operators := {"|", "||", "&&", ";", ">", ">>", "<", "&"}.intersection(words):
        raise ValueError(f"runs without a shell, so {operators.pop()} means nothing; name a script instead")
    return words


def _modules(written: list[str]) -> list[str]:
    for name in written:
        if not name.isidentifier():
            raise ValueError(f"has {name!r}; name modules as you would import them")
    return written


def _params(written: dict[str, str]) -> dict[str, str]:
    for name in written:
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", name):
            raise ValueError(f"has {name!r}; name parameters with letters, digits, '_', '.' and '-'")
        is_taken = canonical(name) in OPTIONS and not OPTIONS[canonical(name)].added_later
        if is_taken or name in BUILT_IN_PLACEHOLDERS or name.startswith("stages."):
            raise ValueError(f"has {name!r}, a name that hpcjobs already uses; rename the parameter")
    return written


_ALL = [
    Option("name", values.line, "The run's name. Default: the name of the target's file.", flag="TEXT"),
    Option("script", values.path, "The Python script, shell script or batch file to run.", is_path=True),
    Option("module", _module, "Instead of a script: a module, to run as `python -m` does, or an installed command."),
    Option("args", list, "The script's arguments. Those after `--` are added to them.", list),
    Option("params", _params, "Values for `{{ placeholders }}`, which `--set` can change.", dict),
    Option("inputs", list, "Parameters that name paths, which must exist when you submit.", list, one_for_list=True),
    Option("requires", _modules, "Python modules that must be installed when you submit.", list, one_for_list=True),
    Option(
        "prepare",
        _command,
        "A command that runs on the login node before the job queues, to download into `{{ cache }}`.",
        (str, list),
    ),
    Option(
        "after",
        list,
        "Runs that must complete first. In a stage: earlier stages; default: the one before.",
        list,
        one_for_list=True,
    ),
    Option("at_once", values.whole_number(1), "The most runs of a sweep in the queue or running at once.", flag="N"),
    Option(
        "pack",
        values.or_off(values.whole_number(1, 256)),
        "Let a sweep's runs share a few jobs, N at a time on each GPU; without GPUs, N in each job. Or `off`.",
        flag="N",
        added_later=True,
    ),
    Option(
        "halving",
        values.or_off(values.objective),
        "Pause a sweep's losers by this metric. A third goes on at each rung. Or `off`.",
        flag="METRIC:min|max",
        added_later=True,
    ),
    Option(
        "rungs",
        values.rungs_text,
        "Where halving compares runs: at steps like 500,1500, or at shares of a run like 10%,30%. "
        "Default: by its length and validations.",
        (str, list),
        flag="A,B",
        added_later=True,
    ),
    Option("env", _env, "Environment variables for the job.", dict),
    Option("description", values.prose, "One line about a template, shown by `hpcjobs templates`."),
    Option(
        "code",
        values.path,
        "The folder of which the run keeps a snapshot. Default: the script's project.",
        is_path=True,
    ),
    Option("nodes", values.whole_number(1), "Number of nodes. Default: {default}.", flag="N"),
    Option(
        "spare_nodes",
        values.whole_number(0),
        "Further nodes that stand by, to replace a dead or bad one without queueing again. Default: {default}.",
        flag="N",
        added_later=True,
    ),
    Option(
        "gpus",
        values.gpus,
        "GPUs per node, one rank each, like 4 or a100:4. 0 is one CPU rank a node. "
        "Default: 1 where the partition has any.",
        flag="N",
    ),
    Option(
        "ranks_per_node",
        values.whole_number(1, 100),
        "Processes on each node. 1 gives one process all of its GPUs. Default: one for each GPU.",
        flag="N",
        added_later=True,
    ),
    Option(
        "gpu_option", values.one_of("gres", "gpus-per-node"), "How sbatch is asked for GPUs: gres, or gpus-per-node."
    ),
    Option(
        "task_per_gpu",
        values.boolean,
        "`true` asks Slurm for a task for each GPU, as some sites demand. Default: {default}.",
        added_later=True,
    ),
    Option("cpus", values.whole_number(1), "CPUs per rank. Default: its GPUs' share of a node.", flag="N"),
    Option(
        "mem",
        _memory,
        "Memory per node, like 64G; `none` leaves it to the site. Default: the GPUs' share.",
        flag="SIZE",
    ),
    Option(
        "time",
        values.walltime,
        "Length of each allocation: 12:00:00, 2-00:00:00, 90m, 12h or minutes. The run takes as many "
        "as it needs. Default: 4h, or the partition's limit.",
        flag="TIME",
    ),
    Option(
        "time_min",
        values.walltime,
        "The shortest allocation worth having. Slurm may then shorten one, to start it sooner.",
        flag="TIME",
        added_later=True,
    ),
    Option("partition", values.line, "Slurm partition.", flag="NAME"),
    Option("account", values.line, "Slurm account.", flag="NAME"),
    Option("qos", values.line, "Slurm quality of service.", flag="NAME"),
    Option("constraint", values.line, "Node features that the job needs.", flag="TEXT"),
    Option("mail", values.line, "Address that Slurm mails when a job ends or fails.", flag="ADDRESS"),
    Option("sbatch", _sbatch, "Further sbatch options by long name; `true` for a switch.", dict),
    Option(
        "setup", _setup, "Shell lines to run first: `module load`, `conda activate`, `source`.", list, one_for_list=True
    ),
    Option(
        "python",
        values.line,
        "The interpreter. Default: `python` if `setup` activates an environment, "
        "a uv project's, or the one that submits.",
    ),
    Option(
        "batch_script",
        values.path,
        "A Jinja file that extends the batch script which hpcjobs writes.",
        is_path=True,
        added_later=True,
    ),
    Option(
        "site", values.line, "A site profile's name or path. Default: $HPCJOBS_SITE, or the cluster's.", flag="NAME"
    ),
    Option("clusters", list, "In a site profile: the clusters on which it applies by itself.", list, one_for_list=True),
    Option("required", _required, "In a site profile: settings that every job must have.", list, one_for_list=True),
    Option("scratch", values.path, "Shared scratch folder. Default: found by convention.", is_path=True),
    Option(
        "purge_after",
        values.duration,
        "The age at which the site deletes files from scratch, like 30d. `status` warns before that.",
        added_later=True,
    ),
    Option(
        "keep_results",
        values.path,
        "A folder on lasting storage, to which a completed run and its results are copied.",
        is_path=True,
        added_later=True,
    ),
    Option("local_dir", values.line, "Node-local folder. Its variables are expanded on the node."),
    Option(
        "stage_in",
        list,
        "Files, folders and archives to copy or unpack to each node's disk. Arguments that name them get the copies.",
        list,
        one_for_list=True,
    ),
    Option("stage_out", list, "Paths in `{{ local_dir }}` to copy to the run's outputs.", list, one_for_list=True),
    Option("container", values.line, "An image, or its address, in which the ranks run."),
    Option(
        "container_runtime",
        values.one_of("auto", "apptainer", "singularity", "pyxis"),
        "auto, apptainer, singularity or pyxis. Default: {default}.",
    ),
    Option("container_python", values.line, "The interpreter inside the image. Default: {default}."),
    Option(
        "container_mounts", list, "Further folders for the container, as PATH or PATH:INSIDE.", list, one_for_list=True
    ),
    Option("host_suffix", values.line, "Added to the first node's name to form the rendezvous address."),
    Option("requeue", values.boolean, "`false` continues in new jobs instead of requeueing. Default: {default}."),
    Option(
        "prefer_successor",
        values.boolean,
        "`false` requeues, and so keeps the job's id, even where a new job would start sooner. Default: {default}.",
        added_later=True,
    ),
    Option(
        "device",
        values.one_of("auto", "cuda", "rocm", "cpu"),
        "auto, cuda, rocm or cpu. Default: $HPCJOBS_DEVICE, or auto.",
        flag="KIND",
    ),
    Option("internet", values.boolean, "`false` if compute nodes have none. Default: found out by trying."),
    Option(
        "strategy",
        values.line,
        "A Lightning strategy to use instead of the script's, like deepspeed_stage_2.",
        flag="NAME",
    ),
    Option("seed", values.whole_number(0, 2**32 - 1), "The run's seed. Default: a random one.", flag="N"),
    Option("deterministic", values.boolean, "Use deterministic GPU kernels.", flag=""),
    Option(
        "checkpoint_every",
        values.interval_text,
        "auto, a time like 10m, or a count like 50steps. Default: {default}.",
        flag="INTERVAL",
    ),
    Option(
        "memory_checkpoints",
        values.interval_or_off,
        "How often to checkpoint to the nodes' memory: auto, off, a time like 30s, or a count like 10steps. "
        "Default: {default}.",
        added_later=True,
    ),
    Option("keep_checkpoints", values.whole_number(2), "Checkpoints to keep for resuming. Default: {default}."),
    Option(
        "hang_timeout",
        values.hang_timeout,
        "How long training may stand still before a restart: auto, off, or a time like 90s. Default: {default}.",
        flag="TIME",
    ),
    Option(
        "stop_on_nan",
        values.boolean,
        "Whether a loss that is not finite ends the run. Default: it does, but a script's own loop only gets a notice.",
    ),
    Option(
        "find_loops",
        values.boolean,
        "`false` leaves a script's own training loop alone, so that it is restarted and not resumed. "
        "Default: {default}.",
        added_later=True,
    ),
    Option("max_total_time", values.duration, "Time in all allocations before the run stops. Default: 60d."),
    Option("max_gpu_hours", values.positive_number, "GPU-hours before the run stops. Default: no limit."),
    Option("on_end", _command, "A command to run when the run ends, for notifications.", (str, list)),
    Option(
        "restart",
        values.boolean,
        "`false` stops the run after an interruption, instead of starting the script again. Default: {default}.",
        added_later=True,
    ),
    Option(
        "restart_args",
        _command,
        "Arguments that the script gets only when it is started again, like --init_from=resume.",
        (str, list),
        flag="ARGS",
        added_later=True,
    ),
    Option(
        "copy_checkpoints",
        values.boolean,
        "`false` restarts a script that hpcjobs cannot resume without copying its checkpoints first. "
        "Default: {default}.",
        added_later=True,
    ),
    Option("max_restarts", values.whole_number(0), "Restarts in a row without progress. Default: {default}."),
    Option("max_attempts", values.whole_number(1), "Attempts before the run stops. Default: {default}."),
    Option(
        "start_method",
        values.one_of("auto", "fork", "spawn"),
        "How ranks start: auto, fork or spawn. Default: {default}.",
    ),
    Option(
        "torchrun_variables",
        values.boolean,
        "`false` runs a single process without RANK, WORLD_SIZE and the like, as plain `python` does. "
        "Default: {default}.",
        added_later=True,
    ),
    Option(
        "allow_copies",
        values.boolean,
        "`true` lets ranks go on that each run the same training, or each start ranks of their own. "
        "Default: {default}.",
        added_later=True,
    ),
]
OPTIONS = {option.name: option for option in _ALL}
BUILT_IN_PLACEHOLDERS = ("run_dir", "run_id", "scratch", "cache", "local_dir", "name", "seed")
# Slurm's own spellings. People who write one task a GPU mean by cpus-per-task what we mean by cpus.
_ALIASES = {
    "job_name": "name",
    "gpus_per_node": "gpus",
    "cpus_per_task": "cpus",
    "cpus_per_gpu": "cpus",
    "mail_user": "mail",
    "template": "batch_script",  # as in the job files of earlier releases
}


def canonical(key: str) -> str:
    name = key.removeprefix("--").replace("-", "_")
    return _ALIASES.get(name, name)


def fix_for_unknown(key: str) -> str:
    """Return a sentence to append that tells where a key which is no setting belongs."""
    name = key.removeprefix("--").replace("_", "-")
    if name in ("stages", "variants"):
        return f" `{name}` belongs at the top of a job file."
    if name in ("gres", "ntasks", "ntasks-per-node", "gpus-per-task"):
        fix = "write `gpus: 4` or `gpus: a100:4`, per node, and `task_per_gpu: true` if the site counts tasks"
        return f" hpcjobs starts one rank for each GPU; {fix}."
    if name in OUR_SBATCH_OPTIONS:
        return " hpcjobs manages that sbatch option; remove it."
    if name in ("exclusive", "exclude", "nodelist", "reservation", "mail-type", "mem-per-cpu", "mem-per-gpu", "hint"):
        return f" Write it as `sbatch: {{{name}: …}}`."
    return did_you_mean(canonical(key), OPTIONS) or " The script's own values go under `params`."
