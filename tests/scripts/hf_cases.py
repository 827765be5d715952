"""Unmodified Trainer scripts, one for each argument. See probe.py for OUT and FAULTS; places are like `mlm:3`."""

import functools
import json
import os
import random
import sys
import time

import probe
import torch
import transformers as T
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["[PAD]", "[UNK]", "[MASK]", "[EOS]", *(f"w{number}" for number in range(28))]


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]", "eos_token": "[EOS]"}
    return T.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_input_names=["input_ids", "attention_mask"], **special
    )


def ids(number):
    return [4 + (number * 7 + place * (1 + number % 3)) % 28 for place in range(12)]


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return {"input_ids": ids(number + random.randrange(2))}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ({"input_ids": ids(number + self.epoch + random.randrange(5))} for number in range(self.count))


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return T.BertForMaskedLM(T.BertConfig(vocab_size=32, max_position_embeddings=16, **sizes))


def gpt(**more):
    tokens = {"bos_token_id": 3, "eos_token_id": 3, "pad_token_id": 0, **more}
    return T.GPT2LMHeadModel(T.GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2, **tokens))


class Probe(T.TrainerCallback):
    """It also keeps state, as callbacks do, and lets that bear on the weights."""

    def __init__(self):
        self.steps, self.epochs = 0, []

    def on_train_begin(self, args, state, control, **_):
        probe.record("process", pid=os.getpid())

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs.append(state.global_step)

    def on_step_begin(self, args, state, control, **_):
        time.sleep(float(os.environ.get("SLOW_STEP", 0.2)) * probe.is_slow())
        probe.meet_faults(f"{CASE}:{state.global_step + 1}")

    def on_step_end(self, args, state, control, model, **_):
        self.steps += 1
        weight = next(each for each in model.parameters() if each.requires_grad)
        if not args.deepspeed:  # whose own copy of the weights is the one that counts
            weight.data.mul_(1 - 1e-4 * (self.steps % 3 + len(self.epochs)))
        probe.record("batch", at=[CASE, state.global_step, state.epoch])

    def on_prediction_step(self, args, state, control, **_):
        probe.meet_faults(f"{CASE}:eval{state.global_step}")

    def on_save(self, args, state, control, **_):
        probe.meet_faults(f"{CASE}:saved{state.global_step}")


def arguments(kind=T.TrainingArguments, **more):
    usual = {
        "output_dir": str(probe.OUT / CASE),
        "per_device_train_batch_size": 2,
        "num_train_epochs": 3,
        "learning_rate": 1e-2,
        "warmup_steps": 2,
        "logging_steps": 3,
        "save_steps": 4,
        "save_total_limit": 2,
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(**{**usual, **more})


def masked(data=None, kind=T.Trainer, callbacks=(), collator_seed=None, **more):
    """An epoch has six batches on each rank."""
    args = arguments(**more)
    collator = T.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5, seed=collator_seed)
    data = Rows(11 * args.world_size) if data is None else data
    return kind(bert(), args, collator, data, Rows(6), callbacks=[Probe(), *callbacks])


def mlm():
    return masked(eval_strategy="steps", eval_steps=5, eval_on_start=True, disable_tqdm=False)


def long():
    return masked(
        max_steps=60, num_train_epochs=1, gradient_accumulation_steps=2, dataloader_num_workers=1, save_steps=20
    )


def accumulation():
    return masked(gradient_accumulation_steps=4, num_train_epochs=7, logging_strategy="epoch", save_strategy="epoch")


def one_step_epochs():
    return masked(gradient_accumulation_steps=8, num_train_epochs=14, ignore_data_skip=True, neftune_noise_alpha=5)


def workers():
    return masked(dataloader_num_workers=2, dataloader_persistent_workers=True, eval_strategy="epoch")


def seeded_collator():
    return masked(collator_seed=3, eval_strategy="steps", eval_steps=2)


def stream():
    return masked(Stream(25), max_steps=16, gradient_accumulation_steps=2, dataloader_num_workers=0)


def hub_stream():
    import datasets

    data = datasets.Dataset.from_dict({"input_ids": [ids(number) for number in range(24)]})
    data = data.to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=5)
    return masked(data, max_steps=18, dataloader_num_workers=1, accelerator_config={"dispatch_batches": False})


def early_stopping():
    """No evaluation counts as better than the first."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    every = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 1, "num_train_epochs": 9}
    return masked(
        callbacks=[T.EarlyStoppingCallback(6, 10.0)], lr_scheduler_type="reduce_lr_on_plateau", **best, **every
    )


def subclass():
    class Annealed(T.Trainer):
        weight = 1.0

        def compute_loss(self, model, inputs, *args, **kwargs):
            self.weight *= 0.95
            return self.weight * super().compute_loss(model, inputs, *args, **kwargs)

        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 2, shuffle=True, collate_fn=self.data_collator)

    return masked(kind=Annealed)


def second_stage():
    """It has been trained and evaluated before, and goes on from its own checkpoint."""

    class Forwarding(T.Trainer):
        def _maybe_log_save_evaluate(self, loss, *args, **kwargs):
            super()._maybe_log_save_evaluate(loss, *args, **kwargs)

    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    trainer = masked(kind=Forwarding, num_train_epochs=1, eval_strategy="steps", eval_steps=4, **workers)
    trainer.train()
    trainer.evaluate()
    trainer.args.num_train_epochs = 2
    return trainer


def searching():
    trainer = masked(num_train_epochs=1)
    trainer.train = functools.partial(trainer.train, trial={})
    return trainer


def own_loop():
    class Own(T.Trainer):
        def _inner_training_loop(self, *args, **kwargs):
            return super()._inner_training_loop(*args, **kwargs)

    return masked(kind=Own)


def extended():
    return masked(num_train_epochs=int(OPTIONS["epochs"]), lr_scheduler_type=OPTIONS["schedule"], save_steps=5)


def mixed_precision():
    return masked(fp16=True)


def tensorboard():
    return masked(report_to=["tensorboard"], logging_steps=1, eval_strategy="epoch")


def wandb():
    return masked(report_to=["wandb"], logging_steps=1)


def seq2seq():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = T.T5ForConditionalGeneration(T.T5Config(vocab_size=32, decoder_start_token_id=0, eos_token_id=3, **sizes))
    generates = {"predict_with_generate": True, "generation_max_length": 4, "eval_strategy": "epoch"}
    args = arguments(T.Seq2SeqTrainingArguments, **generates)
    rows = [
        {"input_ids": ids(number), "labels": ids(number)[:: 2 + number % 2]} for number in range(11 * args.world_size)
    ]
    collator = T.DataCollatorForSeq2Seq(tokenizer(), model)

    def score(output):
        return {"sum": int(output.predictions.sum())}

    return T.Seq2SeqTrainer(model, args, collator, rows, rows[:4], compute_metrics=score, callbacks=[Probe()])


def lora_config():
    import peft

    return peft.LoraConfig(r=2, lora_dropout=0.2, fan_in_fan_out=True, task_type="CAUSAL_LM")


def lora():
    import peft

    args, collator = arguments(), T.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return T.Trainer(
        peft.get_peft_model(gpt(), lora_config()), args, collator, Rows(11 * args.world_size), callbacks=[Probe()]
    )


def sft():
    import datasets
    import trl

    args = arguments(trl.SFTConfig, bf16=False, max_length=16)
    texts = [" ".join(WORDS[each] for each in ids(number)) for number in range(11 * args.world_size)]
    data = datasets.Dataset.from_dict({"text": texts})
    return trl.SFTTrainer(
        gpt(), args, train_dataset=data, processing_class=tokenizer(), callbacks=[Probe()], peft_config=lora_config()
    )


def zero(stage):
    config = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 10_000)
    config |= {"zero_optimization": {"stage": stage, **buckets}, "zero_allow_untested_optimizer": True}
    return masked(deepspeed=config, gradient_accumulation_steps=2, num_train_epochs=5, optim="adamw_torch")


zero2, zero3 = functools.partial(zero, 2), functools.partial(zero, 3)


def sharded(version):
    config = {
        "version": version,
        "transformer_layer_cls_to_wrap": ["GPT2Block"],
        "state_dict_type": "SHARDED_STATE_DICT",
    }
    os.environ["FSDP_VERSION"] = str(version)  # transformers 4 takes it only from there
    args = arguments(
        fsdp="full_shard auto_wrap", fsdp_config=config, eval_strategy="steps", eval_steps=3, save_strategy="no"
    )
    collator = T.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return T.Trainer(gpt(tie_word_embeddings=False), args, collator, Rows(22), Rows(6), callbacks=[Probe()])


fsdp, fsdp2 = functools.partial(sharded, 1), functools.partial(sharded, 2)


def zero_redundancy():
    class Trainer(T.Trainer):
        def create_optimizer(self, *_):
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self.accelerator.device_placement = False  # or it would ask each rank for the whole state
            self.optimizer = ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=0.01)
            return self.optimizer

    return masked(kind=Trainer, save_strategy="no")


def finds_its_checkpoint(trainer):
    os.makedirs(trainer.args.output_dir, exist_ok=True)
    return trainer.train(resume_from_checkpoint=T.trainer_utils.get_last_checkpoint(trainer.args.output_dir))


def weights_of(trainer):
    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_fp32_param

        return [safe_get_full_fp32_param(each) for each in trainer.model.parameters()]
    optimizer = trainer.optimizer.optimizer.optim if CASE == "zero_redundancy" else trainer.optimizer
    return [
        trainer.model.state_dict() if CASE != "fsdp" else [*trainer.model.parameters()],
        optimizer.state_dict()["state"],
    ]


def without_times(logs):
    left_out = ("runtime", "per_second", "_time")
    if CASE == "zero3":  # the Trainer estimates it from the parameters that happen to be gathered
        left_out += ("total_flos",)
    return {name: value for name, value in logs.items() if not name.endswith(left_out)}


results, OPTIONS = {}, dict(word.split("=") for word in sys.argv[1:] if "=" in word)
for CASE in (word for word in sys.argv[1:] if "=" not in word):
    trainer = globals()[CASE]()
    try:
        output = finds_its_checkpoint(trainer)
    finally:
        probe.record("process", left_at=trainer.state.global_step)
    probe.meet_faults(f"{CASE}:end")
    if CASE == "wandb":
        sys.modules["wandb"].finish()
    state = {
        "weights": probe.fingerprint(weights_of(trainer)),
        "history": [without_times(logs) for logs in trainer.state.log_history],
        "output": [output.global_step, output.training_loss],
        "best": str(trainer.state.best_model_checkpoint).rpartition("/")[2],
        "random": torch.rand(1).item(),
        "on": trainer.args.device.type,
    }
    trainer.accelerator.wait_for_everyone()
    state["folders"] = sorted(path.name for path in (probe.OUT / CASE).glob("checkpoint-*"))
    probe.record("result", name=CASE, state=results.setdefault(CASE, state))
(probe.OUT / f"digest-{probe.RANK}.txt").write_text(json.dumps(results))
