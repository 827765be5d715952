devices: 8
num_nodes: 4
epochs: 3
checkpoints: ${oc.env:OUT}/checkpoints
