name: resnet
description: A scaling study of ResNet-18 on one GPU, on two, and on two with mixed precision.
script: ../examples/resnet/train.py
code: ../examples/resnet
requires: [tensorboard]
prepare: python ../examples/resnet/fetch_resnet.py --pretrained={{ pretrained }}
params:
  data: ""          # a folder of IDX files, named as MNIST's; empty for synthetic images
  pretrained: ""    # a Hub model like timm/resnet18.a1_in1k, or a .safetensors file; empty to start afresh
  steps: 160
  batch_size: 64    # over all ranks, so every variant does the same work
  width: 16         # the published network has 64, as any pretrained one does
  image_size: 28
  lr: 5e-3
  precision: 32-true
inputs: [data]
args:
  - --data={{ data }}
  - --out={{ run_dir }}/outputs
  - --pretrained={{ pretrained }}
  - --steps={{ steps }}
  - --batch-size={{ batch_size }}
  - --width={{ width }}
  - --image-size={{ image_size }}
  - --lr={{ lr }}
  - --precision={{ precision }}
variants:
  - {name: 1gpu, gpus: 1}
  - {name: 2gpu, gpus: 2}
  - {name: 2gpu-mixed, gpus: 2, params: {precision: 16-mixed}}
