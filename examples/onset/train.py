"""Train a seismic P and S arrival picker. Runs under `hpcjobs submit onset`, or with plain python."""

import argparse
from pathlib import Path

import lightning as L
import torch
import waveforms
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from matplotlib.figure import Figure
from picker import Picker
from torch.utils.data import DataLoader

import hpcjobs


class Waveforms(L.LightningDataModule):
    def __init__(self, data: str, out: Path, batch_size: int, workers: int) -> None:
        super().__init__()
        self.prepare_data_per_node = False  # the shards go to shared storage
        self.data, self.batch_size, self.workers = data, batch_size, workers
        self.needs_packing = not data or waveforms.holds_records(data)
        self.shards = str(out / "shards") if self.needs_packing else data

    def prepare_data(self) -> None:
        if not self.data:
            print("No data was given, so this trains on SYNTHETIC waveforms. Use --set data=PATH for real ones.")
        if self.needs_packing and not Path(self.shards).exists():
            records = waveforms.real_records(Path(self.data)) if self.data else waveforms.synthetic_records()
            waveforms.pack(records, Path(self.shards))

    def train_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        return hpcjobs.data.shards(
            waveforms.split_shards(self.shards)[0],
            batch_size=max(self.batch_size // self.trainer.world_size, 1),
            shuffle=True,
            map=waveforms.training_example,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
        )

    def val_dataloader(self) -> DataLoader:
        held_out = waveforms.split_shards(self.shards)[1]
        return hpcjobs.data.shards(held_out, batch_size=self.batch_size, map=waveforms.validation_example)


def plot_picks(model: Picker, data: Waveforms, path: Path, rows: int = 4) -> None:
    samples = data.val_dataloader().dataset
    waves, picks = samples[list(range(min(rows, len(samples))))]  # type: ignore[arg-type]
    with torch.no_grad():
        predicted = model.eval()(waves.to(model.device)).argmax(dim=-1).cpu()
    figure = Figure(figsize=(10, 2 * len(waves)), layout="constrained")
    panels = figure.subplots(len(waves), sharex=True, squeeze=False)[:, 0]
    for axes, wave, truth, guess in zip(panels, waves, picks, predicted, strict=True):
        axes.plot(torch.arange(wave.shape[-1]) / waveforms.RATE, wave[2], color="0.45", linewidth=0.5)
        for phase, color, true_sample, sample in zip("PS", ("tab:blue", "tab:red"), truth, guess, strict=True):
            axes.axvline(
                true_sample / waveforms.RATE,
                color=color,
                linewidth=4,
                alpha=0.25,
                label=f"{phase}, reference",
            )
            axes.axvline(sample / waveforms.RATE, color=color, linestyle="--", linewidth=1, label=f"{phase}, picked")
    panels[0].legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    panels[-1].set_xlabel("seconds")
    figure.suptitle(f"Held-out {'records' if data.data else 'synthetic waveforms'}, vertical channel")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="", help="a folder of .npz records, or shards; default: synthetic")
    parser.add_argument("--out", type=Path, default=Path("outputs"))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=32, help="over all ranks")
    parser.add_argument("--width", type=int, default=8, help="channels of the first layer, a multiple of 4")
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()

    model = Picker(args.width, args.lr)
    data = Waveforms(args.data, args.out, args.batch_size, args.workers)
    best = ModelCheckpoint(args.out / "checkpoints", "best", monitor="val/loss")
    trainer = L.Trainer(
        max_steps=args.steps,
        val_check_interval=max(args.steps // 6, 1),
        check_val_every_n_epoch=None,
        strategy=DDPStrategy(static_graph=True),
        precision="16-mixed" if torch.cuda.is_available() else "32-true",
        gradient_clip_val=1.0,
        logger=TensorBoardLogger(args.out, "tensorboard"),
        callbacks=[best, LearningRateMonitor("step")],
        log_every_n_steps=4,
        enable_progress_bar=False,
    )
    trainer.fit(model, data)
    if trainer.is_global_zero:
        plot_picks(model, data, args.out / "picks.png")
        p_error, s_error = (trainer.callback_metrics[f"val/{phase}_error_s"] for phase in "ps")
        print(f"Median held-out error: P {p_error:.2f} s, S {s_error:.2f} s. Picture: {args.out / 'picks.png'}")


if __name__ == "__main__":
    main()
