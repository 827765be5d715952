"""One optimizer for each weight, stepped by a hook in the backward pass, behind one that does nothing: what the Trainer
builds for optim="galore_adamw_layerwise" (transformers 29588, GaLore 35). `galore` uses that setting itself, and needs
galore-torch. `global` also keeps the optimizers in a global."""

import torch
from lean import MODE
from lean_hf import Faults, arguments, finish_trainer, llama, row
from transformers import Trainer
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer


def layerwise(model):
    own = {weight: torch.optim.AdamW([weight], 0.01) for weight in model.parameters()}

    def step_now(weight):
        own[weight].step()
        own[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step_now)
    return LayerWiseDummyOptimizer(own)


model, data = llama(), [row(n) for n in range(32)]
if "galore" in MODE:
    args = arguments(
        max_steps=12,
        optim="galore_adamw_layerwise",
        optim_target_modules=["mlp"],
        optim_args="rank=2",
        lr_scheduler_type="constant",
    )
    trainer = Trainer(model, args, train_dataset=data, callbacks=[Faults()])
else:
    args = arguments(max_steps=12, lr_scheduler_type="constant")
    trainer = Trainer(model, args, train_dataset=data, callbacks=[Faults()], optimizers=(layerwise(model), None))
    kept = trainer.optimizer.optimizer_dict if "global" in MODE else None
finish_trainer(trainer, loss=trainer.train().training_loss)
