"""A 1-D U-Net that marks the P and S arrivals in a three-channel waveform."""

import itertools

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import CatMetric
from waveforms import RATE

PICK_WIDTH = 8  # samples; the spread of the target around an analyst's pick


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv1d(inputs, outputs, 7, stride, 3), nn.GroupNorm(4, outputs), nn.GELU())


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 3 * width, 4 * width, 6 * width]
        pairs = list(itertools.pairwise(widths))
        self.first = block(3, width)
        self.down = nn.ModuleList(nn.Sequential(block(a, b, stride=4), block(b, b)) for a, b in pairs)
        self.up = nn.ModuleList(block(a + b, a) for a, b in reversed(pairs))
        self.last = nn.Conv1d(width, 2, 1)

    def forward(self, wave: torch.Tensor) -> torch.Tensor:
        """Return a score for each sample of being the P arrival, and of being the S arrival."""
        # A weak P is easy to miss beside a strong S, so compress the amplitudes.
        skips = [self.first(torch.asinh(4 * wave))]
        for layer in self.down:
            skips.append(layer(skips[-1]))
        features = skips.pop()
        for layer in self.up:
            features = layer(torch.cat([features.repeat_interleave(4, dim=-1), skips.pop()], dim=1))
        return self.last(features)


class Picker(L.LightningModule):
    def __init__(self, width: int = 8, lr: float = 1e-2) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = UNet(width)
        self.errors = nn.ModuleDict({"p": CatMetric(), "s": CatMetric()})

    def forward(self, wave: torch.Tensor) -> torch.Tensor:
        return self.net(wave)

    def loss(self, scores: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
        distance = torch.arange(scores.shape[-1], device=scores.device) - picks[..., None]
        target = torch.softmax(-0.5 * (distance / PICK_WIDTH) ** 2, dim=-1)
        return -(target * F.log_softmax(scores.float(), dim=-1)).sum(dim=-1).mean()

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> torch.Tensor:
        wave, picks = batch
        loss = self.loss(self(wave), picks)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> None:
        wave, picks = batch
        scores = self(wave)
        self.log("val/loss", self.loss(scores, picks), sync_dist=True, batch_size=len(wave))
        seconds = (scores.argmax(dim=-1) - picks).abs() / RATE
        for column, errors in enumerate(self.errors.values()):
            errors(seconds[:, column])

    def on_validation_epoch_end(self) -> None:
        for phase, errors in self.errors.items():
            assert isinstance(errors, CatMetric)
            # compute() has gathered every rank's errors, so all ranks hold the same median.
            self.log(
                f"val/{phase}_error_s",
                errors.compute().median(),
                prog_bar=True,
                sync_dist=True,
                reduce_fx="max",
            )
            errors.reset()

    def configure_optimizers(self) -> tuple[list[torch.optim.Optimizer], list[dict]]:  # type: ignore[override]
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams["lr"])
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.hparams["lr"], total_steps=int(self.trainer.estimated_stepping_batches)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]
