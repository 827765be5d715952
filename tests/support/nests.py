"""Write a training script with loops of a random nesting, as people write them. It never names hpcjobs."""
# ruff: noqa: E501

import random
import textwrap

HEAD = """
import collections, contextlib, copy, itertools, json, math, random
import numpy as np
from tqdm import tqdm, trange
from torch.utils.data import DataLoader
from faults import *

random.seed(1), np.random.seed(2), torch.manual_seed(3)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, count):
        self.inner = samples(count)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return x + 0.1 * torch.randn(8) + random.random() / 10, y


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        inner, order = samples(40), list(range(40))
        random.shuffle(order)
        for index in order:
            yield inner[index]


class Meter:
    def __init__(self):
        self.values, self.total = collections.deque(maxlen=3), 0.0

    def add(self, value):
        self.values.append(value)
        self.total += value

    def log_every(self, iterable, header):
        count = 0
        for item in iterable:
            yield item
            count += 1
            if count % 4 == 0:
                print(header, count, sum(self.values) / len(self.values))


class Prefetcher:
    def __init__(self, loader):
        self.batches = iter(loader)
        self.ahead = next(self.batches, None)

    def next(self):
        batch, self.ahead = self.ahead, next(self.batches, None)
        return batch


def forever(loader):
    while True:
        for batch in loader:
            yield batch


def score(model):
    was_training, (x, y) = model.training, samples(16).tensors
    with torch.no_grad():
        value = nn.functional.mse_loss(model.eval()(x), y).item()
    model.train(was_training)
    return value


class Run:
    pass
"""
LOADERS = [
    "DataLoader(samples(40), batch_size=4, shuffle=True)",
    "DataLoader(Noisy(40), batch_size=4, shuffle=True)",
    "DataLoader(Noisy(40), batch_size=4, shuffle=True, num_workers=2)",
    "DataLoader(Noisy(40), batch_size=4, shuffle=True, num_workers=1, persistent_workers=True)",
    "DataLoader(samples(40), batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(5))",
    "DataLoader(data := samples(40), batch_size=4, sampler=torch.utils.data.DistributedSampler(data, 1, 0))",
    "DataLoader(Stream(), batch_size=4)",
    "DataLoader(Stream(), batch_size=4, num_workers=1)",
    "list(DataLoader(samples(40), batch_size=4))",
]
# Each has ten batches. With the loop comes a line for the script's start.
BATCHES = [
    ("for x, y in s.loader:\n    BODY", ""),
    ("for index, (x, y) in enumerate(s.loader):\n    BODY\n    s.sum += index", ""),
    ("for x, y in tqdm(s.loader):\n    BODY", ""),
    ("for index, (x, y) in enumerate(tqdm(s.loader, disable=True), 1):\n    BODY\n    s.sum += index", ""),
    ("bar = tqdm(enumerate(s.loader))\nfor index, (x, y) in bar:\n    BODY\n    bar.set_description(str(index))", ""),
    ("with tqdm(total=10) as bar:\n    for x, y in s.loader:\n        BODY\n        bar.update()\n        s.sum += bar.n", ""),
    ("for (x, y), (other, _) in zip(s.loader, s.others):\n    x = x + other / 9\n    BODY", "s.others = LOADER"),
    ("for x, y in itertools.islice(s.endless, 10):\n    BODY", "s.endless = forever(s.loader)"),
    ("for x, y in meter.log_every(s.loader, 'train'):\n    BODY", ""),
    ("for index, (x, y) in enumerate(meter.log_every(iter(s.loader), 'train')):\n    BODY", ""),
    ("for _ in range(10):\n    x, y = next(s.endless)\n    BODY", "s.endless = forever(s.loader)"),
    ("for _ in trange(10):\n    x, y = next(s.endless)\n    BODY", "s.endless = itertools.cycle(s.loader)"),
    ("for x, y in ((x * 2, y) for x, y in s.loader):\n    BODY", ""),
    ("for x, y in DataLoader(samples(40), batch_size=4, shuffle=True):\n    BODY", ""),
    ("for rows in torch.randperm(40).split(4):\n    x, y = s.table[rows]\n    BODY", "s.table = samples(40)"),
    (
        "for _ in range(10):\n    try:\n        x, y = next(s.batches)\n    except StopIteration:\n"
        "        s.batches = iter(s.loader)\n        x, y = next(s.batches)\n    BODY",
        "s.batches = iter(s.loader); next(s.batches)",
    ),
    ("ahead = Prefetcher(s.loader)\nbatch = ahead.next()\nwhile batch is not None:\n    x, y = batch\n    BODY\n    batch = ahead.next()", ""),
    ("batches = iter(s.loader)\nwhile (batch := next(batches, None)) is not None:\n    x, y = batch\n    BODY", ""),
    ("count = 0\nfor x, y in s.endless:\n    BODY\n    count += 1\n    if count == 10:\n        break", "s.endless = forever(s.loader)"),
]  # fmt: skip
LOSS = "loss = nn.functional.mse_loss(s.model(x), y)"
STEPS = [
    f"s.optimizer.zero_grad()\n{LOSS}\nloss.backward()\ns.optimizer.step()",
    f"{LOSS}\nloss.backward()\nnn.utils.clip_grad_norm_(s.model.parameters(), 0.5)\ns.optimizer.step()\ns.optimizer.zero_grad()",
    f"for _ in range(2):\n    {LOSS}\n    loss.backward()\ns.optimizer.step()\ns.optimizer.zero_grad()",
    f"{LOSS}\nloss.backward()\nif s.count % 3 == 2:\n    s.optimizer.step()\n    s.optimizer.zero_grad()",
    f"{LOSS} + s.critic(x).square().mean()\nloss.backward()\nfor each in (s.optimizer, s.second):\n    each.step()\n    each.zero_grad()",
    f"for _ in range(2):\n    s.second.zero_grad()\n    (s.critic(x) - s.model(x).detach()).square().mean().backward()\n    s.second.step()\ns.optimizer.zero_grad()\n{LOSS} + s.critic(x).mean()\nloss.backward()\ns.optimizer.step()",
    f"def closure():\n    s.optimizer.zero_grad()\n    {LOSS}\n    loss.backward()\n    return loss\nloss = s.optimizer.step(closure)",
]  # fmt: skip
AFTER_A_STEP = [
    "s.schedule.step()",
    "for mean, weight in zip(s.average.parameters(), s.model.parameters()):\n    mean.lerp_(weight.detach(), 0.2)",
    "s.optimizer.param_groups[0]['lr'] *= 0.99",
    "if s.count % 7 == 0:\n    s.best = min(s.best, score(s.model))",
    "with open(OUT / 'rows.txt', 'a') as rows:\n    print(s.count, loss.item(), file=rows)",
    "s.sum += np.random.rand()",
]
BEFORE_AN_EPOCH = [
    "if hasattr(getattr(s.loader, 'sampler', None), 'set_epoch'):\n    s.loader.sampler.set_epoch(s.epochs)",
    "s.sum += s.stages.pop()",
    "s.scale = random.random()",
    "if score(s.model) < 0:\n    raise ValueError",
    "s.model[2].p = 0.1 + s.epochs / 100",
    "s.optimizer = torch.optim.SGD(s.model.parameters(), 0.05 / (1 + s.epochs), momentum=0.9)",
    "with open(OUT / 'rows.txt', 'a') as rows:\n    print('epoch', s.epochs, file=rows)",
]
AFTER_AN_EPOCH = [
    "s.sum += s.scale",
    "if (now := score(s.model)) < s.best:\n    s.best, s.kept = now, copy.deepcopy(s.model.state_dict())",
    "for x, y in DataLoader(Noisy(8), batch_size=4):\n    s.sum += x.sum().item()",
    "s.model[0].weight.requires_grad_(s.epochs % 2 == 0)",
]
# Each has two passes.
OUTER = [
    "for VAR in range(2):\n    BODY",
    "for VAR in trange(1, 3):\n    BODY",
    "for _, VAR in enumerate([3, 5]):\n    BODY",
    "VAR = 0\nwhile VAR < 2:\n    VAR += 1\n    BODY",
    "VAR = 0\nwhile True:\n    BODY\n    VAR += 1\n    if VAR == 2:\n        break",
    "for VAR in itertools.count():\n    if VAR == 2:\n        break\n    BODY",
    "for VAR in range(9):\n    with contextlib.suppress(KeyError):\n        BODY\n    if VAR == 1:\n        break\nelse:\n    s.sum += 100",
]
BUILD = """
s = Run()
s.model, s.critic, s.loader = network(), network(), LOADER
s.average = copy.deepcopy(s.model).requires_grad_(False)
s.optimizer, s.second = torch.optim.Adam(s.model.parameters(), 0.01), torch.optim.RMSprop(s.critic.parameters(), 0.01)
s.schedule = torch.optim.lr_scheduler.StepLR(s.optimizer, 3, 0.9)
s.count, s.epochs, s.sum, s.scale, s.best, s.kept = 0, 0, 0.0, 1.0, math.inf, None
s.stages, s.history, s.by_name = list(range(PASSES)), [], collections.defaultdict(list)
"""
RESULT = """
weights = [each.sum().item() for model in (s.model, s.critic, s.average) for each in model.parameters()]
kept = s.kept and [each.sum().item() for each in s.kept.values()]
results.append([weights, kept, s.count, s.epochs, s.sum, s.best, s.history, s.by_name, torch.rand(1).item()])
"""
END = """
rows = (OUT / 'rows.txt').read_text() if (OUT / 'rows.txt').exists() else ''
finish(results=hashlib.sha256(json.dumps([results, rows]).encode()).hexdigest(), last=results[-1][2:])
"""


def filled(frame, body):
    before, _, after = frame.partition("BODY")
    start = before.rfind("\n") + 1
    return before[:start] + textwrap.indent(body.strip("\n"), before[start:]) + after


def compose(seed):
    """Return the script, and how many batches it trains."""
    draw, definitions = random.Random(seed), []

    def some(choices):
        return "".join(f"{each}\n" for each in draw.sample(choices, draw.randint(0, 2)))

    def perhaps_called(body, value):
        """Leave it in place, or move it to a function or a method whose result is collected."""
        name, way = f"part{len(definitions)}", draw.randrange(5)
        if way < 2:
            return f"{body}\ns.sum += {value}"
        definitions.append(filled(f"def {name}(s):\n    BODY\n    return {value}\nRun.{name} = {name}", body))
        return [f"s.history.append({name}(s))", f"s.by_name['loss'].append(s.{name}())", f"s.sum += {name}(s)"][way - 2]

    loop, start = draw.choice(BATCHES)
    step = f"witness()\n{draw.choice(STEPS)}\nmeter.add(loss.item())\ns.count += 1\n{some(AFTER_A_STEP)}"
    body = perhaps_called(f"meter = Meter()\n{filled(loop, step)}", "meter.total")
    depth = draw.choice([0, 1, 1, 1, 1, 2, 2])
    for level in range(depth):
        if level == 0:
            body = f"{some(BEFORE_AN_EPOCH)}{body}\ns.epochs += 1\n{some(AFTER_AN_EPOCH)}"
        body, name = f"{body.rstrip()}\ns.sum += pass{level}", f"pass{level}"
        if draw.random() < 0.15:
            frame = f"def part{len(definitions)}(s):\n    for {name} in range(9):\n        BODY\n        if {name}:\n"
            definitions.append(filled(f"{frame}            return {name} + s.count\n    return 1000", body))
            body = f"s.sum += part{len(definitions) - 1}(s)"
        else:
            body = perhaps_called(filled(draw.choice(OUTER).replace("VAR", name), body), name)
    times, again = draw.choice([(1, ""), (1, ""), (1, ""), (2, "in a row"), (2, "folds")])
    build = (BUILD + start).replace("LOADER", draw.choice(LOADERS)).replace("PASSES", str(2**depth * times))
    whole = "\n".join([build, *[body] * (2 if again == "in a row" else 1), RESULT])
    whole = f"results = []\n{filled('for fold in range(2):' + chr(10) + '    BODY', whole) if again == 'folds' else whole}{END}"
    main = filled("def main():\n    BODY\nmain()", whole) if draw.random() < 0.6 else whole
    return "\n\n".join([HEAD, *definitions, main]) + "\n", 10 * 2**depth * times


def faults(seed, batches):
    draw = random.Random(-seed)
    stops = sorted(draw.sample(range(1, batches - 2), draw.randint(1, 3)))
    return ",".join(f"{draw.choice(['term', 'term', 'kill'])}@{step}" for step in stops)
