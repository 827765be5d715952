"""Random masks, batches grouped by length, and an epoch that accumulation does not divide (transformers 39215, 17032).
`adafactor` has bfloat16 weights under Adafactor, whose state is in 32 bits. `plateau` lowers the rate by the
evaluation.
"""

import transformers
from lean import MODE
from lean_hf import Faults, arguments, finish_trainer, row, tokenizer
from transformers import Trainer

transformers.set_seed(3)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}
model, more = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)), {}
if "adafactor" in MODE:
    model, more = model.bfloat16(), {"optim": "adafactor"}
if "plateau" in MODE:
    more = {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 1},
        "eval_strategy": "steps",
        "eval_steps": 2,
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
        "neftune_noise_alpha": 5,
        "eval_on_start": True,
    }
data = [{"input_ids": row(n, 6 + n % 9)["input_ids"]} for n in range(62)]
args = arguments(
    num_train_epochs=3,
    gradient_accumulation_steps=3,
    per_device_train_batch_size=2,
    train_sampling_strategy="group_by_length",
    **more,
)
collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.4)
trainer = Trainer(model, args, collator, data, data[:8], callbacks=[Faults()])
finish_trainer(trainer, loss=trainer.train().training_loss)
