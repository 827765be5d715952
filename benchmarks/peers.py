"""One script, started by hpcjobs and by each of its peers, each set up as its own manual advises."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import submitit

from support.user import until

SCRIPT = Path(__file__).with_name("scripts") / "train.py"
PEERS = ("srun", "submitit", "torchrun")
DEFAULTS = {"nodes": 2, "ranks": 2, "steps": 100_000, "step_seconds": 0.05, "checkpoint_every": 100}
DEFAULTS |= {"hang_seconds": 1800, "partition": "spot", "minutes": 30, "warning": 20, "workers": 0, "flags": ()}
_numbers = itertools.count()


class Job:
    def __init__(self, launcher, lab, user, **settings):
        self.lab, self.user, self.out = lab, user, user.folder / f"job-{next(_numbers)}"
        self.settings = settings = DEFAULTS | settings
        self.out.mkdir()
        # hpcjobs needs no timeout from the script to end a hang.
        timeout = 1800 if launcher == "hpcjobs" else settings["hang_seconds"]
        (self.out / "settings.json").write_text(json.dumps(settings | {"collective_timeout": timeout}))
        self._setup = [f"date +%s.%N >> {self.out}/starts", f"export BENCH_OUT={self.out} OMP_NUM_THREADS=1"]
        self.run = None
        self.id = getattr(self, f"_{launcher}")(**settings)

    def _hpcjobs(self, nodes, ranks, partition, minutes, hang_seconds, checkpoint_every, script=SCRIPT.name, **_):
        for name in {SCRIPT.name, script}:
            shutil.copy(SCRIPT.with_name(name), self.user.project)
        if line := self.settings.get("line"):
            script = self.user.write("run.sh", f"{line} {script}").name
        self.user.write("job.yaml", json.dumps({"script": script, "setup": self._setup}))
        options = ["--nodes", nodes, "--gpus", ranks, "--partition", partition, "--time", minutes]
        options += ["--hang-timeout", f"{hang_seconds}s", "--checkpoint-every", f"{checkpoint_every or 10**9}steps"]
        self.run = self.user.submit("job.yaml", *options, *self.settings["flags"])
        return self.run.events("submitted")[0]["job_id"]

    def _sbatch(self, command, *options):
        settings = self.settings
        (self.out / "job.sh").write_text("\n".join(["#!/bin/bash", *self._setup, command, ""]))
        layout = [f"-N{settings['nodes']}", f"--gres=gpu:{settings['ranks']}", f"-p{settings['partition']}"]
        common = [f"-t{settings['minutes']}", "--requeue", "--open-mode=append", f"-o{self.out}/log", f"-D{self.out}"]
        with mock.patch.dict(os.environ, self.user.env, clear=True):
            return self.lab.slurm("sbatch", "--parsable", *layout, *common, *options, self.out / "job.sh").strip()

    def _srun(self, ranks, warning, **_):
        command = f"srun --kill-on-bad-exit {sys.executable} {SCRIPT}"
        return self._sbatch(command, f"--ntasks-per-node={ranks}", f"--signal=SIGUSR1@{warning}")

    def _torchrun(self, nodes, ranks, **_):
        first = "$(scontrol show hostnames | head -1)"
        rendezvous = f"--rdzv-backend=c10d --rdzv-endpoint={first}:29400 --rdzv-id=$SLURM_JOB_ID"
        torchrun = f"{sys.executable} -m torch.distributed.run --nnodes={nodes} --nproc-per-node={ranks}"
        # With the shared store, restarted gloo ranks find the addresses of the dead ones.
        command = f"TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 srun {torchrun} --max-restarts=100 {rendezvous} {SCRIPT}"
        return self._sbatch(command, "--ntasks-per-node=1")

    def _submitit(self, nodes, ranks, partition, minutes, warning, **_):
        script = str(SCRIPT)

        class Training(submitit.helpers.Checkpointable):
            def __call__(self):
                import runpy

                runpy.run_path(script, run_name="__main__")

        with mock.patch.dict(os.environ, self.user.env, clear=True):
            executor = submitit.AutoExecutor(self.out, cluster="slurm", slurm_max_num_timeout=100)
            executor.update_parameters(nodes=nodes, tasks_per_node=ranks, gpus_per_node=ranks, timeout_min=minutes)
            executor.update_parameters(slurm_partition=partition, slurm_setup=self._setup, slurm_signal_delay_s=warning)
            executor.update_parameters(slurm_srun_args=["--kill-on-bad-exit"])
            return executor.submit(Training()).job_id

    def steps(self):
        """Return (time, step, rank 0's process) for each step so far."""
        path = self.out / "steps"
        lines = path.read_text().splitlines(True) if path.exists() else []
        return [tuple(map(float, line.split())) for line in lines if line.endswith("\n")]

    @property
    def started_at(self):
        return float((self.out / "starts").read_text().split()[0])

    @property
    def finished(self):
        return (self.out / "finished").exists()

    @property
    def is_gone(self):
        return not self.lab.queue()

    def wait_for(self, condition, timeout=300):
        """Return whether it came true before the job was gone."""
        turns = itertools.count()  # asking Slurm all the time would slow down what is measured
        until(lambda: condition() or (next(turns) % 30 == 29 and self.is_gone), "the job", timeout)
        return bool(condition())

    def signal(self, rank, number):
        os.kill(int((self.out / f"pid-{rank}").read_text()), number)

    def end(self):
        self.user.end_everything()
        self.lab.slurm("scancel", self.id, check=False)
        until(lambda: self.is_gone, "an empty queue")
