name: onset
description: Pick seismic P and S arrivals with a 1-D U-Net, from WebDataset shards.
script: ../examples/onset/train.py
code: ../examples/onset
requires: [matplotlib, tensorboard]
params:
  data: ""          # a folder of .npz records, or shards; empty for synthetic waveforms
  steps: 300
  batch_size: 32    # over all ranks
  width: 8
  lr: 1e-2
  workers: 1
inputs: [data]
args:
  - --data={{ data }}
  - --out={{ run_dir }}/outputs
  - --steps={{ steps }}
  - --batch-size={{ batch_size }}
  - --width={{ width }}
  - --lr={{ lr }}
  - --workers={{ workers }}
