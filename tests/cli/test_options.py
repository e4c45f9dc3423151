"""Python, the flags, and the presets have the same options."""

import inspect
import json
import subprocess
import sys

import pytest

import jspec
from jspec import generate
from jspec.decoding.verify import VERIFIERS
from jspec.interface.options import LOADING, OPTIONS, SETTINGS, per_prompt
from jspec.runtime.option import checked

EVERY = SETTINGS | OPTIONS
EXAMPLES = {"N": 3, "ID": 3, "N|auto": 3, "N|static": "static", "X": 0.5, "AXES": {"data": 2}, "JSON": {"7": 1}}


def keywords(function):
    return {name: x for name, x in inspect.signature(function).parameters.items() if x.kind is x.KEYWORD_ONLY}


def test_the_keywords_can_be_inspected_and_keep_their_released_defaults():
    unset = "tree_nodes tree_width confidence_threshold quantize drafter_vocab max_length mesh batch_size"
    released = dict.fromkeys([*unset.split(), "generation_config", "revision", "adapter", "drafter_revision"])
    released |= dict.fromkeys(["draft_tokens", "verify", "dtype", "drafter_quantize", "kernels"], "auto")
    defaults = {name: x.default for name, x in keywords(jspec.LLM).items()}
    assert defaults == released | {
        "prefix_cache": True,
        "cache_tokens": None,
        "prefill_tokens": None,
        "spare_experts": 0,
        "rebalance": True,
    }
    assert keywords(jspec.LLM)["batch_size"].annotation == int | None
    assert keywords(jspec.LLM.generate).keys() == OPTIONS.keys()
    assert f"top_k: {OPTIONS['top_k'].help}" in jspec.LLM.generate.__doc__


def test_the_functions_below_llm_agree_with_it():
    assert {name: x.default for name, x in keywords(jspec.load_model).items()} == checked(LOADING, {})
    assert tuple(SETTINGS["verify"].metavar.split("|")) == VERIFIERS


@pytest.mark.parametrize("name", EVERY)
def test_a_flag_and_a_preset_give_the_value_that_python_takes(name, tmp_path):
    option, flag = EVERY[name], "--" + name.replace("_", "-")
    if option.parse is bool:
        value, words = False, ["--no" + flag[1:]]
    else:
        value = {"tools": [{"name": "f"}], "json_schema": '{"type": "null"}'}.get(name, EXAMPLES.get(option.metavar))
        value = value or (option.metavar or "auto").split("|")[-1]
        words = [flag, value if isinstance(value, str) else json.dumps(value)]
        value = [value] if option.many else value
    (tmp_path / "p.yaml").write_text(f"model: m\n{name}: {json.dumps(value)}")
    for arguments in (["--model", "m", *words], ["--config", str(tmp_path / "p.yaml")]):
        assert generate.parser().values(arguments) == {"model": "m", name: value}
    if name in SETTINGS:
        assert checked(SETTINGS, {name: value})[name] == value
    else:
        assert per_prompt({name: value}, {}, 1) in ([{}], [{name: value}])


def test_a_misspelt_setting_is_named():
    with pytest.raises(ValueError, match="max_model_len is not an option: did you mean max_length"):
        jspec.LLM("anything", max_model_len=8)


def test_help_leaves_jax_alone():
    script = "import sys; from jspec import check, generate, train\n"
    script += "for command in check, generate, train: command.parser().format_help()\nprint('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
