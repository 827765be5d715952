"""An ordinary submitit program. Its one argument is the word that changes."""

import os
import sys
import time
from pathlib import Path

import submitit
from submitit_helper import add


class Counter(submitit.helpers.Checkpointable):
    def __init__(self):
        self.count, self.starts = 0, []

    def __call__(self, flag):
        self.starts.append(self.count)
        while len(self.starts) == 1:
            self.count += 1
            Path(flag).touch()
            time.sleep(0.1)
        return self.starts


def place():
    environment = submitit.JobEnvironment()
    print("hello from", environment.global_rank)
    exported = submitit.helpers.TorchDistributedEnvironment().export()
    assert (exported.rank, exported.master_addr) == (int(os.environ["RANK"]), environment.hostnames[0])
    return environment.global_rank, environment.num_tasks, environment.hostname, os.environ["SLURM_JOB_PARTITION"]


def fail():
    raise ValueError("no good")


executor = submitit.AutoExecutor(folder="logs/%j", cluster=sys.argv[1])
executor.update_parameters(timeout_min=10, slurm_partition="spot", slurm_array_parallelism=2, name="sums")
print([job.result() for job in executor.map_array(add, [1, 2, 3], [10, 20, 30])])

executor.update_parameters(name="fails")
failing = executor.submit(fail)
executor.update_parameters(name="tasks", nodes=2, tasks_per_node=2)
tasks = executor.submit(place)
print([(rank, total, partition) for rank, total, _, partition in tasks.results()], len({r[2] for r in tasks.results()}))
print("hello from 3" in tasks.task(3).stdout(), tasks.state)
assert tasks.get_info()["NodeList"].startswith("n")
try:
    failing.result()
except submitit.core.utils.FailedJobError as error:
    print("ValueError: no good" in str(error))

executor.update_parameters(name="counter", nodes=1, tasks_per_node=1, gpus_per_node=1)
first, second = executor.submit(Counter(), "counting").result()
print(first, second > 0)
