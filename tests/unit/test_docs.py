import re
import runpy
from pathlib import Path

import pytest

from hpcjobs.control.plan import plan
from hpcjobs.explain import rules
from support.docs import PAGES, blocks
from support.user import ROOT


def test_the_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert generator["reference"]().split() == generator["PAGE"].read_text().split(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or re.search(
            rf"^#+ {anchor.replace('-', ' ')}$", path.read_text().replace("'", ""), re.I | re.M
        )


def test_every_diagnosis_is_listed():
    page = (ROOT / "docs/guides/troubleshooting.md").read_text()
    known = [*rules.BY_TEXT, *rules.BY_CAUSE.values(), *rules.BY_CODE.values(), *rules.OTHERWISE.values()]
    assert [rule.name for rule in known if f"`{rule.name}`" not in page] == []


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("waveforms", "data"):
        Path(name).mkdir()
    for name in ("embed.py", "images.tar"):
        Path(name).touch()
    for name in ("SCRATCH", "PSCRATCH"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "yaml")], ids=lambda text: text[:20])
def test_every_job_file_is_accepted(project, text):
    Path("job.yaml").write_text(text if "script:" in text else f"script: train.py\n{text}")
    assert "hpcjobs.supervisor" in plan("job.yaml", {}, [], [], local=True)[-1].script


def test_the_example_job_file_profile_and_batch_script_work_together(project, tmp_path):
    job, template = (blocks(ROOT / "docs/guides/job-files.md", language)[0] for language in ("yaml", "jinja"))
    for name, text in (
        ("job.yaml", job),
        ("site.yaml", blocks(ROOT / "docs/guides/sites.md", "yaml")[0]),
        ("mine.j2", template),
    ):
        Path(name).write_text(text)
    [planned] = plan("job.yaml", {"site": "site.yaml"}, ["lr=1e-3", "batch_script=mine.j2"], [], local=True)
    assert planned.spec.args[:4] == ["--lr", "1e-3", "--data", f"{tmp_path}/waveforms"]
    for line in ("#SBATCH --account=my-lab", "#SBATCH --comment=waveforms", "ulimit -c 0", "module load cuda"):
        assert line in planned.script.splitlines()
