"""What the cases for Hugging Face's Trainer share."""

import hashlib
import random
from pathlib import Path

import transformers
from lean import OUT, RANK, fault, finish
from transformers import TrainerCallback, TrainingArguments

WORDS = ["<pad>", "<eos>", "<mask>", "<unk>", *"abcdefghijklmnopqrstuvwxyz01"]


class Faults(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        fault(state.global_step + 1)


def tokenizer():
    import tokenizers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "mask_token": "<mask>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def llama():
    transformers.set_seed(3)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 32,
    }
    ends = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **ends, attention_dropout=0.1))


def row(number, length=8):
    draw = random.Random(number)
    ids = [draw.randrange(4, 32) for _ in range(length)]
    return {"input_ids": ids, "labels": ids}


def arguments(kind=TrainingArguments, **options):
    usual = {
        "output_dir": str(OUT / "model"),
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "logging_steps": 3,
    }
    return kind(**{**usual, "report_to": [], "disable_tqdm": True, "save_strategy": "no", **options})


def finish_trainer(trainer, **more):
    def steady(entry):
        return {k: v for k, v in entry.items() if not any(w in k for w in ("time", "second"))}

    state, folder = trainer.state, Path(trainer.args.output_dir)
    best = state.best_model_checkpoint and Path(state.best_model_checkpoint).name
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()) if RANK == 0 else []
    saved = [
        (f, hashlib.sha256((folder / f).read_bytes()).hexdigest()[:12]) for f in files if f.endswith("safetensors")
    ]
    history = [steady(entry) for entry in state.log_history] if RANK == 0 else []
    place = state.global_step, state.epoch, state.best_metric, best
    finish(trainer.model, state=place, file=files, saved=saved, log=history, **more)
