"""A fit for each case named in the arguments, on a GPU if the job has one."""

import contextlib
import functools
import os
import sys

import lightning as L
import probe
import torch
from lightning.pytorch import strategies
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


class Model(L.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.recurrent = nn.LSTM(8, 8, num_layers=2, dropout=0.3, batch_first=True) if case == "lstm" else None
        self.net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 2))

        if case == "script_state":
            self.register_buffer("scale", torch.ones(()), persistent=False)
            self.register_buffer("table", torch.ones(50_000), persistent=False)

        # In a list, it is not moved with the module.
        self.teachers = [nn.Linear(8, 8)] if case == "moved" else []

    def on_train_epoch_start(self):
        if self.teachers and self.current_epoch == 0:
            self.teachers[0].to(self.device)

    def on_train_start(self):
        if self.case == "script_state":
            self.noise = torch.Generator(self.device).manual_seed(1)
            self.sums = {"large": torch.zeros(50_000, device=self.device), "last": None}

    def weight(self, loss):
        """State on the device: changed in place, replaced, made in a start-up hook, and never changed."""
        self.scale.mul_(0.99)
        self.sums["large"].data.add_(torch.rand(50_000, generator=self.noise, device=self.device))
        last, self.sums["last"] = self.sums["last"], loss.detach()
        return self.scale * self.sums["large"][7] * self.table[7] + (0 if last is None else last)

    def configure_model(self):
        if self.case == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        inputs, labels = batch
        if self.global_step == 3 and self.case == "out_of_memory":
            torch.empty(1 << 40, device=self.device)
        if self.global_step == 3 and self.case == "device_assert":
            labels = labels + 99
        if self.case == "tensor_rate":
            self.rate.mul_(0.9)
        if self.teachers:
            inputs = self.teachers[0](inputs).detach()
        if self.recurrent:
            inputs = self.recurrent(inputs[:, None].expand(-1, 4, -1))[0][:, -1]
        loss = nn.functional.cross_entropy(self.net(inputs).float(), labels)
        return loss * self.weight(loss) if self.case == "script_state" else loss

    def configure_optimizers(self):
        if self.case == "tensor_rate":
            self.rate = torch.tensor(0.01, device=self.device)
            return torch.optim.AdamW(self.parameters(), self.rate, capturable=ON_GPU)
        return torch.optim.AdamW(self.parameters(), 0.01, **({"fused": True} if self.case == "fused_adamw" else {}))


def options(case):
    if case == "fp16":
        # It starts too high, so that steps are skipped, and then grows.
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**19, growth_interval=3)
        return {"plugins": [L.pytorch.plugins.MixedPrecision("16-mixed", DEVICE, scaler)]}
    if case == "bf16":
        return {"precision": "bf16-mixed"}
    if case == "fsdp":
        return {"strategy": strategies.FSDPStrategy(auto_wrap_policy={nn.Linear}, state_dict_type="sharded")}
    if case == "fsdp2":
        size = int(os.environ["WORLD_SIZE"])
        return {"strategy": strategies.ModelParallelStrategy(data_parallel_size=size, tensor_parallel_size=1)}
    if case.startswith("zero"):
        return {"strategy": strategies.DeepSpeedStrategy(stage=int(case[-1]), reduce_bucket_size=50)}
    return {}


def own_part(trainer):
    """Return this rank's share of the weights, wherever the strategy keeps it."""
    held = (getattr(each, "ds_tensor", each) for each in trainer.lightning_module.parameters())
    return [each.to_local() if hasattr(each, "to_local") else each for each in held]


for case in sys.argv[1:]:
    L.seed_everything(1)
    inputs = torch.randn(24 * int(os.environ["WORLD_SIZE"]), 8)
    data = TensorDataset(inputs, (inputs.sum(dim=1) > 0).long())
    with contextlib.ExitStack() as stack:
        if case == "default_device":
            torch.set_default_device(DEVICE)
            stack.callback(functools.partial(torch.set_default_device, None))
        model = Model(case)
        if case == "compile":
            model.net.compile(backend="inductor" if ON_GPU and "simulated_gpu" not in sys.modules else "aot_eager")
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = L.Trainer(max_epochs=2, callbacks=[probe.callback(L, f"{case}:")], **quiet, **options(case))
        # torch's own shuffling cannot work under a default device that is not the CPU.
        trainer.fit(model, DataLoader(data, 4, shuffle=case != "default_device"))
    backend = torch.distributed.get_backend() if torch.distributed.is_initialized() else None
    state = {"weights": probe.fingerprint(own_part(trainer)), "scaler": trainer.precision_plugin.state_dict()}
    probe.record("result", name=case, state={**state, "on": [trainer.strategy.root_device.type, backend]})
