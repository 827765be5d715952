import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from hpcjobs.control.plan import plan
from hpcjobs.errors import HpcjobsError
from hpcjobs.node.copying import Copier
from hpcjobs.schedulers.container import launcher_command
from hpcjobs.spec.staging import on_this_node


def unpack(*members):
    with tarfile.open("data.tar", "w") as archive:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, link, 0o4777
            archive.addfile(member, io.BytesIO())
    Copier(lambda: None).bring_in(Path("data.tar"), Path("node/data").absolute())


@pytest.mark.parametrize(
    "members",
    [
        [("../escaped", tarfile.REGTYPE, "")],
        [("/escaped", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "../..")],
        [("here", tarfile.SYMTYPE, "."), ("here/up", tarfile.SYMTYPE, "..")],
        [("copy", tarfile.LNKTYPE, "../../train.py")],
    ],
)
def test_archives_unpack_only_inside_their_target(members):
    with pytest.raises(HpcjobsError, match="leads outside"):
        unpack(*members)
    assert [path.name for path in Path("node").iterdir()] == ["data"]


def test_so_do_zip_files():
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("../escaped", "")
    with pytest.raises(HpcjobsError, match="leads outside"):
        Copier(lambda: None).bring_in(Path("data.zip"), Path("node/data"))


def test_inner_links_are_kept_but_not_devices_or_loose_modes():
    unpack(("a/file", tarfile.REGTYPE, ""), ("link", tarfile.SYMTYPE, "a/file"), ("device", tarfile.CHRTYPE, ""))
    assert Path("node/data/link").stat().st_mode & 0o7022 == 0 and not Path("node/data/device").exists()


def test_only_paths_are_pointed_at_the_copies(tmp_path):
    Path("train/a b").mkdir(parents=True)
    [planned] = plan("train.py", {}, ["stage_in=train"], [], local=True)
    arguments = ["train", "./train", f"--x={tmp_path}/train/a b", "training/x", "train/new"]
    pointed = [on_this_node(text, planned.spec, "id", "/node") for text in arguments]
    assert pointed == ["train", "/node/train", "--x=/node/train/a b", "training/x", "train/new"]


def test_results_of_one_name_from_several_nodes_are_all_kept():
    first, second, result = Copier(lambda: None), Copier(lambda: None), Path("result")
    for node, text in ((first, "early"), (first, "late"), (second, "other"), (Copier(lambda: None), "other")):
        first_time = result.stat().st_ctime_ns if result.exists() else 0
        while result.write_text(text) and result.stat().st_ctime_ns == first_time:
            pass
        node.bring_out(result, Path("outputs/result"))
    assert [path.read_text() for path in sorted(Path("outputs").iterdir())] == ["other", "late"]


def test_what_pyxis_is_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("hpcjobs.package.copy_in_use", lambda: tmp_path / "hpcjobs.zip")
    settings = [
        "container=docker://registry.example.org/team/torch:25",
        "container_runtime=pyxis",
        f"scratch={tmp_path}",
    ]
    [planned] = plan("train.py", {}, [*settings, "container_mounts=/data:/in"], [], local=True)
    vars(planned.spec)["scheduler"] = "slurm"
    command, options = launcher_command(planned.run, planned.spec, None)
    assert command[:2] == ["python3", "-c"] and options == [
        "--container-image=registry.example.org#team/torch:25",
        f"--container-mounts={tmp_path}:{tmp_path},/data:/in",
        f"--container-workdir={planned.run.path}",
    ]
