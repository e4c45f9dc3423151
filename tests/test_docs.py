import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def code_of(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    return "\n".join(blocks)


@pytest.mark.parametrize("page", ["docs/custom-drafter.md", "docs/interface.md"])
def test_the_examples_run(page, capsys):
    exec(code_of(page), {"__name__": "__main__"})
    assert capsys.readouterr().out


@pytest.mark.hub
def test_the_readmes_example_runs_on_the_small_model():
    code = code_of("README.md").replace("1.7B", "135M")
    assert "Rayleigh" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / link).exists(), link
