"""DeepSpeed fits that record all of their state around each step. Arguments are like `lightning:2` or `loop:3:bf16`.

A fault's place is like `loop:3:step2`, once that fit has made two steps, or `conversion`. See probe.py.
"""

import os
import sys

import deepspeed
import probe
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

STEPS = 5
OPTIMIZERS = {
    "amsgrad": lambda groups: torch.optim.AdamW(groups, 0.05, amsgrad=True),
    "sgd": lambda groups: torch.optim.SGD(groups, 0.05),
}


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("batches", torch.zeros(()))
        self.note = {"calls": 0}

    def forward(self, inputs):
        self.batches += 1
        self.note["calls"] += 1
        return inputs

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


class Network(nn.Module):
    """No size is a multiple of 2 or 3, so partitions are padded."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(5, 7).requires_grad_(False)
        # Other values in each attempt, so only a checkpoint can bring them back.
        self.frozen.weight.data.uniform_(generator=torch.Generator().manual_seed(os.getpid()))
        norm = nn.LayerNorm(7) if OPTION == "bf16" else nn.BatchNorm1d(7)  # a CPU's batch norm cannot mix precisions
        self.layers = nn.Sequential(nn.Linear(7, 7), norm, nn.Tanh(), nn.Linear(7, 7), Counting(), nn.Linear(7, 1))
        self.layers[3].weight = self.layers[0].weight

    def forward(self, inputs):
        inputs = inputs.to(self.layers[5].bias.dtype)
        return {"loss": (self.layers(self.frozen(inputs)) - inputs.sum(dim=1, keepdim=True).sin()).square().mean()}

    def optimizer_and_schedule(self):
        named = [pair for pair in self.named_parameters() if pair[1].requires_grad]
        groups = [
            {"params": [each for name, each in named if name.endswith(kind)], "lr": rate}
            for kind, rate in (("weight", 0.05), ("bias", 0.02))
        ]
        # Being held here, it counts as the script's state too, though each rank has only a part of it.
        self.optimizer = optimizer = OPTIMIZERS.get(OPTION, torch.optim.AdamW)(groups)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def state_of(engine, network, schedule):
    """Return whole tensors, which do not depend on the number of ranks."""
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    if STAGE in (1, 2) and engine.global_steps:  # DeepSpeed's getters see only the first group's moments otherwise
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    state = {
        "engine_steps": engine.global_steps,
        "optimizer_steps": sorted({int(each["step"]) for each in inner.state.values() if "step" in each}),
        "rates": [group["lr"] for group in inner.param_groups],
        "schedule": schedule.last_epoch,
        "extra_state": network.layers[4].note,
        **{name: each.tolist() for name, each in network.named_buffers()},
    }
    for name, each in network.named_parameters():
        with deepspeed.zero.GatheredParameters([each]):
            state[name] = each.tolist()
        if each.requires_grad and STAGE:
            state[f"{name}.fp32"] = safe_get_full_fp32_param(each).tolist()
        for key in ("exp_avg", "exp_avg_sq") if each.requires_grad and engine.global_steps and OPTION != "sgd" else ():
            moment = safe_get_full_optimizer_state(each, key) if STAGE else inner.state[each][key]
            state[f"{name}.{key}"] = moment.tolist()
    return state


def before_step(engine, *rest):
    probe.record("before", case=CASE, ranks=torch.distributed.get_world_size(), state=state_of(engine, *rest))
    probe.meet_faults(f"{CASE}:step{engine.global_steps}")


def after_step(*objects):
    probe.record("after", case=CASE, state=state_of(*objects))


def config():
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 1000)
    # Under ZeRO-3, the weights are then partitioned between steps, and the biases are not.
    zero = {"stage": STAGE, "stage3_param_persistence_threshold": 10, "sub_group_size": 10, **buckets}
    zero["elastic_checkpoint"] = OPTION == "elastic"
    return {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": OPTION == "bf16"},
    }


def lightning(network):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def on_train_batch_start(self, *_):
            before_step(*objects())

        def training_step(self, batch, index):
            return self.network(**batch)["loss"]

        def on_train_batch_end(self, *_):
            after_step(*objects())

        def configure_optimizers(self):
            optimizer, schedule = network.optimizer_and_schedule()
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def objects():
        return trainer.strategy.model, network, trainer.lr_scheduler_configs[0].scheduler

    strategy = L.pytorch.strategies.DeepSpeedStrategy(config=config())
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(strategy=strategy, max_steps=STEPS, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(DATA, 4))
    return objects()


def trainer(network):
    import transformers as T

    class Probe(T.TrainerCallback):
        def on_step_begin(self, *_, **__):
            before_step(*objects())

        def on_step_end(self, *_, **__):
            after_step(*objects())

    class Trainer(T.Trainer):
        def create_optimizer(self, *_):
            self.optimizer, _ = network.optimizer_and_schedule()
            return self.optimizer

    def objects():
        return made.model_wrapped, network, getattr(made.lr_scheduler, "scheduler", made.lr_scheduler)

    args = T.TrainingArguments(
        str(probe.OUT / "trainer"),
        deepspeed=config(),
        max_steps=STEPS,
        per_device_train_batch_size=4,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    made = Trainer(network, args, train_dataset=DATA, callbacks=[Probe()])
    made.train()
    return objects()


def loop(network):
    import hpcjobs

    optimizer, schedule = network.optimizer_and_schedule()
    engine, *_ = deepspeed.initialize(model=network, optimizer=optimizer, lr_scheduler=schedule, config=config())
    steps = hpcjobs.context().loop(model=engine, optimizer=engine.optimizer).steps(STEPS)
    for step in steps:
        before_step(engine, network, schedule)
        first = 4 * (3 * step + probe.RANK)
        engine.backward(engine(INPUTS[first : first + 4])["loss"])
        engine.step()
        after_step(engine, network, schedule)
    return engine, network, schedule


def save_or_meet_faults(content, target, *args, save=torch.save, **kwargs):
    if str(getattr(target, "name", "")).endswith("/exp_avg.pt"):
        probe.meet_faults("conversion")
    save(content, target, *args, **kwargs)


probe.record("process", imported=True)
deepspeed.__version__ = os.environ.get("DEEPSPEED_VERSION") or deepspeed.__version__
torch.save = save_or_meet_faults
INPUTS = torch.randn(120, 5)
DATA = [{"inputs": each} for each in INPUTS]
for CASE in sys.argv[1:]:
    framework, stage, OPTION = f"{CASE}:".split(":")[:3]
    STAGE = int(stage)
    probe.record("end", case=CASE, state=state_of(*globals()[framework](Network())))
