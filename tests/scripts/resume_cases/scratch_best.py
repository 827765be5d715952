"""Two fits in a row. Each keeps its best checkpoint in a temporary folder, loads it, and removes the folder."""

import tempfile

import lightning.pytorch as L
from rig import OUT, Net, fault, finish, trainer
from torch import nn
from torch.utils.data import DataLoader


class Member(Net):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def training_step(self, ids, index):
        fault(100 * self.number + self.global_step + 1)  # term@205 is step 5 of the second fit
        return self.loss(ids)


train, val = DataLoader(range(32), batch_size=4, shuffle=True), DataLoader(range(8), batch_size=4)
members = nn.ModuleList()
for number in (1, 2):
    with tempfile.TemporaryDirectory(dir=OUT) as folder:
        best, model = L.callbacks.ModelCheckpoint(folder, monitor="val_loss"), Member(number)
        trainer(max_epochs=2, callbacks=[best]).fit(model, train, val)
        members.append(Member.load_from_checkpoint(best.best_model_path, number=number))
finish(members)
