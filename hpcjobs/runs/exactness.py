"""Every reason for which a notice makes a run `inexact` or `unverified`."""

from enum import Enum
from typing import NamedTuple

from hpcjobs.runs.event_types import Notice
from hpcjobs.runs.events import EventWriter


class Row(NamedTuple):
    is_inexact: bool  # something is known to differ; otherwise the run is `unverified`
    message: str
    fix: str
    is_of_one_rank: bool  # otherwise rank 0 speaks for all


def _inexact(message: str, fix: str = "", of_one_rank: bool = False) -> Row:
    return Row(True, message, fix, of_one_rank)


def _unverified(message: str, fix: str = "", of_one_rank: bool = False) -> Row:
    return Row(False, message, fix, of_one_rank)


class Reason(Enum):
    def text(self, **names: object) -> str:
        return f"{self.value.message} {self.value.fix}".rstrip().format(**names)

    def record(self, events: EventWriter, **names: object) -> None:
        """A rank calls its own `lower` instead, so that its checkpoints carry the reason too."""
        events.write(
            Notice, text=self.text(**names), inexact=self.value.is_inexact, unverified=not self.value.is_inexact
        )

    # The script's state. Checkpoints hold some of these names, in small letters.
    RUNNING = _inexact(
        "{name} is a generator, an iterator or a file that had moved on, and could not be brought to the same state.",
        "Keep the position in a plain attribute, such as a counter, and compute the next item from that.",
        of_one_rank=True,
    )
    TOO_LARGE = _inexact(
        "{name} had changed, and is too large to save with each checkpoint.",
        "Make it from a small value, such as the epoch, or give its owner state_dict and load_state_dict.",
        of_one_rank=True,
    )
    NOT_PICKLABLE = _inexact(
        "{name} had changed, and cannot be pickled.",
        "Keep its state in plain values, or give its owner state_dict and load_state_dict.",
        of_one_rank=True,
    )
    DOOR = _unverified(
        "{name} is {what}. What is behind it cannot be saved or compared, so nothing shows that it is as it was.",
        "If training depends on that, give its owner state_dict and load_state_dict.",
        of_one_rank=True,
    )
    OF_A_LIBRARY = _unverified(
        "{name}, a library's global, had changed during training, and began again.",
        "If training depends on it, keep it in one of the script's own objects.",
        of_one_rank=True,
    )
    WORKERS_DATA_CHANGED = _unverified(
        "The data of {name} had changed during training, and nothing shows which version its workers had.",
        of_one_rank=True,
    )
    OF_THE_PROCESS = _inexact(
        "{name} was made during training and holds a file, a thread or a connection, so it cannot be saved.",
        "Make it before the first epoch begins.",
        of_one_rank=True,
    )
    SHARED_FILE = _inexact(
        "{name} maps a file that this attempt has not made, and which is not as it was at the checkpoint.",
        "Map it with mode c, or make it at each start.",
        of_one_rank=True,
    )
    RESTORED = _inexact(
        "{name} did not come back as it was saved.",
        "Keep its state in plain values, or give its owner state_dict and load_state_dict.",
        of_one_rank=True,
    )
    STRUCTURE = _inexact(
        "{name} is not as it was before the resume. Either the ranks had drifted apart, or training has changed it in "
        "a way that no checkpoint holds, such as its type, its hooks or the memory that it shares.",
        "Make that change before training.",
        of_one_rank=True,
    )
    ABSENT = _inexact(
        "{name} had changed during training, and the script has not built it this time.",
        "Have it build the same objects at each start.",
        of_one_rank=True,
    )
    BUILT = _inexact(
        "{name} is not what the script built in the earlier attempt. Unless the code or the data has changed, it "
        "comes from the clock, the system or the order of a folder.",
        "What is random must draw from torch's, NumPy's or Python's global generator, or be given a seed= argument.",
        of_one_rank=True,
    )
    BUILT_VALUE = _unverified(
        "{name} is not what the script built in the earlier attempt. Unless it is a timer or the like, the result "
        "differs.",
        "What is random must draw from torch's, NumPy's or Python's global generator, or be given a seed.",
        of_one_rank=True,
    )
    UNSEEDED = _inexact(
        "{name} is a random generator without a seed. It went on from where it was, but no two runs agree.",
        "Give it a seed.",
        of_one_rank=True,
    )
    HOOKS = _inexact(
        "{name} gained or lost hooks during training, which a resume undoes.",
        "Add them before the first epoch begins, and switch them with a plain attribute.",
        of_one_rank=True,
    )
    SEED = _inexact(
        "The script chose another seed than in the earlier attempt, so no two runs agree, whatever --seed is.",
        "Give it a fixed seed, or none.",
        of_one_rank=True,
    )

    # The model.
    CUDNN_DROPOUT = _inexact(
        "cuDNN keeps the random state of a recurrent layer's dropout to itself, so the masks differ after a resume.",
        "For an exact one, stack single layers with nn.Dropout between them.",
    )
    FROZEN_WEIGHT_DIFFERS = _inexact(
        "The frozen weight {name} is not what the script built in the earlier attempt, and checkpoints do not hold it.",
        "Load the same base model at each start, for example with revision=.",
        of_one_rank=True,
    )
    WEIGHT_NOT_DENSE = _inexact(
        "The weight {name} is sparse, or of a class of its own. No checkpoint holds it, so it began again as built.",
        "Train a plain tensor in its place.",
    )
    SHARDS_OF_FORMAT_1 = _unverified(
        "An older hpcjobs saved this sharded checkpoint. It may lack rank 0's own buffers, such as batch norm's, and "
        "the attributes of sharded modules. The weights and optimizers are whole."
    )
    OTHER_HYPERPARAMETERS = _inexact(
        "The model was resumed from a checkpoint made with other values of {names}.",
        "If a search draws them, give it a seed.",
    )
    UNFROZEN_UNDER_DDP = _inexact(
        "{name} was frozen when DDP wrapped the model and is trained now. DDP does not average such gradients, so the "
        "ranks drift apart, and all of them resumed from rank 0's values.",
        "Freeze in on_fit_start instead, with find_unused_parameters.",
    )
    PRUNED = _inexact("ModelPruning does not save its masks, so pruned weights may grow back.")
    GRAPH_CAPTURED_AGAIN = _unverified(
        "The script captured a CUDA graph after the resume, so its warm-up may have run a second time.",
        "Capture the graph before the loop.",
        of_one_rank=True,
    )

    # The data.
    EPOCH_LENGTH_CHANGED = _inexact("The number of batches in an epoch changed between attempts.")
    DATA_DIFFERS = _inexact(
        "The training data does not repeat itself: {name} gave other batches after the resume than before.",
        "Whatever in it is random must draw from torch's, NumPy's or Python's global generator, or be given a seed= "
        "argument. It must not depend on the clock or on the model's weights.",
        of_one_rank=True,
    )
    OTHER_WORKERS = _inexact(
        "{name} has another number of workers than before, so they draw other random numbers.",
        "Give it a fixed num_workers.",
        of_one_rank=True,
    )
    DRAWS_NOT_RECORDED = _unverified(
        "{name} shares a random generator with the model, and had drawn from it too often in this pass for all of "
        "that to be recorded. Only its next batch shows that it went on where it was.",
        "Give it a generator of its own, or a worker.",
        of_one_rank=True,
    )
    BATCH_UNREADABLE = _inexact(
        "The batches of {name} hold an object that cannot be compared, so nothing shows that the data went on where "
        "it was.",
        "Put only tensors, arrays, numbers, strings and plain objects in a batch.",
        of_one_rank=True,
    )
    REPLAY_TOO_SLOW = _inexact(
        "{name} could find its place only by loading its earlier batches again, which would take too long, so it went "
        "on with other batches.",
        "Give it a state_dict that holds all of its state, or use hpcjobs.data.shards.",
        of_one_rank=True,
    )
    CUT_SHORT = _inexact(
        "The epoch after the resumed one was cut short: {name} applied the state that it had loaded again.",
        "Call its data set's set_epoch in each epoch, or turn off persistent_workers.",
        of_one_rank=True,
    )

    # The steps that are redone after a crash.
    LOSS = _inexact(
        "The loss of step {name} differs from what the earlier attempt got for that step. Either the nodes' "
        "processors differ, or training depends on something that hpcjobs cannot see, such as the clock, a file or a "
        "library's global.",
        "For the latter, give its owner state_dict and load_state_dict.",
        of_one_rank=True,
    )
    EPOCH = _inexact(
        "Epoch {name} had another number of batches than in the earlier attempt.",
        "Make the data depend only on the epoch and the seed.",
        of_one_rank=True,
    )

    # The script's course.
    SEARCH_BEGAN_AGAIN = _inexact(
        "hyperparameter_search began again, and no checkpoint holds its trials' values or scores.",
        "Submit a sweep instead.",
    )
    OWN_RESUME = _inexact(
        "hpcjobs had no checkpoint of its own, so the script resumed from {path}. The Trainer's own resume does not "
        "restore all of the state."
    )
    EPOCH_HOOK_RAN_TWICE = _inexact(
        "on_train_epoch_start ran a second time on resuming, since it sets {name}, which cannot be saved. That may "
        "have changed the optimizer or a schedule twice.",
        "Make that object in on_train_start instead.",
    )
    OTHER_RANGE = _inexact(
        "The loop was given {then}, and now {now}. hpcjobs went on from its checkpoint, but the script may have "
        "loaded another one.",
        "Turn off the script's own resume.",
    )
    LOOP_NOT_IN_A_FOR = _inexact(
        "The script takes the loop's items with next(), or hands the loop to a library, so what counts them may have "
        "begun again.",
        "Iterate over it with for.",
    )
    COUNTER_AROUND_LOOP = _inexact(
        "The script has {kind}() around the loop, which began again from its start.",
        "Move it inside, as in loop.steps({kind}(...)).",
    )
    SKIPPED_CODE_RAN = _inexact(
        "The script had left its loop with return, or past an else. It now ran the code that it had skipped.",
        "Leave the loop with break, and keep the reason in a variable.",
    )
    LOOP_GIVEN_UP = _unverified(
        "The run's checkpoints were set aside, as {why}. From now on the script is restarted from the top, and must "
        "load its own."
    )
    BEGAN_ELSEWHERE = _inexact(
        "hpcjobs had no checkpoint yet, and the loop began with other weights than in the earlier attempt. The script "
        "has most likely loaded one of its own."
    )
    LOOP_ENDED_EARLY = _inexact("The loop ended before the place where it had stopped.")
    SYSTEM_SEED = _inexact(
        "The script calls torch.seed(), which takes a seed from the system. That defeats --seed, so no two runs agree.",
        "Remove the call, or use torch.initial_seed() to read the seed.",
        of_one_rank=True,
    )
    FIT_SKIPPED = _inexact(
        "The script skipped a fit that an earlier attempt had finished. What follows is exact only if the script sets "
        "a seed before each fit.",
        "It need not skip: a finished fit is not trained again.",
    )
    RESIZED = _inexact(
        "The run went from {then} ranks to {now}. It went on from the same place in the data, to within one batch, "
        "but the global batch size, the steps in an epoch, the random streams and that epoch's running metrics "
        "changed."
    )
    PARTLY_OUTSIDE_A_FIT = _unverified(
        "The script also trains outside its fits, and has resumed that from a checkpoint of its own. hpcjobs cannot "
        "check that part."
    )

    # Its files and secrets.
    OWN_CHECKPOINT_GONE = _inexact(
        "The script's checkpoint {path} is gone, and could not be put back: {error}.",
        "Have the script use the same folder at each start, and not empty it.",
    )
    FILE_LOST = _inexact("{paths} could not be put back: part of what had been written by the checkpoint is gone.")
    FILE_LEFT = _unverified(
        "{paths} could not be put back as it was at the checkpoint, as {why}. It may hold twice what was redone."
    )
    INPUT_CHANGED = _inexact(
        "{path} has changed between attempts, so the run has trained on two versions of it.",
        "Only small text files are kept as they were at submit; leave its other inputs alone until it has ended.",
    )
    SECRET_MISSING = _unverified(
        "The script's state held the secret {names}, which checkpoints leave out, and which this attempt does not "
        "have. The script now holds a placeholder for it.",
        "Set it as for the first attempt, and resume.",
    )
    READ_ANOTHER_RUNS_FILE = _inexact("The script read {path}, which run {run} wrote.")
    PURGED = _unverified(
        "Files of the run had been removed, so nothing shows that it goes on with the same code and inputs."
    )

    # A shell's commands.
    LEFT_ALONE = _unverified("{command} runs as it is, and after an interruption from its start, as {why}.")
    COMMAND_CHANGED = _unverified("{command} goes on from its checkpoint, though {difference} than at its first start.")
    COMMAND_RESTARTED = _unverified("{script} was interrupted outside any fit, and was started again from its top.")
    COMMAND_REPLACED = _unverified(
        "{command} starts afresh, as its arguments are not those of {earlier}, which was interrupted.",
        "Give it the same ones at each start; hpcjobs resumes it without an option for that.",
    )

    # Its libraries.
    EARLIER_FORMAT = _inexact(
        "An older hpcjobs saved this checkpoint. The run goes on from its whole state and its place in the data, but "
        "with the random numbers that plain Python would draw, which that version did not."
    )
    TRAINER_UNSUPPORTED = _unverified("{problem} Until then, it treats a Trainer's loop as the script's own.")
    DECLINED = _unverified("hpcjobs cannot resume this {what}, as {why}.")
    UNTESTED_LIBRARY = _unverified("{problem}")
    VERSIONS_CHANGED = _unverified(
        "Since an earlier attempt, {changes}. The rest of the run may compute differently.", of_one_rank=True
    )

    # `submit --continue`.
    PAST_A_BREAK = _unverified(
        "The run went on past the break on line {line}. Nothing shows that one longer run would have done the same "
        "there.",
        "Make `if step >= limit: break` the loop's first or last statement.",
    )
    SCHEDULE_CHANGED = _inexact(
        "The learning-rate schedule has changed: {changes}. The run follows the new one from here on, but {earlier} "
        "followed the old one, so the result is not that of one longer run.",
        "For that, submit without --continue.",
    )
    VALUES_CHANGED = _unverified(
        "The training code reads values that have changed: {changes}. If a schedule or anything else in {earlier} "
        "depended on them, the result is not that of one longer run."
    )
    CHANGES_UNSEEN = _unverified(
        "Nothing shows whether {earlier} depended on what has changed, as a schedule that spans the whole run does. "
        "If they did, the result is not that of one longer run."
    )
    EARLIER_NOT_DETERMINISTIC = _unverified("{run} did not use deterministic kernels.")
    EARLIER_FITS_KEPT = _unverified(
        "Only fit {fit} goes on. Those before it keep their results from {run}, whatever has changed."
    )
