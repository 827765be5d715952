"""Fine-tune a causal language model with LoRA. It is an ordinary Trainer script, and uses nothing of hpcjobs."""

import argparse
import os
from pathlib import Path

import peft
import transformers
from fetch_model import DEFAULT, fetch


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT, help="a Hub name or a folder")
    parser.add_argument("--data", default="", help="a text file")
    parser.add_argument("--out", default="outputs")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=4, help="over all ranks")
    parser.add_argument("--context", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--held-out", type=int, default=32, help="the most samples to evaluate on")
    parser.add_argument("--lora-rank", type=int, default=8)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--prompt", default="A function definition")
    return parser.parse_args()


def read_text(path: str) -> str:
    if path:
        return Path(path).read_text(encoding="utf-8-sig", errors="replace")
    from pydoc_data.topics import topics

    print("No data was given, so this trains on Python's language reference.")
    # Some topics repeat others, and the held-out part must be new.
    paragraphs = (" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


def main() -> None:
    args = parse()
    folder = fetch(args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(read_text(args.data), verbose=False)["input_ids"]
    starts = range(0, len(tokens) - args.context + 1, args.context)
    samples = [dict.fromkeys(("input_ids", "labels"), tokens[start : start + args.context]) for start in starts]
    if len(samples) < 10:
        raise SystemExit(f"{args.data} has {len(tokens)} tokens; at least {10 * args.context} are needed.")
    split = len(samples) * 9 // 10
    held_out = samples[split :: max((len(samples) - split) // args.held_out, 1)][: args.held_out]

    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=args.lora_rank,
        lora_alpha=2 * args.lora_rank,
        lora_dropout=0.05,
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), lora)
    os.environ["TENSORBOARD_LOGGING_DIR"] = str(Path(args.out, "tensorboard"))
    settings = transformers.TrainingArguments(
        output_dir=args.out,
        max_steps=args.steps,
        per_device_train_batch_size=max(args.batch_size // int(os.environ.get("WORLD_SIZE", 1)), 1),
        per_device_eval_batch_size=4,
        learning_rate=args.lr,
        warmup_steps=args.steps // 10,
        logging_steps=max(args.steps // 20, 1),
        save_steps=max(args.steps // 2, 1),
        save_total_limit=1,
        ddp_find_unused_parameters=False,
        report_to=["tensorboard"],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=samples[:split], eval_dataset=held_out)

    # A new LoRA adapter changes nothing, so this is the base model's loss.
    before = trainer.evaluate(metric_key_prefix="base")["base_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model(str(Path(args.out, "adapter")))
    if trainer.is_world_process_zero():
        prompt = tokenizer(args.prompt, return_tensors="pt").to(settings.device)
        output = model.generate(
            **prompt, max_new_tokens=40, do_sample=True, top_k=20, pad_token_id=tokenizer.eos_token_id
        )
        text = str(tokenizer.decode(output[0], skip_special_tokens=True))
        Path(args.out, "sample.txt").write_text(text + "\n", encoding="utf-8")
        print(f"Held-out loss: {before:.3f} for the base model, {after:.3f} after fine-tuning.\nSample: {text}")


if __name__ == "__main__":
    main()
