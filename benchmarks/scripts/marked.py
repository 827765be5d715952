"""A plain loop, and loops over text whose names get them marked. It prints the seconds that its argument asks for."""

import importlib
import sys
import time

import torch

LINES = [f"Line {number}: the quick brown fox, and a rather lazy dog" for number in range(100_000)]


def tokenize_for_training(line, vocabulary):
    return [vocabulary.setdefault(word.strip(",:"), len(vocabulary)) for word in line.lower().split()]


def with_for():
    began, vocabulary = time.thread_time(), {}
    for line in LINES:
        tokenize_for_training(line, vocabulary)
    return time.thread_time() - began


def with_while():
    began, vocabulary, number = time.thread_time(), {}, 0
    while number < len(LINES):
        tokenize_for_training(LINES[number], vocabulary)
        number += 1
    return time.thread_time() - began


def train(steps, seconds):
    model = torch.nn.Linear(8, 1)
    optimizer, began = torch.optim.SGD(model.parameters(), 0.01), 0
    loader = torch.utils.data.DataLoader(torch.ones(steps, 8))
    for step, x in enumerate(loader):
        began = time.thread_time() if step == 20 else began
        time.sleep(seconds)
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if not seconds:
            return time.time()
    return (time.thread_time() - began) / (steps - 20)


if sys.argv[1] == "start":
    for number in range(500):
        importlib.import_module(f"project.part{number // 25}.module{number}")
    print("figure", time.time(), train(3, 0))
elif sys.argv[1] == "step":
    print("figure", train(120, 0.05))
else:
    # In turns with a copy that has no marks, so that the machine's load meets both.
    plain = {"LINES": LINES, "time": time}
    with open(__file__) as source:
        text = source.read()
    exec(text[text.index("\ndef tokenize") : text.index("\ndef train")], plain)
    model = torch.nn.Linear(8, 1) if sys.argv[2:] else None
    pairs = [(globals()[sys.argv[1]](), plain[sys.argv[1]]()) for _ in range(15)]
    print("figure", *(each for pair in pairs for each in pair))
