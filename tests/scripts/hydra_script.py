"""A Hydra script. It sets a variable before it imports torch, so its ranks are spawned, not forked."""

import os
import sys

os.environ["CUDA_VISIBLE_DEVICES"] = "3"
TORCH_CAME_FIRST = "torch" in sys.modules

import hydra  # noqa: E402
import lightning as L  # noqa: E402
import probe  # noqa: E402
from lightning.pytorch.demos.boring_classes import BoringModel  # noqa: E402


@hydra.main(config_path="habits", config_name="config", version_base="1.1")
def main(config):
    assert not TORCH_CAME_FIRST
    trainer = L.Trainer(max_epochs=config.epochs, limit_train_batches=6, callbacks=[probe.callback(L)])
    trainer.fit(BoringModel())
    probe.result(trainer)


if __name__ == "__main__":
    main()
