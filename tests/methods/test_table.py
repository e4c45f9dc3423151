"""The one table of methods, and drafters that a user names as module:Name."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jspec
from jspec import bench, check, generate
from jspec.methods import BUILT_IN, method_named, register, trainable
from jspec.methods.eagle import Eagle3Method
from jspec.training.recipe import Recipe
from tests.fixtures import drafter_folder, target_of
from tests.helpers import assert_greedy, random_model, read_checkpoint, write_checkpoint, write_model

PACKAGE = Path(jspec.__file__).parent
NAMED = re.compile(
    r"eagle|dflash|jetspec|mtp|dspark|k_?forcing|vanilla|ngram|lookup_?first|push_?forward|markov|noise_enc", re.I
)
# Data: hub ids to suggest, synonyms of a mistyped value, tensors to skip, and the keys of generation_config.json.
DATA = {"suggestions.py": {"recycle"}, "validation.py": {"eagle1", "eagle2"}, "qwen3_5.py": {"mtp."}}
DATA["bodies.py"] = {"suffix"}  # a field of OpenAI's
DATA["tunix.py"] = {"suffix"}  # its default drafter
DATA["generation_config.py"] = DATA["questions.py"] = {"no_repeat_ngram_size", "encoder_no_repeat_ngram_size"}
# The toy's recipe, and the title of a section of the report.
DATA |= {name: {"kforcing"} for name in ("toy.py", "accelerator.py", "report.py")}
OWN = """
import jspec
from jspec.methods.vanilla import Vanilla
from tests.helpers import Constant

class Repeat(jspec.Drafter):
    def propose(self, target, memory, context, depth):
        return jspec.Draft.chain(context.root, context.root[:, None].repeat(self.draft_tokens, 1)), memory

class Needy(jspec.Drafter):
    table: dict

instance, number, itself, nothing, blind = Constant(token=5), 3, lambda target: Vanilla(target), print, lambda: 0
"""


def test_no_code_outside_methods_names_a_method():
    """Imports, identifiers, and strings that are keys. Prose, in comments, help and labels, may cite one."""
    found = []
    for path in sorted(set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("methods/**/*.py"))):
        for node in ast.walk(ast.parse(path.read_text())):
            words = [getattr(node, field, None) for field in ("id", "attr", "name", "module", "arg")]
            if isinstance(node, ast.Attribute) and node.attr == "suffix":  # a path's
                continue
            if isinstance(node, ast.Constant) and re.fullmatch(r"[a-z0-9_.+]+", str(node.value)):
                words.append(node.value)
            named = [x for x in words if isinstance(x, str) and (NAMED.search(x) or x.split(".")[-1] in BUILT_IN)]
            found += [f"{path.name}:{node.lineno} {x}" for x in named if x not in DATA.get(path.name, ())]
    assert found == []


@pytest.mark.slow
def test_entries_have_their_names_and_a_recipe_does_not_start_jax():
    """Several hosts can be joined only before a back end has started."""
    assert [method_named(name).name for name in trainable()] == trainable()
    script = """
import sys, jspec.train
assert "jax" not in sys.modules
for name in jspec.methods.trainable(): jspec.train.Recipe(name)
import jax
jax.config.update("jax_num_cpu_devices", 3)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)


def test_bad_methods_and_settings_are_refused():
    for mistake, message in [
        (lambda: register(jspec.Drafter), "is not a method"),
        (lambda: register(type("Mine", (Eagle3Method,), {})), "no built-in method has"),
        (lambda: Recipe("ngram"), "method='ngram' is unknown"),
        (lambda: Recipe("a b:C"), "not of the form module:Name"),
        (lambda: Recipe("eagle3", rank=8), "no use for rank, which is for dspark"),
        (lambda: Recipe("dspark", head="lstm"), "head='lstm' is unknown"),
        (lambda: Recipe("dspark", feature_layers=[1, -1]), "feature_layers=-1 is out of range"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "own_drafters.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", before := [entry for entry in sys.path if entry])
    entries = list(before)
    yield tmp_path
    sys.modules.pop("own_drafters", None)
    assert sys.path == entries


def test_a_name_is_a_class_an_instance_or_a_function(own):
    target = random_model()
    assert jspec.load_drafter("own_drafters:Repeat", target).draft_tokens == 4
    assert jspec.load_drafter("own_drafters.py:itself", target).model is target
    both = jspec.load_drafter("ngram+own_drafters:instance", target, draft_tokens=6)
    assert (both.inner.token, both.draft_tokens, both.inner.draft_tokens) == (5, 6, 6)


def test_a_folder_of_that_name_wins(own):
    write_model(own / "own_drafters:Repeat")
    assert jspec.load_drafter("own_drafters:Repeat", random_model()).model.config.num_layers == 2
    assert "own_drafters" not in sys.modules


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent_drafters:Repeat", "cannot import absent_drafters:Repeat"),
        ("own_drafters:Repaet", "did you mean Repeat"),
        ("own_drafters:number", "must be a subclass of jspec.Drafter"),
        ("own_drafters:Needy", "cannot be called.*table"),
        ("own_drafters:blind", "a function of the target alone"),
        ("own_drafters:nothing", "gave a NoneType"),
        ("own_drafters:Repeat@folder", "is not a method"),
        ("jspec.methods.eagle:Eagle3Method", "Eagle3Method@DIR"),
    ],
)
def test_a_bad_name_is_refused(name, message, own):
    with pytest.raises(ValueError, match=message):
        jspec.load_drafter(name, random_model())


def test_a_checkpoint_cannot_import_code(own):
    config, tensors = read_checkpoint(drafter_folder("eagle3"))
    folder = write_checkpoint(own / "drafter", config | {"speculators_model_type": "own_drafters:Repeat"}, tensors)
    with pytest.raises(ValueError, match=r"not implemented.*register"):
        jspec.load_drafter(folder, target_of("eagle3"))
    assert "own_drafters" not in sys.modules


@pytest.mark.slow
def test_quantising_leaves_the_weights_that_a_function_shares(own):
    llm = jspec.LLM(write_model(own / "model"), "own_drafters:itself", quantize="int8", draft_tokens=2)
    assert_greedy(llm.target, [1, 2], llm.generate([1, 2], max_new_tokens=6)[0].tokens)


@pytest.mark.slow
def test_the_commands_take_a_name(own, chat_model, capsys):
    (own / "prompts.txt").write_text("Hi\n")
    flags = (
        f"--model {chat_model} --drafter own_drafters:Repeat --prompts prompts.txt --max-new-tokens 8 --json".split()
    )

    def last_line(command, *more):
        command.main([*flags, *more])
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    assert last_line(generate, "--draft-tokens", "3")["stats"]["verified"][0] == 3
    assert len(last_line(bench, "--draft-tokens", "3")["acceptance_by_position"]) == 3
    assert len(last_line(check)["as_given"]["acceptance_by_position"]) == 4
