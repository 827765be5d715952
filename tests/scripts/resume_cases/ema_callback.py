"""Shadow weights in a callback's dict, swapped in for validation and at the end. `saved` adds a state_dict."""

import lightning.pytorch as L
import torch
from rig import MODE, Net, finish, trainer
from torch.utils.data import DataLoader


class Ema(L.Callback):
    def __init__(self):
        self.shadow = {}

    def on_train_start(self, trainer, model):
        self.shadow = self.shadow or {name: p.detach().clone() for name, p in model.named_parameters()}

    def on_train_batch_end(self, trainer, model, *args):
        for name, p in model.named_parameters():
            self.shadow[name].lerp_(p.detach(), 0.1)

    def swap(self, trainer, model):
        for name, p in model.named_parameters() if self.shadow else ():
            p.data, self.shadow[name] = self.shadow[name], p.data

    on_validation_start = on_validation_end = on_train_end = swap


class SavedEma(Ema):
    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


model = Net()
fit = trainer(max_epochs=4, callbacks=[SavedEma() if "saved" in MODE else Ema()])
fit.fit(model, DataLoader(torch.arange(32), batch_size=4, shuffle=True), DataLoader(torch.arange(8), batch_size=4))
finish(model)
