name: audio
description: Benchmark audio front ends and back ends on spoken digits, with DeepSpeed and wandb.
script: ../examples/audio/train.py
code: ../examples/audio
requires: [omegaconf, wandb, deepspeed]
prepare: python ../examples/audio/fetch_wav2vec.py --front-end={{ front_end }} --model={{ model }}
params:
  data: ""            # a folder of {digit}_{speaker}_{take}.wav; empty for synthetic tones
  task: digit         # digit or speaker
  front_end: logmel   # logmel or wav2vec
  model: facebook/wav2vec2-base-960h  # wav2vec only: a Hub model, or a folder
  layer: 6            # wav2vec only
  back_end: mlp       # linear, mlp or transformer
  width: 128
  depth: 2
  steps: 200
  batch_size: 32      # over all ranks
  lr: 3e-3
inputs: [data]
args:                 # the rest of config.yaml is set after `--`, like `-- front_end.mels=40`
  - --data={{ data }}
  - --out={{ run_dir }}/outputs
  - task={{ task }}
  - front_end.kind={{ front_end }}
  - front_end.model={{ model }}
  - front_end.layer={{ layer }}
  - back_end.kind={{ back_end }}
  - back_end.width={{ width }}
  - back_end.depth={{ depth }}
  - steps={{ steps }}
  - batch_size={{ batch_size }}
  - lr={{ lr }}
