name: motion
description: Text to motion in four stages; a VQ-VAE, tokens, a language model, and tuning on templated captions.
code: ../examples/motion
requires: [matplotlib, omegaconf, pytorch_lightning, tensorboard, wandb]
params:
  data: ""            # a folder of {train,test}/ACTION/*.npy; empty for synthetic motion
  prompt: a clip of walking
  batch_size: 32      # over all ranks
  codes: 128
  vqvae_steps: 300
  vqvae_width: 64
  vqvae_depth: 1
  vqvae_lr: 5e-3
  context: 16         # tokens, of two frames each
  lm_width: 48        # a multiple of 4
  lm_depth: 1
  pretrain_steps: 200
  pretrain_lr: 1e-2
  tune_steps: 100
  tune_lr: 5e-3
inputs: [data]
stages:
  vqvae:
    script: ../examples/motion/train.py
    args:
      - --stage=vqvae
      - --data={{ data }}
      - --out={{ run_dir }}/outputs
      - steps={{ vqvae_steps }}
      - lr={{ vqvae_lr }}
      - batch_size={{ batch_size }}
      - codes={{ codes }}
      - width={{ vqvae_width }}
      - depth={{ vqvae_depth }}
  tokens:
    script: ../examples/motion/make_tokens.py
    nodes: 1
    gpus: 0
    args:
      - --vqvae={{ stages.vqvae.best }}
      - --data={{ data }}
      - --out={{ run_dir }}/outputs
  pretrain:
    script: ../examples/motion/train.py
    args:
      - --stage=pretrain
      - --tokens={{ stages.tokens.outputs }}/tokens.pt
      - --out={{ run_dir }}/outputs
      - steps={{ pretrain_steps }}
      - lr={{ pretrain_lr }}
      - batch_size={{ batch_size }}
      - context={{ context }}
      - width={{ lm_width }}
      - depth={{ lm_depth }}
  tune:
    script: ../examples/motion/train.py
    args:
      - --stage=tune
      - --tokens={{ stages.tokens.outputs }}/tokens.pt
      - --init-from={{ stages.pretrain.best }}
      - --vqvae={{ stages.vqvae.best }}
      - --data={{ data }}
      - --prompt={{ prompt }}
      - --out={{ run_dir }}/outputs
      - steps={{ tune_steps }}
      - lr={{ tune_lr }}
      - batch_size={{ batch_size }}
      - context={{ context }}
      - width={{ lm_width }}
      - depth={{ lm_depth }}
