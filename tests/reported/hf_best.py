"""Early stopping's patience, the best model and the rotation of checkpoints (transformers 28544, 26961, 19300). `lora`
trains an adapter. `baseline` adds a callback that evaluates when training begins, for a curve that starts at 0 (34981).
`trainset` adds one that also evaluates on the training set after each epoch.
"""

import os

import transformers
from lean import MODE, fault
from lean_hf import Faults, arguments, finish_trainer, llama, row
from transformers import Trainer, TrainerCallback


class Baseline(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        trainer.evaluate()


class OnTrainingSet(TrainerCallback):
    def on_epoch_end(self, args, state, control, **_):
        due = dict(vars(control))
        trainer.evaluate(trainer.train_dataset[:8], metric_key_prefix="train")
        vars(control).update(due)


model = llama()
if "lora" in MODE:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "lm_head"]))
every = (
    {"eval_strategy": "epoch", "save_strategy": "epoch"}
    if "trainset" in MODE
    else {"eval_strategy": "steps", "save_strategy": "steps"}
)
args = arguments(
    **every,
    eval_steps=3,
    save_steps=3,
    num_train_epochs=8,
    save_total_limit=2,
    load_best_model_at_end=True,
    learning_rate=0.02,
    restore_callback_states_from_checkpoint="trainset" in MODE,
)
callbacks = [Faults(), transformers.EarlyStoppingCallback(5)]
callbacks += [kind() for word, kind in (("baseline", Baseline), ("trainset", OnTrainingSet)) if word in MODE]
trainer = Trainer(
    model,
    args,
    train_dataset=[row(n) for n in range(32)],
    eval_dataset=[row(n) for n in (0, 1, *range(100, 106))],
    callbacks=callbacks,
)
result = trainer.train(
    resume_from_checkpoint=transformers.trainer_utils.get_last_checkpoint(args.output_dir)
    if os.path.isdir(args.output_dir)
    else None
)
fault("after")
trainer.save_model()
finish_trainer(trainer, loss=result.training_loss, test=trainer.predict([row(200)]).metrics["test_loss"])
