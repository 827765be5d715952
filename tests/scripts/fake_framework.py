"""The least that an adapter must do. In a resume, it prints which things are as they were saved, at each moment."""

import json
import sys
import types

import probe
import torch

from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume import unwrapping
from hpcjobs.training.resume.adapter import Adapter, Layout
from hpcjobs.training.resume.engine import Engine, Point
from hpcjobs.training.resume.fits import fits_of
from hpcjobs.training.resume.wrapped_loader import WrappedLoader
from hpcjobs.training.script_state.walk import Area, Root


class Stream:
    """It has no length."""

    def __iter__(self):
        return (torch.randn(2) for _ in range(6))


class Checkpointer:
    wants_one_file, loads_optimizers = True, False

    def __init__(self, adapter):
        self.adapter = adapter

    def dump(self, shards):
        return {"state_dict": self.adapter.objects["model"].state_dict()}

    def take(self, path, content):
        self.adapter.objects["model"].load_state_dict(content["state_dict"])


class Fake(Adapter):
    step, device, layout = 0, torch.device("cpu"), Layout.REPLICATED

    def __init__(self):
        self.objects, self.own = {}, types.SimpleNamespace(total=0.0)
        self.checkpointer = Checkpointer(self) if "checkpointer" in sys.argv else None
        self.engine = Engine(fits_of(Rank.current), self)

    def parts(self):
        return unwrapping.parts_among(self.objects, self.layout)

    def roots(self):
        return [*unwrapping.roots_among(self.parts()), Root("own", self.own, Area.MODEL)]

    def counters(self):
        self.position()  # it loads the next batch, which draws
        return self.observed()

    def position(self):
        return self.data.position(may_load=True)

    def loaders_made(self):
        return {"train": {}}

    def make_loaders(self, stage="train", made=None):
        with self.engine.making_loaders(stage, list, 0):
            self.data = WrappedLoader(self.engine.fit, Stream())
        self.say("make_loaders")

    def set_counters(self, saved):
        self.say("set_counters")

    def on_restored(self):
        self.say("on_restored")

    def observed(self):
        optimizer = self.objects["optimizer"]
        return {
            "weights": probe.fingerprint(self.objects["model"].state_dict()),
            "optimizer": probe.fingerprint(optimizer.state_dict()),
            "script": self.own.total,
            "data": self.data and self.data.done,
            "rng": probe.fingerprint(torch.get_rng_state()),
        }

    def say(self, moment):
        if self.engine.fit.resumed:
            print("moment", moment, *(name for name, value in self.observed().items() if value == self.saved[name]))

    def run(self):
        engine = self.engine
        engine.open(is_built=False)
        if resumed := engine.fit.resumed:
            self.step, self.saved = resumed.step, resumed.states["counters"]
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        self.objects = {"model": model, "optimizer": optimizer}
        for point in (Point.BUILT, Point.BEFORE_START_HOOKS):
            engine.reached(point)
            self.say(point.name)
        if not resumed:
            self.make_loaders()
            self.data.begin(0)
        engine.start()
        torch.nn.init.normal_(model.weight)  # the script's start-up hook
        optimizer.param_groups[0]["lr"] /= 2
        self.say("hooks")
        engine.reached(Point.READY)
        self.say("READY")
        for batch in self.data:
            probe.meet_faults(f"step:{self.step + 1}")
            (loss := (model(batch) * torch.rand(1)).sum()).backward()
            optimizer.step()
            self.own.total, self.step = self.own.total + loss.item(), self.step + 1
            engine.step_end(validates=False, pauses=False, must_save=False)
        engine.finish()


fake = Fake()
with fake.engine.running():
    fake.run()
(probe.OUT / "digest-0.txt").write_text(json.dumps(fake.observed()))
