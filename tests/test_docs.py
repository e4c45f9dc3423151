import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jspec import bench, check, generate, train

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    return "\n".join(blocks)


@pytest.mark.parametrize("page", ["docs/custom-drafter.md", "docs/interface.md"])
def test_the_examples_run(page, capsys):
    exec(code_of(page), {"__name__": "__main__"})
    assert capsys.readouterr().out


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_readmes_example_runs_on_the_small_model():
    code = code_of("README.md").replace("1.7B", "135M")
    assert "Rayleigh" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / link).exists(), link


def commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL):
            for name, arguments in re.findall(r"python -m jspec\.(\w+)(.*)", block):
                yield (
                    {"generate": generate, "bench": bench, "check": check, "train": train}[name],
                    shlex.split(arguments, True),
                )


def test_every_command_has_only_real_flags_and_presets():
    parsed = [module.parser().values(arguments) for module, arguments in commands()]
    assert len(parsed) > 20


@pytest.mark.slow
def test_the_quick_commands_run(chat_model, capsys, tmp_path):
    """Those that generate with any model `M`, and a drafter `D` or n-gram."""
    (tmp_path / "prompts").write_text("Hi")
    stand_ins = {
        "FILE": str(tmp_path / "prompts"),
        "M": str(chat_model),
        "D": str(chat_model),
        "ngram+D": f"ngram+{chat_model}",
    }
    quick = [words for module, words in commands() if module is generate and "M" in words]
    quick = [words for words in quick if not {"DIR", "--coordinator"} & set(words)]
    assert len(quick) >= 3
    for words in quick:
        generate.main([*(stand_ins.get(word, word) for word in words), "--max-new-tokens", "6", "--draft-tokens", "2"])
        assert capsys.readouterr().err.splitlines()[-1].startswith("6 tokens")
