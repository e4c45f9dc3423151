import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from jspec import bench, check, generate, load_drafter, serve, train
from jspec.methods import METHODS
from jspec.training import held_back

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    return blocks


def code_of(page):
    return "\n".join(blocks_of(page))


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/interface.md", "docs/serving.md", "docs/rollouts.md"])
def test_the_examples_run(page, capsys):
    exec(code_of(page), {"__name__": "__main__"})
    assert capsys.readouterr().out


@pytest.mark.slow
def test_the_custom_method_trains_and_loads_as_it_was_trained(tmp_path, monkeypatch):
    """The page itself asserts that training raises acceptance."""
    trained, decode, page = [], held_back.decode, {"__name__": "__main__"}
    monkeypatch.setattr(held_back, "decode", lambda *given: trained.append(given[:2]) or decode(*given))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with mock.patch.dict(METHODS):
        exec(code_of("docs/custom-drafter.md"), page)
        (target, drafter), folder = trained[-1], page["folder"]
        loaded = load_drafter(folder / "trained", target)
    features = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    assert (loaded.draft_tokens, loaded.network.lm_head) == (3, None)
    np.testing.assert_allclose(loaded.network(target, features), drafter.network(target, features), atol=1e-5)

    with pytest.raises(ValueError, match=r"'medusa' is not implemented.*register"):
        load_drafter(folder / "trained", target)
    [definition] = [x for x in blocks_of("docs/custom-drafter.md") if "class Medusa" in x]
    (tmp_path / "medusa.py").write_text(definition.replace("register(Medusa)", ""))
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(METHODS):
        flags = f"--model {page['model']} --data {folder}/data.jsonl --draft-vocab 3 --steps 2 --evaluations 1"
        train.main(["--method", "medusa:Medusa", "--out", "own", *flags.split()])
    assert "--drafter MODULE:Medusa@THIS_FOLDER" in Path("own/README.md").read_text()
    with mock.patch.dict(METHODS):
        assert load_drafter("ngram+medusa:Medusa@own", target).inner.network.config.draft_vocab == 3
    del sys.modules["medusa"]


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
                    {"generate": generate, "serve": serve, "bench": bench, "check": check, "train": train}[name],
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
        "results.jsonl": str(tmp_path / "results.jsonl"),
        "table": str(tmp_path / "table"),
        "M": str(chat_model),
        "D": str(chat_model),
        "ngram+D": f"ngram+{chat_model}",
        "recycle+D": f"recycle+{chat_model}",
    }
    quick = [words for module, words in commands() if module is generate and "M" in words]
    quick = [
        words for words in quick if not {"DIR", "--coordinator", "bigrams:Bigrams", "medusa:Medusa@DIR"} & set(words)
    ]
    assert len(quick) >= 3
    for words in quick:
        generate.main([*(stand_ins.get(word, word) for word in words), "--max-new-tokens", "6", "--draft-tokens", "2"])
        assert capsys.readouterr().err.splitlines()[-2 if "--out" in words else -1].startswith("6 tokens")
