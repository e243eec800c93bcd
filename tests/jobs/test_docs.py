"""The Python blocks of each page of the manual run as written, in order, as one script on two ranks."""

import re
import textwrap
from pathlib import Path

import pytest
from support.jobs import Job

ROOT = Path(__file__).parents[2]


def script_of(page):
    blocks = re.findall(r"^ *```python\n(.*?)^ *```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return "\n".join(map(textwrap.dedent, blocks))


def imports(script, module):
    return re.search(rf"^\s*(import|from) {module}\b", script, re.MULTILINE)


PAGES = [
    pytest.param(
        page, id=page.name, marks=[pytest.mark.gpu] if page.name == "gpu.md" or imports(script, "cupy") else []
    )
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (script := script_of(page))
]


def test_the_readme_has_an_example():
    assert imports(script_of(ROOT / "README.md"), "distcomm")


@pytest.mark.parametrize("page", PAGES)
def test_page(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(script_of(page), encoding="utf-8")
    if imports(script_of(page), r"(distcomm\.)?torch"):
        pytest.importorskip("torch", reason="PyTorch is not installed")
    with Job(script, folder=tmp_path, launcher="distcomm") as job:
        assert job.finish(timeout=180) == 0, job.output
