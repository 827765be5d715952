"""It holds tokens as scripts do. Its argument names the adapter. After the stop at step 5, all tokens are new."""

import base64
import dataclasses
import os
import sys
import types
import urllib.parse
from pathlib import Path

import torch
from rig import OUT, Net, fault, finish, trainer

import hpcjobs


def age():
    return "renewed-and-longer" if os.environ["HPCJOBS_ATTEMPT"] == "2" else "first"


os.environ.update(HF_TOKEN=f"FAKE-hf-{age()}", SORT_KEY="validation_loss")
if "forgets" not in sys.argv or age() == "first":
    os.environ["OPENAI_KEY"] = f"FAKE-openai/{age()}"
Path(".env").write_text(f"export DB_PASSWORD='FAKE-db-{age()}'  # renewed\n")


@dataclasses.dataclass
class Login:
    name: str
    key: str


def fetched():
    """A token that is in no variable."""
    return f"FAKE-fetched-{age()}"


def tokens():
    password = Path(".env").read_text().split("'")[1]
    return os.environ["HF_TOKEN"], os.environ.get("OPENAI_KEY", ""), password


def holders():
    token, key, password = tokens()
    return {
        "header": {"Authorization": f"Bearer {token}", "sort": os.environ["SORT_KEY"]},
        "login": Login("me", key),
        "url": "https://example.invalid/?k=" + urllib.parse.quote(key, safe=""),
        "encoded": (password.encode(), bytearray(password.encode()), {token}, {key: Path(password)}),
        "urls": [f"{number}?{token}" for number in range(1001)],
    }


def connect(owner):
    owner.token, owner.held = fetched(), holders()
    owner.basic = {"Authorization": "Basic " + base64.b64encode(f"me:{tokens()[2]}".encode()).decode()}


def use(owner, step):
    """What a step takes from the environment comes back only from the checkpoint."""
    if step == 1:
        owner.late, token = holders(), os.environ["HF_TOKEN"]
        owner.closure = lambda: token
    fault(step)


def check(owner, model):
    now = types.SimpleNamespace()
    connect(now)
    is_current = [vars(owner)[name] == value for name, value in vars(now).items()]
    finish(model, is_current=[*is_current, owner.late == now.held, owner.closure() == tokens()[0]])


def lightning():
    import lightning.pytorch as L

    class Upload(L.Callback):
        def on_fit_start(self, *_):
            connect(self)
            self.saved = tokens()[0]

        def on_train_batch_start(self, trainer, *_):
            use(self, trainer.global_step + 1)

        def state_dict(self):
            return {"saved": self.saved}

        def load_state_dict(self, state):
            assert state["saved"] == tokens()[0]

    class Model(Net):
        def __init__(self, hub, sort_key):
            super().__init__()
            self.save_hyperparameters()

    model, upload = Model({"token": tokens()[0]}, os.environ["SORT_KEY"]), Upload()
    loader = torch.utils.data.DataLoader(torch.arange(16), 4)
    trainer(max_epochs=2, callbacks=[upload], enable_checkpointing=False, limit_val_batches=0).fit(model, loader)
    check(upload, model)


def plain():
    model, client = torch.nn.Linear(1, 1), types.SimpleNamespace()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    connect(client)
    for step in hpcjobs.context().loop(model=model, optimizer=optimizer).steps(8):
        use(client, step + 1)
        model(torch.rand(1)).backward()
        optimizer.step()
    check(client, model)


def huggingface():
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    class Upload(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            connect(self)

        def on_step_begin(self, args, state, *_, **__):
            use(self, state.global_step + 1)
            state.trial_name = tokens()[0]

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(str(OUT), max_steps=8, hub_token=tokens()[0], **quiet)
    model, upload = Model(1, 1), Upload()
    transformers.Trainer(model, arguments, train_dataset=[{"x": torch.ones(1)}] * 32, callbacks=[upload]).train()
    check(upload, model)


globals()[sys.argv[1]]()
