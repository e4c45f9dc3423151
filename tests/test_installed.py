"""The package as a user gets it, and the notebooks at small settings."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("colab/*.ipynb"))
installs = pytest.mark.installs

SMALL = {
    "1": "choice, TOKENS, REPORT = choice._replace(model={model!r}), 8, ['kernels']",
    "2": "choice, TOKENS, SAMPLES = choice._replace(model={model!r}, methods=dict(a='ngram', b={model!r})), 12, 1000",
    "3": """
MODEL, TOY_STEPS = {model!r}, 3
Path("prompts.txt").write_text("\\n".join("abcdefgh"))
data = DataRecipe(prompts="prompts.txt", max_new_tokens=8)
recipe = Recipe("eagle3", draft_tokens=3, length=64, steps=2, evaluations=1)
""",
    "4": "AXES = ['tensor']",
    "5": "MODEL, STEPS, LENGTH = {model!r}, 2, 128",
}
SHOWN = {"1": (0, 2), "2": (3, 2), "3": (2, 1), "4": (0, 1), "5": (1, 0)}  # pictures, and pieces of HTML


def pip(*arguments, **environment):
    """With this environment's build tools, and one build of the kernels, which saves minutes."""
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments), "--no-deps", "--no-build-isolation"]
    subprocess.run(command, check=True, env=os.environ | {"CMAKE_ARGS": "-DPORTABLE_ONLY=ON"} | environment)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("jspec", "pallas_kernels", "configs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "core.hooksPath=none"]
        subprocess.run(["git", *settings, *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


@installs
@pytest.mark.parametrize("way", ["wheel", "git", "no compiler"])
def test_an_installed_package_generates_from_an_empty_folder(way, wheel, repository, chat_model, tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    source = {"wheel": wheel, "git": f"git+{repository.as_uri()}", "no compiler": repository}[way]
    pip("install", "--target", site, source, **{"CXX": "false"} if way == "no compiler" else {})
    assert ("none-any" in next(site.glob("*.dist-info/WHEEL")).read_text()) == (way == "no compiler")
    # Hides the kernels that this environment has, if the new install lacks them.
    (site / "jspec_native").mkdir(exist_ok=True)
    (site / "jspec_native/__init__.py").touch()
    empty.mkdir()

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(
            [sys.executable, *arguments], cwd=empty, env=environment, text=True, capture_output=True, check=True
        )

    assert python("-c", "from jspec.cli import presets; print(presets.folder())").stdout == f"{site}/jspec/configs\n"
    assert all((site / name / "py.typed").is_file() for name in ("jspec", "pallas_kernels"))
    flags = "--config", "small", "--model", chat_model, "--draft-tokens", "2", "--max-new-tokens", "5", "--json"
    done = python("-m", "jspec.generate", "Hi", *flags)
    assert len(json.loads(done.stdout)["stats"]["accepted"]) >= 2
    assert done.stderr.endswith(
        "on cpu, XLA kernels\n" if way == "no compiler" else "on cpu, native portable kernels\n"
    )
    assert done.stderr.count("C++17 compiler") == (way == "no compiler")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_keeps_small_labelled_outputs_and_calls_only_the_library(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    first, *later = ("".join(cell["source"]) for cell in cells)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == SHOWN[path.stem[0]][0]
    assert not any(output["output_type"] == "error" or "site-packages" in str(output) for output in outputs)
    assert "The saved outputs are from a CPU" in path.read_text()
    assert path.stat().st_size < 100_000
    assert '%pip install --quiet "{SOURCE}" {KEEP}' in first
    assert not [line for code in later for line in code.splitlines() if line.startswith(("!", "%"))]


@installs
@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.smoke] if "parallelism" in path.stem else []) for path in NOTEBOOKS],
    ids=lambda path: path.stem,
)
def test_a_notebook_runs(path, wheel, chat_model, tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    # The first cell resolves the wheel against this environment, and changes nothing in it.
    for name, value in {"PIP_DRY_RUN": 1, "PIP_REPORT": tmp_path / "report.json", "PYTHONPATH": ROOT}.items():
        monkeypatch.setenv(name, str(value))
    shutil.copy(wheel, tmp_path)
    notebook = nbformat.reads(re.sub(r"jspec-[\w.-]+\.whl", wheel.name, path.read_text()), as_version=4)
    [settings] = (cell for cell in notebook.cells if "settings" in cell.metadata.get("tags", ()))
    settings.source += "\n" + SMALL[path.stem[0]].format(model=str(chat_model))
    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()

    installed = {item["metadata"]["name"] for item in json.loads((tmp_path / "report.json").read_text())["install"]}
    assert not installed & {"jax", "jaxlib"}
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    pictures, pages = SHOWN[path.stem[0]]
    assert sum("image/png" in data for data in shown) == pictures
    assert sum("text/html" in data for data in shown) >= pages
