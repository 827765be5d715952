"""Dead and bad nodes, with a spare beside them and without. Two nodes train, and the lab's third stands by."""

import json
import os
import signal

import pytest

from support.user import assert_identical, stand_ins, until
from support.waiter import WAITER, finish, until_on

thorough = pytest.mark.thorough
SPARE = ("--spare-nodes", 1)
ONLY_IN_MEMORY = ("--checkpoint-every", "30m", "--set", "memory_checkpoints=5steps")


@pytest.fixture
def waiter(researcher):
    researcher.without_torch().write("job.py", WAITER)

    def start(*options, **env):
        return researcher.submit("job.py", "--nodes", 2, "--gpus", 1, *SPARE, *options, **env)

    return start


def hosts_of(run):
    return [event["hosts"] for event in run.events("attempt_started")]


def assert_left_nothing(lab, run):
    until(lambda: not lab.queue() and not run.user.processes(), "the last job and process to leave", timeout=60)


@pytest.mark.parametrize("how", ["power-off", pytest.param("kill-node", marks=thorough)])
def test_a_spare_takes_a_dead_nodes_place_in_the_same_job(lab, steady, straight, how):
    run = steady(*SPARE, *ONLY_IN_MEMORY)
    run.until_training(batches=12)
    with lab.dead("n2", how):
        status = run.wait()
        assert_left_nothing(lab, run)
    assert run.causes() == ["node_lost", "finished"]
    assert hosts_of(run) == [["n1", "n2"], ["n1", "n3"]] and len(run.events("allocation_started")) == 1
    assert_identical(run, straight, ranks=4, every_batch=False)
    assert run.events("fit_started")[-1]["from_memory"] and status["steps_redone"] <= 10
    assert run.events("attempt_ended")[0]["made_progress"]
    assert "replaced n2 by the spare n3" in run.why()["decisions"][0]["decision"]
    assert "n2 by n3" in run.user.run("status", run.id).stdout
    [report] = run.user.json("report", run.id)
    assert report["spares"]["replacements"] == 1
    # Three nodes of two GPUs until the replacement, and two from then on.
    assert 0 < report["spares"]["idle_gpu_hours"] < report["allocated_seconds"] * 2 / 3600
    assert 4 < report["gpu_hours"] * 3600 / report["allocated_seconds"] < 6
    assert "in 1 allocation," in run.user.run("report", run.id).stdout


@thorough
def test_with_no_spare_the_survivors_checkpoint_reaches_the_disk(lab, steady, straight):
    run = steady(*ONLY_IN_MEMORY)
    run.until_training(batches=12)
    with lab.dead("n2"):
        status = run.wait()
    assert run.causes() == ["node_lost", "finished"] and hosts_of(run)[1] == ["n1", "n3"]
    saved = run.events("checkpoint_saved")[0]
    assert saved["from_memory"] and saved["step"] == run.events("fit_started")[-1]["step"] > 0
    assert status["steps_redone"] <= 10
    assert_identical(run, straight, ranks=4, every_batch=False)


@thorough
@pytest.mark.parametrize(("options", "how"), [((), "power-off"), (("--set", "requeue=false"), "kill-node")])
def test_a_job_that_loses_its_supervisors_node_saves_and_makes_way(lab, steady, straight, options, how):
    run = steady(*SPARE, *ONLY_IN_MEMORY, *options)
    run.until_training(batches=12)
    # Only events are read until then, so it is not `status` that ends the job.
    with lab.dead("n1", how):
        run.until(lambda: run.events("notice") and "RUNNING" not in str(lab.queue()), "the end of the job")
        assert run.events("checkpoint_saved")[0]["from_memory"]
        assert run.status()["state"] == "restarting"
    assert run.wait()["steps_redone"] <= 10
    assert run.causes() == ["node_lost", "finished"]
    assert len({event["job_id"] for event in run.events("allocation_started")}) == 2
    assert_identical(run, straight, ranks=4, every_batch=False)
    assert_left_nothing(lab, run)


@thorough
def test_status_ends_a_job_that_has_lost_its_supervisor_and_its_watchdog(lab, researcher, waiter):
    run = waiter()
    until_on(run, 1, "n1", "n2")

    def watchdogs():
        found = [
            each for each in researcher.processes() if "--watchdog" in each.info["cmdline"] and each.name() != "srun"
        ]
        return found[1:] and found

    for process in until(watchdogs, "the watchdogs"):
        process.kill()
    with lab.dead("n1"):
        until(lambda: run.status()["state"] == "restarting", "status to notice")
    finish(run)
    assert run.causes() == ["node_lost", "finished"]


@thorough
def test_a_spare_takes_a_bad_nodes_place(lab, researcher, waiter):
    with lab.read_only("n2", researcher.make_folder(researcher.home)):
        finish(run := waiter())
    assert run.causes() == ["bad_node", "finished"] and hosts_of(run)[1] == ["n1", "n3"]
    assert len(run.events("allocation_started")) == 1

    researcher.write("broken/sitecustomize.py", "import os\nif os.uname().nodename == 'n2':\n    os._exit(3)\n")
    finish(run := waiter(pythonpath=researcher.project / "broken"))
    assert run.causes() == ["bad_node", "finished"] and len(run.events("allocation_started")) == 1

    # The supervisor stays on its node, and the rendezvous moves.
    run = waiter(flaky="n1")
    until_on(run, 4, "n3", "n2")
    finish(run)
    assert run.causes() == ["rank_killed"] * 3 + ["finished"] and len(run.events("allocation_started")) == 1
    for number, host in enumerate(["n3", "n2"]):
        env = json.loads((run.out / f"4-{host}").read_text())
        assert (env["MASTER_ADDR"], env["SLURM_JOB_NODELIST"], env["SLURM_NNODES"]) == ("n3", "n3,n2", "2")
        assert env["SLURM_NODEID"] == env["SLURM_PROCID"] == env["RANK"] == str(number)
        assert "SLURM_PTY_PORT" not in env
    assert researcher.run("submit", "job.py", "--nodes", 2, "--spare-nodes", 2, status=2).stderr.count("nodes to 1")


@thorough
def test_a_dead_or_bad_spare_is_only_noted_and_the_next_dead_node_needs_the_queue(lab, researcher, waiter):
    with lab.read_only("n3", researcher.make_folder(researcher.home)):
        run = waiter()
        run.until(lambda: run.events("node_released"), "the spare to be given back")
        assert "spare n3: it failed its check" in researcher.run("status", run.id).stdout
        finish(run)
    assert run.causes() == ["finished"]

    run = waiter()
    until_on(run, 1, "n1", "n2")
    with lab.dead("n3"):
        run.until(lambda: run.events("node_released") and lab.is_down("n3"), "Slurm to notice")
    assert not run.causes()
    with lab.dead("n2"):
        run.until(lambda: run.events("decided") and lab.is_down("n2"), "a decision")
    finish(run)
    assert run.causes() == ["node_lost", "finished"]
    assert [len(event["hosts"]) for event in run.events("allocation_started")] == [3, 3]


@thorough
@pytest.mark.parametrize("lab", ["default-timeouts"], indirect=True)
@pytest.mark.parametrize("how", ["power-off", "unplug-node"])
def test_a_node_that_comes_back_before_slurm_has_missed_it_disturbs_nothing(lab, researcher, waiter, how):
    run = waiter()
    until_on(run, 1, "n1", "n2")
    with lab.dead("n2", how):
        until_on(run, 2, "n1", "n3")

    def processes_on_n2():
        return [each for each in researcher.processes() if each.info["environ"].get("SLURMD_NODENAME") == "n2"]

    lab.slurm("srun", "-wn2", "true")
    until(lambda: not processes_on_n2(), "its launcher and watchdog to leave")
    finish(run)
    assert run.causes() == ["node_lost", "finished"] and len(run.events("allocation_started")) == 1


@thorough
@pytest.mark.parametrize("lab", ["default-timeouts"], indirect=True)
@pytest.mark.parametrize(("dead", "other"), [("n2", "n3"), ("n3", "n2")], ids=["trains", "spare"])
def test_a_job_that_is_given_a_dead_node_goes_on_without_it(lab, waiter, dead, other):
    run = waiter("--set", 'setup=touch "$OUT/set-up"; until [ -e "$OUT/go" ]; do sleep 0.1; done')
    run.until((run.out / "set-up").exists, "the job to start")
    with lab.dead(dead, "kill-node"):
        finish(run)
        assert_left_nothing(lab, run)
    assert run.causes()[0] == ("node_lost" if dead == "n2" else "rank_killed")
    assert hosts_of(run)[-1] == ["n1", other] and len(run.events("allocation_started")) == 1


@thorough
@pytest.mark.parametrize("may_shrink", [True, False], ids=["released", "kept"])
def test_after_a_replacement_the_job_survives_slurms_notice_a_launchers_death_and_preemption(
    lab, researcher, waiter, may_shrink
):
    refusing = stand_ins(researcher, scontrol='case "$*" in *NodeList=*) exit 1;; esac; exec $REAL "$@"')
    run = waiter("--partition", "spot", **({} if may_shrink else refusing))
    until_on(run, 1, "n1", "n2")
    with lab.dead("n2"):
        until_on(run, 2, "n1", "n3")
        until(lambda: lab.is_down("n2"), "Slurm to notice")
        assert run.causes() == ["node_lost"]
        [launcher, *_] = [each for each in researcher.processes() if "hpcjobs.launcher" in each.info["cmdline"][1:3]]
        os.kill(launcher.pid, signal.SIGKILL)
        until_on(run, 3, "n1", "n3")
    lab.preempt()
    until_on(run, 4, "n1", "n2")
    finish(run)
    assert run.causes() == ["node_lost", "rank_killed", "preempted", "finished"]
    first, second = run.events("allocation_started")
    assert len(second["hosts"]) == 3 and first["job_id"] != second["job_id"], "a job that has shrunk is not requeued"
    assert_left_nothing(lab, run)
