"""Shell wrappers and batch files, run by their own shell."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest

from support.launching import assert_exact, left_alone, steps_of, weights, with_launched
from support.user import stand_ins

thorough = pytest.mark.thorough


@pytest.fixture
def person(user):
    return with_launched(user)


def test_a_wrapper_with_several_commands_ends_as_if_left_alone(person):
    person.write("prepare.py", "import sys\nprint('0.05')\nopen('../prepared', 'a').write(sys.stdin.read())")
    person.write("evaluate.py", "import sys\nprint('evaluated', open(sys.argv[1]).read())")
    person.write(
        "my scripts/run it.sh",
        '#!/bin/bash\nset -euo pipefail\ncd "$(dirname "${BASH_SOURCE[0]}")/.."\n'
        "export PYTHONPATH=.\nRATE=$(echo x | python prepare.py)\nNAME=$(date +%N)$(basename $(mktemp -p ..))\n"
        "rm -rf out first\n"
        'python launched.py --lr $RATE --own-loop --steps 10 | tee "first.log"\nmv out first\n'
        'PYTHONPATH=/nowhere python launched.py --out "$1" --seed -1 --steps 12\n'
        'python launched.py --out "$1 $NAME" --seed -1 --steps 12\n'
        "python launched.py\n"
        'python evaluate.py out/weights.txt; cp "$1 $NAME/weights.txt" other.txt\n'.replace("\n", "\r\n"),
    )
    run = person.submit("my scripts/run it.sh", args=["a $b"], faults="term@a $b:5,term@out:15,kill@out:20")
    person.write("my scripts/run it.sh", "exit 1")
    assert_exact(run, left_alone(person, "python launched.py"))
    assert run.causes() == ["signalled", "signalled", "rank_killed", "finished"]
    assert weights(person, "first") == left_alone(person, "python launched.py --lr 0.05 --steps 10")
    assert (person.project / "first.log").read_text().splitlines()[-6:] == [f"step {step}" for step in range(5, 11)]
    assert steps_of(run, "a $b") == list(range(1, 13)) and steps_of(run)[:11] == [*range(1, 11), 1]
    assert steps_of(run).count(1) == 2 and len(run.records("process")) == 7
    assert weights(person, "a $b") != (person.project / "other.txt").read_text()
    assert run.logs().count("evaluated") == 1 and (person.folder / "prepared").read_text() == "x\n" * 4
    assert "0.05" not in run.logs("--rank", 0) and not (run.folder / "commands/kept").exists()


@pytest.mark.parametrize(
    ("text", "state", "reason"),
    [
        ("python missing.py | cat\necho done", "failed", "`missing.py` raised FileNotFoundError"),
        ("python three.py || [ $? = 3 ] || exit 1\npython fine.py", "completed", ""),
        ("python fine.py\nexit 4", "failed", "run.sh exited with status 4"),
        ("python waits.py &\nuntil [ -e waiting ]; do sleep 0.1; done\nkill $!; wait; python fine.py", "completed", ""),
        pytest.param("python launched.py | cat\ntouch went-on", "failed", "ValueError: a bug", marks=thorough),
    ],
)
def test_a_shell_that_goes_on_after_a_failure_does_not_complete_the_run(person, text, state, reason):
    person.write("three.py", "raise SystemExit(3)"), person.write("fine.py", ""), person.write("run.sh", text)
    person.write("waits.py", "import threading\nopen('waiting', 'w')\nthreading.Event().wait()")
    status = person.submit("run.sh", faults="bug@9").wait(state)
    assert reason in status["reason"] and not (person.project / "went-on").exists()


def test_a_training_in_the_background_is_waited_for_and_a_monitor_is_not(person):
    person.write("waits.py", "import threading\nthreading.Event().wait()")
    person.write("run.sh", "python waits.py &\npython launched.py --out a\nnohup python launched.py > log 2>&1 &")
    status = assert_exact(person.submit("run.sh"), left_alone(person, "python launched.py"))
    assert "in the background, which was ended" in str(status["notices"])


def test_a_batch_file_that_does_not_wait_for_its_training(person):
    person.write("job.sh", "#!/bin/bash\n#SBATCH -N1\npython launched.py &")
    assert_exact(person.submit("job.sh"), left_alone(person, "python launched.py"))


def test_a_helper_that_the_shell_ends_gets_to_run_its_handler(person):
    person.write(
        "waits.py",
        "import signal, sys, threading\nsignal.signal(15, lambda *_: (print('tidied'), sys.exit(7)))\n"
        "open('waiting', 'w')\nthreading.Event().wait()",
    )
    person.write("run.sh", "python waits.py &\nuntil [ -e waiting ]; do sleep 0.1; done\nkill $!; wait $!; echo got $?")
    run = person.submit("run.sh")
    assert run.wait()["attempts"] == 1 and "tidied" in run.logs() and "got 7" in run.logs()


def test_a_shell_that_skips_an_interrupted_training_does_not_complete_the_run(person):
    person.write("run.sh", "[ -d out ] || python launched.py")
    assert "left out `launched.py`" in person.submit("run.sh", faults="term@5").wait("failed")["reason"]


@pytest.mark.parametrize(
    "line", ["GIVEN=$each {train}", "echo $each > config; {train} --lr=0.1 --out=out --config=config", "{train}"]
)
def test_a_loop_that_skips_what_is_done_gives_no_training_the_result_of_another(person, line):
    person.write("train.py", "import launched, sys\nlaunched.train(0, 1, launched.parser.parse_known_args()[0])")
    # Only in the last case does `for` show that the two differ.
    head = "for each in 1 2; do" if line == "{train}" else "seq 2 | while read each; do"
    person.write(
        "run.sh",
        f"{head} [ -f $each.txt ] && continue\n[ $each$HPCJOBS_ATTEMPT = 21 ] && kill -9 $$ && exit\n"
        f"{line.format(train='python train.py --seed -1')} </dev/null; cp out/weights.txt $each.txt; done",
    )
    assert person.submit("run.sh").wait()["attempts"] == 2
    assert (person.project / "1.txt").read_text() != (person.project / "2.txt").read_text()


def test_lines_that_would_fail_or_nest_the_second_time_do_as_they_did_at_first(person):
    person.write(
        "own.py",
        "import launched, os\nlaunched.train(0, 1, launched.parser.parse_args())\n"
        "os.makedirs('out/empty'), os.symlink('empty', 'out/link')",
    )
    person.write(
        "run.sh",
        "set -e\nmkdir logs\nln -s logs latest\nrm -rf out\necho head > logs/a\npython own.py --steps 5 >> logs/a\n"
        "cp -r out copy\nmv out first\ncat > sub.sh <<'X'\necho ${BASH_SOURCE[0]}\nX\nbash sub.sh\n"
        "python launched.py --out run-$$-$(date -Ins) 2>&1 | tee -a logs/b\nmv run-$$-* out",
    )
    run = person.submit("run.sh", faults="term@9,term@12")
    assert_exact(run, left_alone(person, "python launched.py"))
    for folder in ("first", "copy"):
        assert sorted(os.listdir(person.project / folder)) == ["empty", "link", "steps.txt", "weights.txt"]
    assert sorted(os.listdir(person.project / "logs")) == ["a", "b"] and run.logs().count("sub.sh\n") == 3
    assert (person.project / "logs/a").read_text().split("\n") == ["head", *(f"step {n}" for n in range(1, 6)), ""]
    assert (person.project / "logs/b").read_text().count("step 3\n") == 1


@pytest.mark.parametrize("faults", ["kill@8,kill@18", "kill@3"])
def test_files_that_are_named_by_an_id_lose_the_steps_that_are_done_again(person, faults):
    person.write("run.sh", "mkdir $$; python launched.py --out $$\nmv $$ out")
    run = person.submit("run.sh", "--checkpoint-every", "5steps", faults=faults)
    assert_exact(run, left_alone(person, "python launched.py"))


def test_a_training_whose_arguments_change_at_each_start_fails_once(person):
    person.write("run.sh", "python launched.py --out out-$HPCJOBS_ATTEMPT")
    run = person.submit("run.sh", faults="term@5")
    assert run.wait("failed")["attempts"] == 2 and run.why()["cause"] == "commands"


def test_a_wrappers_last_training_is_continued(person):
    person.write("run.sh", 'python launched.py --out first --steps 5\npython launched.py "$@"')
    (run := person.submit("run.sh", args=["--steps", 10])).wait()
    [more] = json.loads(
        person.run(
            "submit", "--from", run.id, "--continue", "--wait", "--json", "--", "--steps", 30, env=run.env
        ).stdout
    )
    assert more["step"] == 35 and steps_of(run) == list(range(1, 31)) and steps_of(run, "first") == [1, 2, 3, 4, 5]
    assert weights(person) == left_alone(person, "python launched.py")


@thorough
def test_a_files_own_option_for_resuming_keeps_it_the_same_training(person):
    person.write("run.sh", "[ -d out ] && MORE='--lr 0.1'\npython launched.py $MORE")
    run = person.submit("run.sh", faults="term@5")
    assert "more arguments" in str(run.wait()["notices"]) and steps_of(run) == list(range(1, 31))


@thorough
def test_trainings_side_by_side_finish_and_only_one_is_resumed(person):
    person.write(
        "run.sh",
        "python launched.py --out a &\nuntil [ -f a/steps.txt ]; do sleep 0.1; done\n"
        "python launched.py --out b --steps 8 &",
    )
    run = person.submit("run.sh", slow_attempts=1, faults="term@a:29")
    status = run.wait()
    assert status["exactness"] == "unverified" and "at the same time as another" in str(status["notices"])
    assert steps_of(run, "a") == list(range(1, 31)) and steps_of(run, "b") == list(range(1, 9))


@pytest.mark.parametrize(
    ("line", "notice"),
    [("python -I fine.py", "No Python of this job came"), ("OMPI_COMM_WORLD_RANK=0 python fine.py", "as mpirun has")],
)
def test_what_is_not_taken_over_runs_and_is_named(person, line, notice):
    person.write("fine.py", "print('it ran')"), person.write("run.sh", line)
    run = person.submit("run.sh")
    assert notice in str(run.wait()["notices"]) and "it ran" in run.logs()


def test_an_environment_that_the_file_activates_needs_no_hpcjobs(person):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", person.folder / "env"], check=True)
    packages = next((person.folder / "env").glob("lib/*/site-packages"))
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))  # the .pth files there are not read
    person.write("where.py", "import sys\nprint('in', sys.prefix, open(sys.argv[1]).read())")
    person.write(
        "run.sh", f"source {person.folder}/env/bin/activate\npython where.py <(echo piped)\nexec python launched.py"
    )
    run = person.submit("run.sh", faults="term@7")
    assert_exact(run, left_alone(person, "python launched.py"))
    assert f"in {person.folder}/env piped" in run.logs()


def test_a_file_that_the_shell_has_changed_is_read_as_it_is_now_and_its_secrets_stay_out_of_logs(person):
    person.write("config.yaml", "rate: 1"), person.write("reads.py", "print(open('config.yaml').read())")
    person.write("run.sh", "set -x\nexport HF_TOKEN=hf_abcdefghijklmnop\nsed -i s/1/2/ config.yaml\npython reads.py")
    run = person.submit("run.sh")
    run.wait()
    assert "rate: 2" in run.logs() and "sed -i" in run.logs()
    assert "hf_abcdefghijklmnop" not in run.logs() and "hpcjobs_hook" not in run.logs()


def test_a_module_that_the_shell_edits_is_run_as_edited_and_one_that_the_user_edits_is_not(person):
    person.write("config.py", "RATE = 0"), person.write("shows.py", "import config\nprint('rate', config.RATE)")
    person.write("gate.py", "import os, time\nopen('here', 'w')\nwhile not os.path.exists('go'): time.sleep(0.1)")
    person.write("run.sh", 'python gate.py; for n in 1 2; do sed -i "s/= .*/= $n/" config.py; python shows.py; done')
    run = person.submit("run.sh")
    run.until((person.project / "here").exists, "the first command")
    person.write("shows.py", "raise SystemExit(1)"), person.write("go", "")
    assert (
        "changed config.py itself" in str(run.wait()["notices"])
        and "rate 1\n" in run.logs()
        and "rate 2\n" in run.logs()
    )


def test_an_array_is_a_sweep_whose_tasks_have_their_own_seeds_and_files(person):
    person.write(
        "job.sbatch",
        "#!/bin/bash\n#SBATCH -a 3,5 -J tasks\n"
        "#SBATCH --output=logs/%x-%2a.out\n#SBATCH -e logs/%a.err --signal=B:USR1@9\n"
        "trap 'sbatch $0' USR1 TERM\nsbatch --dependency=afterany:$SLURM_JOB_ID job.sbatch\nsbatch other.sbatch\n"
        "srun python launched.py --seed -1 --out out-$SLURM_ARRAY_TASK_ID\nscontrol requeue $SLURM_JOB_ID\n",
    )
    person.write("other.sbatch", "#!/bin/sh")
    env = stand_ins(person, sbatch='echo "$@ ${HPCJOBS_JOB-}" >> ../submitted', scontrol="touch ../requeued")
    runs = person.submit_group("job.sbatch", path=env["PATH"])
    assert ["submits itself again" in str(run.wait()["notices"]) for run in runs] == [True, True]
    assert [run.id[-2:] for run in runs] == ["-3", "-5"] and weights(person, "out-3") != weights(person, "out-5")
    assert (person.folder / "submitted").read_text() == "other.sbatch \n" * 2
    assert not (person.folder / "requeued").exists()
    assert "step 30" in (person.project / "logs/tasks-03.out").read_text()
    assert "is done" in (person.project / "logs/5.err").read_text()


@thorough
def test_a_wrapper_is_rehearsed_swept_and_repeated(person):
    person.write(
        "run.sh", 'python launched.py --out "$OUT/a-$RANDOM" --steps 20\npython launched.py "$@"\ncat $2/weights.txt'
    )
    env = {"OUT": str(person.make_folder(person.folder / "records"))}
    assert person.run("rehearse", "run.sh", "--local", "--", "--out", "r", env=env).stdout.startswith("exact")
    runs = person.submit_group("run.sh", "--sweep", "out=a,b")
    for run in runs:
        assert run.wait()["step"] == 50 and weights(person, "a") in run.logs()
    assert person.json("submit", "--from", runs[0].id, "--wait", env=env)[0]["step"] == 50
