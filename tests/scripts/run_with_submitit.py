"""A script that submits a training itself, in the way that many papers' code does, with the guide's two changes."""

import argparse
import os
from pathlib import Path

import submitit


class Trainer:
    def __init__(self, args):
        self.args = args

    def __call__(self):
        import launched

        job = submitit.JobEnvironment()
        self.args.out = self.args.out.replace("%j", str(job.job_id))
        assert self.args.dist_url == "env://" and os.environ["RANK"] == str(job.global_rank)
        launched.train(job.global_rank, job.num_tasks, self.args)

    def checkpoint(self):
        return submitit.helpers.DelayedSubmission(type(self)(self.args))


args = argparse.Namespace(out=str(Path("jobs/%j").absolute()), lr=0.1, steps=60, seed=0, own_loop=False, local_rank=0)
executor = submitit.AutoExecutor(folder=args.out, slurm_max_num_timeout=30, cluster="hpcjobs")
executor.update_parameters(mem_gb=4, gpus_per_node=1, tasks_per_node=1, cpus_per_task=1, nodes=2, timeout_min=30)
executor.update_parameters(slurm_partition="batch", slurm_signal_delay_s=120, name="paper")
args.dist_url = "env://"
print(executor.submit(Trainer(args)).job_id)
