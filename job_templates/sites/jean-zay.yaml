# Written from the site's public documentation. It has NOT been run there.
# From IDRIS (of the first three, the opening sections):
#   http://www.idris.fr/en/docs/jean-zay/slurm/slurm_partitions_gpu
#   http://www.idris.fr/en/docs/jean-zay/slurm/slurm_partitions_cpu
#   http://www.idris.fr/en/docs/jean-zay/environnement/espaces-disques
#   https://github.com/idriscnrs/picotron_tutorial_jean-zay (slurm/run_step8.slurm)
# From its users:
#   https://github.com/jean-zay-users/jean-zay-doc (docs/tips, docs/examples)
#   https://github.com/bigscience-workshop/bigscience (jz/compute-resources.md, jz/slurm/README.md)
description: Jean Zay at IDRIS (V100 nodes, unless a constraint picks A100 or H100).
clusters: [jean-zay]   # as users' public scripts test it
required: [account]    # the project and the kind of hours, like abc@h100 or abc@cpu
internet: false

# No partition is needed. A GPU job goes to the nodes with four V100s; choose others by constraint:
#   V100 with 32 GB   --constraint v100-32g
#   A100, 8 a node    --constraint a100 --account abc@a100 --cpus 8
#   H100, 4 a node    --constraint h100 --account abc@h100 --cpus 24, and `module load arch/h100` first in `setup`
# For a CPU job: --gpus 0 --account abc@cpu.
gpus: 1
cpus: 10               # a quarter of a V100 node
sbatch:
  hint: nomultithread  # so that `cpus` counts cores, not threads
mem: none              # memory follows the cores (4 GB each with V100s); users report that --mem is refused

scratch: $SCRATCH
purge_after: 30d       # of files that are unused
