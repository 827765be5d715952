"""A script that hpcjobs cannot resume, through a real preemption; and a shell beside it."""

import pytest

from support.user import SCRIPTS


@pytest.mark.parametrize("uses_grace", ["", pytest.param("1", marks=pytest.mark.thorough)])
def test_a_preempted_loop_keeps_its_checkpoints_and_a_shell_reaches_its_nodes(lab, researcher, uses_grace):
    user = researcher.without_torch()
    user.write("own_loop.py", (SCRIPTS / "own_loop.py").read_text())
    options = ["--nodes", 2, "--gpus", 2, "--cpus", 1, "--set", "env.GREETING=a b", "--set", "setup=export FROM=setup"]
    run = user.submit("own_loop.py", *options, args=["folders"], faults="wait@45", uses_grace=uses_grace)
    run.until(lambda: "waiting" in run.logs(), "step 45")

    hosts = run.events("allocation_started")[0]["hosts"]
    show = 'echo "$SLURMD_NODENAME|$SLURM_JOB_ID|$CUDA_VISIBLE_DEVICES|$GREETING|$FROM|$PWD|$1"; exit 7'
    for node in (1, hosts[0]):
        said = user.run("shell", run.id, "--node", node, "--", "sh", "-c", show, "sh", "$(x) *", status=7).stdout
        assert said == f"{hosts[node == 1]}|{run.job_id}|0,1|a b|setup|{user.project}|$(x) *\n"
    assert "from 0 to 1" in user.run("shell", run.id, "--node", 2, status=2).stderr

    lab.preempt()
    assert run.wait()["resumable"] is False and run.causes() == ["preempted", "finished"]
    copies = sorted(path.read_text() for path in run.folder.glob("kept-checkpoints/attempt-001/**/model.safetensors"))
    assert copies == ["step 30 of attempt 1", "step 40 of attempt 1"]
    assert "has no node" in user.run("shell", run.id, status=2).stderr
