"""Two folds, each with a Trainer of its own, share one output_dir and load their best model at the end (transformers
37260, 12915).
"""

from lean import fault
from lean_hf import arguments, finish_trainer, llama, row
from transformers import Trainer, TrainerCallback


class FaultsInFold(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        fault(f"{fold}.{state.global_step + 1}")


rows, scores = [row(n) for n in range(64)], []
for fold in range(2):
    args = arguments(eval_strategy="epoch", save_strategy="epoch", num_train_epochs=3, load_best_model_at_end=True)
    held_out = rows[1::2][:8]  # the second fold has seen them, so that the folds are best in other epochs
    trainer = Trainer(llama(), args, train_dataset=rows[fold::2], eval_dataset=held_out, callbacks=[FaultsInFold()])
    trainer.train()
    scores.append(trainer.evaluate()["eval_loss"])
finish_trainer(trainer, score=scores)
