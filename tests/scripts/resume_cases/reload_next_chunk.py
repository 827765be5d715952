"""train_dataloader() hands out the next chunk of a big data set in each epoch."""

import lightning.pytorch as L
import torch
from rig import MODE, Net, finish, trainer
from torch.utils.data import DataLoader


class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.chunk = 0

    def train_dataloader(self):
        ids = torch.arange(24) + 100 * self.chunk
        self.chunk += 1
        return DataLoader(ids, batch_size=4)


class SavedData(Data):  # argument `saved`: the same, with Lightning's own way of saving a DataModule's state
    def state_dict(self):
        return {"chunk": self.chunk}

    def load_state_dict(self, state):
        self.chunk = state["chunk"]


model = Net()
trainer(max_epochs=4, reload_dataloaders_every_n_epochs=1).fit(model, SavedData() if "saved" in MODE else Data())
finish(model)
