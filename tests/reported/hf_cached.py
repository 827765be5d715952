"""Prompts are chosen at random in datasets.map, whose result is cached, and a random part of the held-out data is used
to evaluate. A later attempt finds the cache, so the map draws nothing (datasets 7127, ArcticTraining 84).
"""

import random

import datasets
from lean import OUT
from lean_hf import Faults, arguments, finish_trainer, llama, row
from transformers import Trainer


def with_a_prompt(example):
    ids = [random.choice((4, 5, 6)), *example["input_ids"]]
    return {"input_ids": ids, "labels": ids}


if not (OUT / "data").exists():
    datasets.Dataset.from_list([row(n) for n in range(96)]).save_to_disk(OUT / "data")
model = llama()  # it sets the seed
data = datasets.load_from_disk(OUT / "data").map(with_a_prompt, cache_file_name=str(OUT / "mapped.arrow"))
train, held_out = data.select(range(32)), data.select(random.sample(range(32, 96), 8))
args = arguments(
    eval_strategy="steps",
    save_strategy="steps",
    eval_steps=3,
    save_steps=3,
    num_train_epochs=3,
    load_best_model_at_end=True,
    save_total_limit=1,
)
trainer = Trainer(model, args, train_dataset=train, eval_dataset=held_out, callbacks=[Faults()])
finish_trainer(trainer, loss=trainer.train().training_loss)
