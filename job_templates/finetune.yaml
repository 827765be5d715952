name: finetune
description: LoRA on a small pretrained language model, with Hugging Face's Trainer.
script: ../examples/finetune/train.py
code: ../examples/finetune
requires: [tensorboard]
prepare: python ../examples/finetune/fetch_model.py --model={{ model }}
params:
  data: ""                        # a text file; empty for Python's language reference
  model: distilbert/distilgpt2    # a Hub name, or the full path of a model's folder
  steps: 40
  batch_size: 4                   # over all ranks
  context: 64                     # tokens in a sample
  held_out: 32                    # the most samples to evaluate on
  lora_rank: 8
  lr: 2e-3
  prompt: A function definition
inputs: [data]
args:
  - --data={{ data }}
  - --model={{ model }}
  - --out={{ run_dir }}/outputs
  - --steps={{ steps }}
  - --batch-size={{ batch_size }}
  - --context={{ context }}
  - --held-out={{ held_out }}
  - --lora-rank={{ lora_rank }}
  - --lr={{ lr }}
  - --prompt={{ prompt }}
