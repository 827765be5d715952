"""The order in which a fit's components are saved and restored. The first stage follows the loading of the weights."""

from enum import Enum, auto


class RestoreStage(Enum):
    BEFORE_OPTIMIZERS = auto()  # the framework is about to load their state
    BEFORE_START_HOOKS = auto()  # the script's hooks for the start of training run in every attempt
    AFTER_START_HOOKS = auto()  # the next thing is the work that followed the saved step


# An adapter registers a component for each step that its framework needs.
RESTORE_ORDER = [
    (RestoreStage.BEFORE_OPTIMIZERS, "parameter_groups"),  # an optimizer refuses a state with more groups than it has
    (RestoreStage.BEFORE_START_HOOKS, "session"),  # the fit's seed, under which loaders are made
    (RestoreStage.BEFORE_START_HOOKS, "loaders"),  # made as of the epoch in which they were made before
    (RestoreStage.AFTER_START_HOOKS, "validation_data"),  # its workers start from an earlier state than what follows
    (RestoreStage.AFTER_START_HOOKS, "epoch_hooks"),  # run again if they open something; what follows undoes the rest
    (RestoreStage.AFTER_START_HOOKS, "weights"),  # again, as the hooks may have initialised them
    (RestoreStage.AFTER_START_HOOKS, "loop_state"),  # modes, buffers and the framework's counters
    (RestoreStage.AFTER_START_HOOKS, "script_state"),  # saved here, before the data may load one more batch
    (RestoreStage.AFTER_START_HOOKS, "training_data"),  # replay passes through earlier states, and ends in that one
    (RestoreStage.AFTER_START_HOOKS, "optimizers"),  # those that training has made came with the script's state
    (RestoreStage.AFTER_START_HOOKS, "optimizer_tensors"),  # what loading has replaced gets its old place in memory
    (RestoreStage.AFTER_START_HOOKS, "schedules"),  # after a change of world size, they follow the place in the data
    (RestoreStage.AFTER_START_HOOKS, "script_checkpoints"),
    (RestoreStage.AFTER_START_HOOKS, "loggers"),  # they upload the script's checkpoints
    (RestoreStage.AFTER_START_HOOKS, "as_built"),  # it only compares, and reports what is not exact
    (RestoreStage.AFTER_START_HOOKS, "structure"),  # so does this
    (RestoreStage.AFTER_START_HOOKS, "rng"),  # last, as any step above may draw random numbers
]
