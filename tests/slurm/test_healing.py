"""Hangs, bad nodes, and the doctor."""

import pytest

from support.user import assert_identical

ON_HOST = "import os, socket\nhost = socket.gethostname()\n"


def test_a_frozen_and_a_sleeping_rank_are_named_and_change_nothing(steady, straight):
    options = ["--hang-timeout", "6s", "--checkpoint-every", "10steps"]
    run = steady(*options, slow_attempts=0, faults="stop@batch:25,sleep@batch:55")
    run.until(lambda: run.status()["stalled"], "the stall to show")
    run.wait()
    assert run.causes() == ["hung", "hung", "finished"]
    frozen, asleep, _ = run.why()["decisions"]
    assert "rank 3 on n2 is frozen" in frozen["detail"] and "rank 3 on n2 is stuck in meet_faults" in asleep["detail"]
    assert all("This rank's stack" in run.logs("--rank", rank, "--attempt", 2) for rank in range(4))
    assert (run.why()["cause"], run.why()["rank"], run.why()["host"]) == ("hang", 3, "n2")
    assert_identical(run, straight, ranks=4, every_batch=False)


def test_a_node_that_fails_its_check_or_keeps_failing_is_left_out(lab, researcher):
    researcher.without_torch().write(
        "job.py", f"{ON_HOST}if host == os.environ['FLAKY']:\n    os.kill(os.getpid(), 9)\n"
    )
    with lab.read_only("n2", researcher.make_folder(researcher.home)):
        run = researcher.submit("job.py", "--nodes", 2, flaky="")
        run.wait()
        assert run.causes() == ["bad_node", "finished"]
        assert run.events("attempt_started")[-1]["hosts"] == ["n1", "n3"]
        assert "n2 failed its check: it cannot write to the run folder" in run.why()["detail"]
        whole_cluster = researcher.submit("job.py", "--nodes", 3, flaky="")
        whole_cluster.wait("failed")
        assert "no other nodes are left" in whole_cluster.why()["decisions"][0]["decision"]

    researcher.write("broken/sitecustomize.py", f"{ON_HOST}if host == 'n2':\n    os._exit(3)\n")
    run = researcher.submit("job.py", "--nodes", 2, flaky="", pythonpath=researcher.project / "broken")
    run.wait()
    assert run.why()["detail"] == "n2 failed its check: the job's Python does not start there"

    run = researcher.submit("job.py", "--nodes", 2, flaky="n1")
    run.wait()
    assert run.causes() == ["rank_killed"] * 3 + ["finished"]
    assert "without n1, as n1 failed 3 times in a row" in run.why()["decisions"][2]["decision"]


def doctor(user, *options, status):
    checks = user.json("doctor", *options, status=status)
    assert all(check["fix"] for check in checks if check["result"] != "ok")
    return {check["name"]: check for check in checks if status == 0 or check["result"] == "fail"}


def test_a_new_cluster_is_surveyed_and_the_doctor_passes(researcher):
    assert "sites/lab.yaml" in researcher.run("init", "--site").stdout
    assert "#SBATCH --partition=batch" in researcher.run("submit", "steady.py", "--dry-run").stdout
    checks = doctor(researcher, status=0)
    asked = {"profile", "interpreter", "shared folder", "devices", "all-reduce", "signals", "next job", "verdict"}
    assert {name for name, check in checks.items() if check["result"] == "ok"} >= asked and "scratch speed" in checks
    assert "n1, n2" in checks["shared folder"]["found"] and "No GPU took part" in checks["verdict"]["found"]


@pytest.mark.thorough
def test_the_doctor_fails_for_the_right_reason(lab, researcher):
    assert list(doctor(researcher, "--gpus", 9, status=1)) == ["request"]
    with lab.read_only("n2", researcher.make_folder(researcher.home)):
        assert "n2 failed its check" in doctor(researcher, "--nodes", 3, status=1)["shared folder"]["found"]
    checks = doctor(researcher, "--set", "env.GLOO_SOCKET_IFNAME=ib9", status=1)
    assert list(checks) == ["all-reduce"] and "ib9" in checks["all-reduce"]["found"]
