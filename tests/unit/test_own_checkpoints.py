"""Which of a script's files count as its checkpoints, and which copies of them stay."""

import dataclasses
import json
import os
from pathlib import Path

import pytest

from hpcjobs import files
from hpcjobs.control.plan import plan
from hpcjobs.runs.checkpointing import own_checkpoints
from hpcjobs.runs.event_types import AttemptEnded, AttemptStarted, FitStarted, Notice, OwnLoopBegan
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.history import Attempt, History
from hpcjobs.supervisor.checkpoint_copies import Interrupted, keep_newest, superseded


@pytest.mark.parametrize(
    ("path", "checkpoint"),
    [
        ("out/ckpt.pt", "out/ckpt.pt"),
        ("out/net.safetensors", "out/net.safetensors"),
        ("out/checkpoint-50/config.json", "out/checkpoint-50"),
        ("out/checkpoint-50/global_step50/shard.pt", "out/checkpoint-50"),
        ("out/checkpoints/50/params/0", "out/checkpoints/50"),
        ("out/latest/__0_0.distcp", "out/latest"),
        ("checkpoints/anything", "checkpoints/anything"),
        ("out/state.json", "out/state.json"),
        ("out/2026/metrics.json", None),
        ("train.log", None),
        ("__pycache__/checkpoint.cpython-311.pyc", None),
        ("hub/models--gpt2/snapshots/1/model.safetensors", None),
        ("checkpoints/fit0-step000000003.ckpt", None),
    ],
)
def test_what_counts(path, checkpoint):
    project = "/work/model-2"
    found = own_checkpoints.checkpoint_of(f"{project}/{path}", projects=[project])
    assert found == (checkpoint and f"{project}/{checkpoint}")


class Story:
    def __init__(self):
        [planned] = plan("train.py", {}, [], [], local=True)
        self.run, self.spec, self.attempt, self.clock = planned.run, planned.spec, 0, 0

    def attempt_writes(self, *paths, rank=0, in_own_loop=True, new=True):
        self.attempt += new
        EventWriter(self.run, "test", attempt=self.attempt).write(
            AttemptEnded, cause="preempted", detail="", step=0, made_progress=False
        )
        for path in map(Path, paths):
            self.clock += 1
            files.write_text(path, f"{path} at {self.clock}")
            os.utime(path, (self.clock, self.clock))
            own_checkpoints.note(self.run, self.attempt, rank, str(path.resolve()), in_own_loop)

    def keep(self, is_ending=lambda: False):
        keep_newest(self.run, self.spec, EventWriter(self.run, "test"), is_ending)
        copy = self.run.kept_after(self.attempt)
        return sorted(str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file())


def test_the_two_newest_of_each_series_and_rank_are_kept_and_no_data():
    story = Story()
    story.attempt_writes("cache.pt", in_own_loop=False)
    shards = [f"hf/model-{part:05}-of-00030.safetensors" for part in range(1, 31)]
    files.write_text(Path("hf/config.json"), "{}")
    story.attempt_writes("best.pt", *shards, *(f"s{step}-r0.pt" for step in (8, 9, 10)), new=False)
    story.attempt_writes(*(f"s{step}-r1.pt" for step in (8, 9, 10)), rank=1, new=False)
    assert story.keep() == ["best.pt", "hf/config.json", *shards, "s10-r0.pt", "s10-r1.pt", "s9-r0.pt", "s9-r1.pt"]


def test_data_is_not_copied_when_the_loop_was_interrupted_before_its_first_save():
    story = Story()
    story.attempt_writes("tokens.pt", "checkpoints/config.json", in_own_loop=False)
    EventWriter(story.run, "test", attempt=1).write(OwnLoopBegan)
    assert story.keep() == []


def test_what_another_process_wrote_is_found_by_its_name_and_time(tmp_path_factory):
    story, elsewhere = Story(), tmp_path_factory.mktemp("elsewhere").resolve()
    story.spec = dataclasses.replace(story.spec, args=[f"--to={elsewhere}"])
    story.attempt_writes()
    new = [*(f"out/a/checkpoint-{step}/w" for step in (1, 2, 3)), "out/tokens.npz", f"{elsewhere}/model.h5"]
    for when, path in [(99, "old/ckpt.pt"), *enumerate(new, 101)]:
        files.write_text(Path(path), "")
        os.utime(path, (when, when))
    started = {"event": "attempt_started", "time": 100, "attempt": 1, "life": 0, "job_id": "1", "hosts": []}
    files.append_text(
        story.run.events / "a.jsonl", json.dumps(started | {"world_size": 1, "checkpoint_mark": 0}) + "\n"
    )
    assert story.keep() == sorted([*new[1:3], new[-1].lstrip("/")])


def test_weights_in_a_cache_folder_count():
    path = "/home/me/.cache/chat/net_0100.pt"
    assert [own_checkpoints.checkpoint_of(path, is_weights) for is_weights in (True, False)] == [path, None]


def test_what_has_not_changed_is_not_copied_again():
    story = Story()
    story.attempt_writes("best.pt", "last.pt")
    story.keep()
    story.attempt_writes()
    assert story.keep() == []
    story.attempt_writes("last.pt")
    assert story.keep() == ["best.pt", "last.pt"]
    first, third = (story.run.kept_after(attempt) for attempt in (1, 3))
    assert (first / "best.pt").samefile(third / "best.pt") and not Path("best.pt").samefile(first / "best.pt")
    assert [(copy / "last.pt").read_text() for copy in (first, third)] == ["last.pt at 2", "last.pt at 3"]


def test_a_copy_that_is_cut_short_leaves_nothing_and_is_made_by_the_next_job():
    story = Story()
    story.attempt_writes("last.pt")
    with pytest.raises(Interrupted):
        story.keep(is_ending=lambda: True)
    assert not list(story.run.kept_checkpoints.iterdir())
    assert story.keep() == ["last.pt"]


@pytest.mark.parametrize(("loaded", "gone"), [([], [1, 3]), ([2, 3, 4, 5], [1, 2, 3]), ([2, 3], [1, 2])])
def test_the_copy_with_the_most_training_behind_it_stays(loaded, gone):
    seconds = {1: 10, 2: 50, 3: 10, 4: 10, 5: 10}
    attempts = [Attempt(n, seconds=each, loaded_own_checkpoint=n in loaded) for n, each in seconds.items()]
    assert superseded(list(seconds), attempts) == gone


def test_a_fit_outranks_what_came_before_it_but_is_not_called_exact_with_other_arguments():
    story = Story()
    story.attempt_writes("scaler.pkl", in_own_loop=False)
    events = EventWriter(story.run, "test", generation=0, job_id="1", attempt=1)
    events.write(Notice, text="cannot resume", outside_fit=True)
    assert History.of(story.run).resumable is False
    events.write(FitStarted, step=0, deterministic=True)
    history = History.of(story.run)
    assert (history.resumable, history.notices, history.exactness, story.keep()) == (True, [], "bitwise", [])
    events.write(AttemptStarted, hosts=[], world_size=1, checkpoint_mark=0, with_restart_args=True)
    assert History.of(story.run).exactness == "unverified"


@pytest.mark.parametrize(
    "where", ["params: {restart: a}", "variants: [{params: {restart: a}}, {name: other}]\nparams: {restart: b}"]
)
def test_a_job_files_parameter_stays_its_own_when_a_setting_takes_its_name(where):
    Path("job.yaml").write_text(f"script: train.py\n{where}\nargs: ['{{{{ restart }}}}']\n")
    spec = plan("job.yaml", {}, ["restart=warm"], [], local=True)[-1].spec
    assert (spec.args, spec.restart) == (["warm"], True)
