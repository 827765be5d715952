"""A model whose layers are large enough to be split, between a node's ranks or by a strategy. Arguments are traits.

See probe.py for OUT and FAULTS. Besides its places there is `copy:N`, in the middle of the copy to memory after step N.
"""

import errno
import os
import sys

import lightning as L
import probe
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

has = set(sys.argv[1:]).__contains__
IS_SHARDED = has("fsdp2") or has("tensor_parallel") or has("fsdp")
WIDTH = 128


class Noisy(Dataset):
    def __len__(self):
        return 2400 if has("long") else 96

    def __getitem__(self, index):
        return torch.rand(8, generator=torch.Generator().manual_seed(index)) + 0.1 * torch.randn(8), index % 2


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return value.full_tensor() if hasattr(value, "full_tensor") else value


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.1))
        self.block = nn.Sequential(nn.Linear(WIDTH, 3 * WIDTH), nn.ReLU(), nn.Linear(3 * WIDTH, WIDTH))
        self.head, self.late = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 2) if has("late") else None
        # Ranks differ in one element of it, and DDP gives all of them rank 0's before each step.
        self.register_buffer("counts", torch.zeros(10_000 * (1000 if has("large_buffer") else 1)))
        self.automatic_optimization = not has("manual")
        self.is_split, self.strict_loading = False, not has("drops")

    def configure_model(self):
        if self.is_split or not (has("fsdp2") or has("tensor_parallel")):
            return
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        if has("tensor_parallel"):
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.block, self.device_mesh["tensor_parallel"], plan)
        for part in filter(None, (self.first, self.block, self.head, self.late)):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])
        self.is_split = True

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        for name in ("head.weight", "head.bias") if has("drops") else ():
            del state[name]
        return state

    def on_train_start(self):
        if has("start_hook"):
            nn.init.constant_(self.head.weight, 0.01)
            self.register_buffer("added", torch.zeros(3, device=self.device))
        if has("average"):
            self.average = {"bias": self.block[0].bias.detach().clone()}
        if has("sums"):
            self.sums = torch.zeros(20_000, device=self.device)

    def on_train_batch_end(self, *_):
        if has("start_hook"):
            self.added += 1
        if has("own_moment"):  # as a library's optimizer may keep one, for its shard alone
            self.trainer.optimizers[0].state[self.head.bias]["own"] = torch.full([2], float(self.global_rank))
        if has("average"):
            self.average["bias"].lerp_(self.block[0].bias.detach(), 0.1)

    def forward(self, inputs):
        hidden = self.block(self.first(inputs))
        return self.head(hidden) + (self.late(hidden) if self.late and self.global_step >= 8 else 0)

    def training_step(self, batch, index):
        self.counts[1] += batch[0][0, 0]
        self.head.calls = getattr(self.head, "calls", 0) + 1
        loss = nn.functional.cross_entropy(self(batch[0]) * (1 + (self.counts[1] + self.head.calls) / 100), batch[1])
        if has("manual"):  # gradients are carried across a save
            self.manual_backward(loss)
            self.optimizers().step()
            if index % 3 == 2:
                self.optimizers().zero_grad()
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = (torch.optim.SGD if has("sgd") else torch.optim.Adam)(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def state(self):
        moments = dict(enumerate(self.trainer.optimizers[0].state.get(each, {}) for each in self.parameters()))
        own = {
            "weights": dict(self.named_parameters()) if has("fsdp") else self.state_dict(),
            "moments": moments,
            "average": getattr(self, "average", None),
        }
        shared = {"weights": dict(self.named_parameters()), "moments": moments}
        return probe.fingerprint(whole(own)), probe.fingerprint(whole(shared))

    def on_train_batch_start(self, batch, index):
        if "NO_ROOM_AFTER" in os.environ and self.global_step == int(os.environ["NO_ROOM_AFTER"]) - 1:
            probe.await_saves()
        if "copy:" in os.environ.get("FAULTS", ""):  # while the disk is written, a copy replaces the one before
            probe.await_saves()
        if has("states"):
            probe.record("state", step=self.global_step, shared=self.state()[1])


def copy_with_faults(target, source, *args, copy=torch.Tensor.copy_, **kwargs):
    copy(target, source, *args, **kwargs)
    if target.nbytes >= 1 << 14 and sys._getframe(1).f_code.co_filename.endswith("checkpoints/memory.py"):
        target.zero_()  # as if it had got no further
        probe.meet_faults(f"copy:{trainer.global_step}")
        if (asked := probe.OUT / "kill-in-copy").exists() and asked.read_text() == str(probe.RANK):
            asked.unlink()
            os.kill(os.getpid(), 9)
        copy(target, source)
    return target


def flush_or_fail(descriptor, flush=os.fsync):
    if probe.RANK == 1 and trainer.global_step > int(os.environ["NO_ROOM_AFTER"]):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    flush(descriptor)


if has("save_hook"):
    Model.on_save_checkpoint = lambda self, checkpoint: [each.numpy() for each in checkpoint["state_dict"].values()]


class FsdpOnCpus(L.pytorch.strategies.FSDPStrategy):
    """Lightning refuses its own class without a GPU, and torch must be told the device."""

    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


def strategy():
    if has("fsdp"):
        if torch.cuda.is_available():
            return L.pytorch.strategies.FSDPStrategy(auto_wrap_policy={nn.Sequential})
        # On CPUs, torch crashes as it gathers the weights for one file.
        return FsdpOnCpus(auto_wrap_policy={nn.Sequential}, state_dict_type="sharded")
    if not IS_SHARDED:
        return "auto"

    class SavesItself(L.pytorch.strategies.ModelParallelStrategy):
        def save_checkpoint(self, *args, **kwargs):
            super().save_checkpoint(*args, **kwargs)

    parallel = 2 if has("tensor_parallel") else 1
    return (SavesItself if has("subclass") else L.pytorch.strategies.ModelParallelStrategy)(
        data_parallel_size=int(os.environ["WORLD_SIZE"]) // parallel,
        tensor_parallel_size=parallel,
        save_distributed_checkpoint=not has("full"),
    )


if "copy:" in os.environ.get("FAULTS", "") or has("long"):
    torch.Tensor.copy_ = copy_with_faults
if "NO_ROOM_AFTER" in os.environ:
    os.fsync = flush_or_fail
model = Model()
trainer = L.Trainer(
    max_steps=int(os.environ.get("STEPS", 20)),
    strategy=strategy(),
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
    callbacks=[probe.callback(L)],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    num_sanity_val_steps=0,
    limit_val_batches=2 * has("validates"),
)
workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"} if has("workers") else {}
trainer.fit(
    model,
    DataLoader(Noisy(), 4, shuffle=True, **workers),
    DataLoader(Noisy(), 4),
    ckpt_path=os.environ.get("START_FROM"),
)
probe.record("result", name="fit", state={"step": trainer.global_step, "all": model.state()[0]})
