"""A rank sees what it would see as one of srun's tasks."""

import json
import resource

SHOW = """
import json, os, resource
seen = {**os.environ, "pid": os.getpid(), "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)}
json.dump(seen, open(f"{os.environ['OUT']}/{os.environ['SLURM_PROCID']}.json", "w"))
"""
# They name the job, the step or srun's process, and so differ between any two.
OF_ANY_TWO_JOBS = (
    *("JOB", "STEP_ID", "STEPID", "PORT", "SUBMIT", "PID", "SCRIPT_CONTEXT", "EXPORT_ENV", "UMASK", "SLUID"),
    *("MEM_PER", "LAUNCH_NODE", "COMM_HOST"),
)


def test_slurms_variables_and_the_limit_on_open_files(researcher):
    researcher.without_torch().write("show.py", SHOW)
    researcher.write("job.yaml", "script: show.py\nsetup: [ulimit -Sn 256]\n")
    run = researcher.submit("job.yaml", "--nodes", 2, "--gpus", 2, "--cpus", 3)
    run.wait()
    theirs = researcher.make_folder(researcher.folder / "srun")
    request = ["-N2", "--gres=gpu:2", "--ntasks-per-node=2", "-c3", "-o/dev/null", "--wait"]
    script = "srun -c3 --distribution=block python show.py"
    researcher.slurm("env", f"OUT={theirs}", "sbatch", *request, "--wrap", script)
    for rank in range(4):
        ours, wanted = (json.loads((folder / f"{rank}.json").read_text()) for folder in (run.out, theirs))
        names = [name for name in wanted if name.startswith("SLURM") and not any(w in name for w in OF_ANY_TWO_JOBS)]
        assert {name: ours.get(name) for name in names} == {name: wanted[name] for name in names}
        assert (ours["SLURM_STEP_NUM_TASKS"], ours["SLURM_CPUS_PER_TASK"]) == ("4", "3")
        assert int(ours["SLURM_TASK_PID"]) == ours["pid"]
        assert ours["open_files"][0] == min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 20)
