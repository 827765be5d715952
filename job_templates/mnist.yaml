name: mnist
description: Profile a small CNN on MNIST, with traces and operator tables for each rank.
script: ../examples/mnist/train.py
code: ../examples/mnist
requires: [tensorboard, torchinfo]
params:
  data: ""          # a folder of MNIST's IDX files; empty for synthetic digits
  epochs: 6
  batch_size: 64    # over all ranks
  width: 16
  lr: 5e-3
  profile_steps: 3  # in each attempt; 0 turns the profiler off
inputs: [data]
args:
  - --data={{ data }}
  - --out={{ run_dir }}/outputs
  - --epochs={{ epochs }}
  - --batch-size={{ batch_size }}
  - --width={{ width }}
  - --lr={{ lr }}
  - --profile-steps={{ profile_steps }}
