from concurrent.futures import ThreadPoolExecutor

from support.user import SCRIPTS, until


def test_a_submitit_program_runs_with_one_word_changed(lab, researcher):
    researcher.without_torch()
    for name in ("submitit_program.py", "submitit_helper.py"):
        researcher.write(name, (SCRIPTS / name).read_text())
    with ThreadPoolExecutor() as pool:
        program = pool.submit(researcher.python, "submitit_program.py", "hpcjobs")
        until(lambda: (researcher.project / "counting").exists() or program.done(), "the checkpointable job")
        lab.preempt()
        assert program.result().splitlines() == [
            "[11, 22, 33]",
            f"{[(rank, 4, 'spot') for rank in range(4)]} 2",
            "True COMPLETED",
            "True",
            "0 True",
        ]
    runs = {run["name"]: (run["state"], run["attempts"]) for run in researcher.json("status")}
    assert runs.items() >= {"sums/2": ("completed", 1), "fails": ("failed", 1), "counter": ("completed", 2)}.items()


def test_an_array_can_share_its_jobs(researcher):
    researcher.without_torch().write(
        "packed.py",
        "import os, submitit\n"
        "def where(number):\n    return number, os.environ['SLURM_JOB_ID'], submitit.JobEnvironment().job_id\n"
        "executor = submitit.AutoExecutor(folder='logs/%j', cluster='hpcjobs')\n"
        "executor.update_parameters(gpus_per_node=1, hpcjobs_settings={'pack': 4})\n"
        "results = [job.result() for job in executor.map_array(where, range(4))]\n"
        "print(*(len(set(column)) for column in zip(*results)))\n",
    )
    assert researcher.python("packed.py").split() == ["4", "1", "4"]
