"""DeepSpeed with its own optimizer and schedule, accumulation, top-k and last files, and a test of the best."""

import os

from common import WORLD, Model, loader, result, weights
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from rig import MODE, OUT, trainer

SCHEDULES = {
    "decay": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.03, "warmup_num_steps": 4, "total_num_steps": 30}},
    "cosine": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 4, "total_num_steps": 30}},
    "cycle": {"type": "OneCycle", "params": {"cycle_min_lr": 0.001, "cycle_max_lr": 0.03, "cycle_first_step_size": 6}},
}
config = {
    "zero_optimization": {"stage": int(MODE[0]), "reduce_bucket_size": 500, "allgather_bucket_size": 500},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.03, "torch_adam": True}},
    "scheduler": SCHEDULES[MODE[1]],
    "train_micro_batch_size_per_gpu": 4,
    "zero_allow_untested_optimizer": True,
}
model = Model()
keep = ModelCheckpoint(OUT / "ckpt", monitor="val_loss", save_top_k=2, save_last="link" if "link" in MODE else True)
fitter = trainer(
    strategy=DeepSpeedStrategy(config=config),
    max_epochs=4,
    accumulate_grad_batches=2,
    callbacks=[keep],
    precision="bf16-mixed" if "bf16" in MODE else "32-true",
)
fitter.fit(model, loader(28 * WORLD, shuffle=True), loader(8 * WORLD, 500))
last = weights(model)
[tested] = fitter.test(model, loader(8 * WORLD, 700), ckpt_path=None if "loaded" in MODE else "best", verbose=False)
result(last=last, best=weights(model), tested=tested, files=sorted(os.listdir(OUT / "ckpt")))
