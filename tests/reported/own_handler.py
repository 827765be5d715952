"""A callback of the script's own catches SIGTERM, and ends the fit in good order: by `should_stop`, or by an `exit`."""

import signal
import sys

import lightning.pytorch as L
from common import WORLD, Model, loader, result, weights
from rig import MODE, OUT, trainer


class Graceful(L.Callback):
    warned = False

    def on_train_start(self, *_):
        if "early" not in MODE:
            self.listen()

    def listen(self):
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "warned", True))

    def on_train_batch_end(self, fitter, *_):
        if fitter.strategy.reduce_boolean_decision(self.warned, all=False):
            fitter.save_checkpoint(OUT / "preempted.ckpt")
            if "exit" in MODE:
                sys.exit(0)
            fitter.should_stop = True


model, fitter = Model(), trainer(max_epochs=4, callbacks=[graceful := Graceful()], enable_checkpointing=False)
if "early" in MODE:  # before the fit
    graceful.listen()
fitter.fit(model, loader(24 * WORLD, shuffle=True))
result(weights=weights(model), steps=fitter.global_step)
