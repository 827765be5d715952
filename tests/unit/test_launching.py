import os
import socket

import pytest
import torch

from hpcjobs import files
from hpcjobs.errors import HpcjobsError
from hpcjobs.launcher.devices import Devices, choose_devices, judge
from hpcjobs.launcher.forking import sets_variables_before_torch
from hpcjobs.launcher.rank_variables import reserve_port, threads_per_rank
from hpcjobs.node.binding import cores_near, share_out
from hpcjobs.node.cgroups import available_bytes
from hpcjobs.node.protocol import decode, encode
from hpcjobs.spec.job import JobSpec
from hpcjobs.training.frameworks.lightning.accelerators import requested_devices, usable_precision


def spec(scheduler="slurm", device="auto"):
    return JobSpec("n", "s", "c", "w", "s", "p", 0, scheduler, gpus=2, device=device)


def test_granted_gpus_must_be_there_under_slurm():
    none, amd = {"count": 0, "why": "no driver"}, {"count": 8, "kind": "rocm", "has_bf16": True}
    assert judge(amd, spec(), 2) == Devices("rocm")
    assert "run on its CPUs" in judge(none, spec("local"), 2).notices[0]
    with pytest.raises(HpcjobsError, match=r"torch sees 0 \(no driver"):
        judge(none, spec(), 2)
    with pytest.raises(HpcjobsError, match="built for rocm"):
        judge(amd, spec(device="cuda"), 2)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os\nos.environ['A'] = '1'\nimport torch", True),
        ("import os\nos.environ.setdefault('A', '1')\nfrom my_models import net", True),
        ("def main():\n import os\n os.environ['A'] = '1'\n import torch", True),
        ("import os, torch\nos.environ['A'] = '1'\nimport lightning", False),
        ("import os\nhome = os.environ['HOME']\nimport torch", False),
        ("this is not python", False),
    ],
)
def test_scripts_that_set_variables_first_are_recognised(source, expected):
    assert sets_variables_before_torch(source.encode()) is expected


def test_a_reserved_port_is_free_for_rank_0_and_is_given_to_no_other_job():
    with reserve_port() as port:
        for _ in range(20_000):
            with reserve_port() as other:
                assert other != port
        socket.create_server(("127.0.0.1", port)).close()


def test_threads_follow_the_cpus_that_are_really_there():
    assert [threads_per_rank(*case) for case in [(2, 4, 8), (64, 4, 8), (64, 4, None)]] == [1, 8, 16]


@pytest.mark.parametrize(
    ("asked", "on_gpu", "has_bf16", "used"),
    [
        ("16-mixed", False, True, "32-true"),
        (16, False, True, "32-true"),
        ("bf16-mixed", False, True, "bf16-mixed"),
        ("bf16-mixed", True, False, "16-mixed"),
        ("bf16-mixed", True, True, "bf16-mixed"),
        (None, True, False, None),
    ],
)
def test_precision_falls_back(asked, on_gpu, has_bf16, used):
    assert usable_precision(asked, on_gpu, has_bf16) == used


def test_device_counts():
    cases = [(2, 3), ([0, 1], 1), ("0,1,", 1), ("4", 1), ("auto", 2), (-1, 1)]
    assert [requested_devices(*case) for case in cases] == [6, 2, 2, 4, None, None]


def test_messages_fit_on_one_of_slurms_lines():
    line = encode({"kind": "fault", "node": 1, "detail": "語" * 400})
    assert len(line) <= 1000 and decode(b"0: " + line)["detail"].startswith("語語")
    assert decode(b"Welcome to the cluster") is None


def test_room_for_a_copy_is_what_the_jobs_cgroup_leaves(tmp_path):
    (tmp_path / "membership").write_text("0::/job/step\n")
    for folder, limit in (("job", "1000"), ("job/step", "max")):
        (tmp_path / folder).mkdir()
        for name, text in (("max", limit), ("current", "700"), ("stat", "anon 500\nfile 200\nshmem 150\n")):
            (tmp_path / folder / f"memory.{name}").write_text(text)
    assert available_bytes(tmp_path / "membership", tmp_path) == 350, "shared memory cannot be dropped as cache can"


def test_ranks_are_bound_near_their_gpus_and_keep_their_share_of_the_cores(tmp_path, monkeypatch):
    left, right = set(range(4)), set(range(4, 8))
    assert share_out(left | right, [left, left, right, right]) == [left, left, right, right]
    assert share_out({2, 3, 4, 5}, [left, left]) == [{2, 3, 4, 5}] * 2
    assert share_out({3, 4, 5, 8}, [left, right]) == [{3, 8}, {4, 5}]
    cores = sorted(os.sched_getaffinity(0))
    for address, core in zip(addresses := [f"0000:{core:02x}:00.0" for core in cores], cores[::-1], strict=True):
        files.write_text(tmp_path / address / "local_cpulist", f"{core},9000-9001\n")
    assert cores_near(addresses, tmp_path) == [{core} for core in cores[::-1]]
    assert cores_near(["0000:ff:ff.0"], tmp_path) == []
    monkeypatch.setenv("HPCJOBS_BIND", "none")
    assert cores_near(addresses, tmp_path) == []


def test_cpu_ranks_see_no_gpu_on_an_amd_node(monkeypatch):
    monkeypatch.setattr(os, "environ", {"ROCR_VISIBLE_DEVICES": "0,1"})
    monkeypatch.setattr(torch.version, "hip", "6.4")
    choose_devices(JobSpec("n", "s", "c", "w", "s", "p", 0, "slurm", device="cpu"), 1, True)
    assert torch.cuda._parse_visible_devices() == []
