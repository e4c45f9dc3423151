import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.models.weights import map_tensors, to_tensors
from jspec.text.prompts import encode
from tests.helpers import random_model

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(chat_model):
    return jspec.LLM(chat_model, chat_model, draft_tokens=4, batch_size=1)


@pytest.fixture(scope="module")
def cannot_compile(chat_model):
    llm = jspec.LLM(chat_model)
    llm.runner.prepare = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):  # so a mistake that were noticed later would raise this
        llm.generate("Hi")
    return llm


@pytest.mark.slow
def test_prompts_follow_the_chat_template_with_one_bos(llm):
    tokenizer = llm.tokenizer
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert encode("Hi", tokenizer) == encode(MESSAGES, tokenizer) == ids
    assert ids.count(0) == 1
    assert tokenizer.decode(encode("Hi", tokenizer, chat_template_kwargs={"enable_thinking": False})).endswith("!")
    assert [tokenizer.decode(encode(text, tokenizer, raw=True)) for text in ("Hi", "<s>Hi")] == ["<s>Hi"] * 2
    forms = ["Hi", MESSAGES, ids, np.array(ids), ["Hi"], [MESSAGES], np.array([ids])]
    assert len({tuple(r.tokens) for form in forms for r in llm.generate(form, max_new_tokens=5)}) == 1
    assert llm.generate([]) == []


def test_a_stream_joins_to_the_text_and_can_be_abandoned(llm):
    options = {"max_new_tokens": 60, "ignore_eos": True}
    next(llm.stream("Hi", **options))
    stream, [result] = llm.stream("Hi", **options), llm.generate("Hi", **options)
    pieces = list(stream)
    assert len(pieces) > 1
    assert "".join(pieces) == result.text == llm.tokenizer.decode(result.tokens, skip_special_tokens=True)
    assert stream.result.tokens == result.tokens


def test_a_stop_string_ends_text_ids_logprobs_rounds_and_stream(llm):
    options = {"max_new_tokens": 200, "temperature": 3.0, "seed": 0, "ignore_eos": True, "logprobs": True}
    [whole] = llm.generate("Hi", **options)
    letters = [llm.tokenizer.decode([token]) for token in whole.tokens]
    # Two ASCII tokens on either side of a round's end.
    end = next(
        i for i in range(6, 200, 5) if (letters[i - 1] + letters[i]).isascii() and min(whole.tokens[i - 1 : i + 1]) > 1
    )
    stop = letters[end - 1] + letters[end]
    [cut] = llm.generate("Hi", stop=["never", stop], **options)
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert (cut.tokens, cut.logprobs) == (whole.tokens[: end + 1], whole.logprobs[: end + 1])
    assert cut.stats.accepted == [4] * (end // 5 + 1)
    assert "".join(llm.stream("Hi", stop=stop, **options)) == cut.text


def test_a_stream_ends_at_a_stop_token_at_every_offset_of_a_block(llm):
    options = {"max_new_tokens": 12, "presence_penalty": 100, "ignore_eos": True}  # so that no token comes twice
    [whole] = llm.generate("Hi", **options)
    for offset in range(11):
        expected = llm.tokenizer.decode(whole.tokens[:offset], skip_special_tokens=True)
        assert "".join(llm.stream("Hi", stop_token_ids=[whole.tokens[offset]], **options)) == expected


@pytest.mark.slow
def test_defaults_come_from_the_generation_config(llm, chat_model, tmp_path):
    [whole] = llm.generate("Hi", max_new_tokens=7, temperature=0.8, top_k=5, seed=1, ignore_eos=True)
    shutil.copytree(chat_model, tmp_path, dirs_exist_ok=True)
    config = {
        "do_sample": True,
        "temperature": 0.8,
        "top_k": 5,
        "max_new_tokens": 7,
        "eos_token_id": [1, whole.tokens[3]],
    }
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    configured = jspec.LLM(tmp_path, tmp_path, draft_tokens=4)
    assert configured.generate("Hi", seed=1, ignore_eos=True)[0].tokens == whole.tokens
    [result] = configured.generate("Hi", seed=1)
    assert (result.tokens, result.finish_reason) == (whole.tokens[:4], "stop")
    assert "".join(configured.stream("Hi", seed=1)) == result.text == llm.tokenizer.decode(whole.tokens[:3])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("", {}, "prompt 0: it is empty"),
        ([[1], []], {}, "prompt 1: it is empty"),
        (["ok", "x" * 300], {}, "prompt 1: it has 319 tokens, over the limit of 256"),
        ([1, 258], {}, "token id 258"),
        ([1, -1], {}, "token id -1"),
        ([1.5], {}, "whole token ids"),
        ([{"role": "user"}], {}, "'content'"),
        (None, {}, "NoneType"),
        ("\ud800", {}, "Unicode"),
        (MESSAGES, {"raw": True}, "raw=True"),
        ("Hi", {"temperature": -1}, "temperature=-1"),
        ("Hi", {"temperature": float("nan")}, "temperature=nan"),
        ("Hi", {"temperature": [1, 2]}, "2 values for 1 prompts"),
        ("Hi", {"top_p": 0}, "top_p=0"),
        ("Hi", {"top_k": 1.5}, "top_k=1.5"),
        ("Hi", {"min_p": 2}, "min_p=2"),
        ("Hi", {"repetition_penalty": 0}, "repetition_penalty=0"),
        ("Hi", {"max_new_tokens": -1}, "max_new_tokens=-1"),
        ("Hi", {"n": 0}, "n=0"),
        ("Hi", {"n": 8}, "n=8 would give 8 equal answers: give a temperature"),
        ("Hi", {"top_p": 0.9}, "top_p=0.9 would have no effect: give a temperature"),
        (["Hi", "Ho"], {"top_k": 5, "temperature": [1, None]}, "top_k=5 would have no effect"),
        ("Hi", {"logprobs": 5}, "give top_logprobs=5"),
        ("Hi", {"cache_salt": 5}, "cache_salt must be a string"),
        ("Hi", {"n": [2]}, r"n=\[2\]"),
        ("Hi", {"seed": "x"}, "seed='x'"),
        ("Hi", {"stop": [""]}, "not empty"),
        ("Hi", {"stop_token_ids": [999]}, "stop_token_ids=999"),
        ("Hi", {"logit_bias": {999: 1}}, "logit_bias id=999"),
        ("Hi", {"logit_bias": {1: float("inf")}}, r"logit_bias\[1\]=inf"),
        ("Hi", {"min_tokens": 3}, "did you mean min_new_tokens"),
        ("Hi", {"max_tokens": 5}, "did you mean max_new_tokens"),
    ],
)
def test_mistakes_are_named_before_anything_compiles(cannot_compile, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        cannot_compile.generate(prompts, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"verify": "blok"},
        {"draft_tokens": 0},
        {"dtype": "float64"},
        {"kernels": "triton"},
        {"quantize": "int2"},
        {"drafter_quantize": "int2"},
        {"batch_size": 0},
        {"cache_tokens": 0},
        {"prefix_cache": "no"},
        {"verify": None},
        {"max_length": 257},
    ],
)
def test_settings_out_of_range_are_named(chat_model, options):
    [(name, value)] = options.items()
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        jspec.LLM(chat_model, "ngram", **options)


def test_what_would_be_ignored_is_refused(llm):
    with pytest.raises(ValueError, match="target cannot be replaced: make a new one"):
        llm.target = llm.target
    with pytest.raises(ValueError, match="leaves out tools"):
        llm.generate("Hi", max_new_tokens=2, tools=[{"type": "function", "function": {"name": "f"}}])


def test_arrays_that_would_be_clipped_are_refused():
    model, key = random_model(), jax.random.key(0)
    with pytest.raises(ValueError, match="lengths holds 3: its values must be from 1 to 2"):
        jspec.decode(model, None, [[1, 2]], [3], key, max_new_tokens=2)
    with pytest.raises(ValueError, match="tokens holds 32"):
        jspec.decode(model, None, [[1, -1], [32, 2]], [1, 2], key, max_new_tokens=2)
    with pytest.raises(ValueError, match="tokens holds -100"):
        jspec.token_logprobs(model, np.array([[1, -100]]))
    with pytest.raises(ValueError, match="at most 256 wide"):
        jspec.token_logprobs(model, np.zeros((1, 257), int))


def test_a_drafter_without_a_depth_is_told_so():
    class Stacking(jspec.Drafter):
        def propose(self, target, memory, context, depth):
            return jspec.Draft.chain(context.root, jnp.stack([context.root] * self.draft_tokens, 1)), memory

    with pytest.raises(ValueError, match=r"Stacking\(draft_tokens=4\)"):
        jspec.decode(random_model(), Stacking(), [[1]], [1], jax.random.key(0), max_new_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_a_rejected_token_whose_embedding_is_nan_changes_nothing(kernels):
    sound = random_model(kernels=kernels)
    tensors = to_tensors(sound)
    tensors["embed_tokens.weight"] = np.where(
        np.isin(np.arange(32), [0, 3])[:, None], np.nan, tensors["embed_tokens.weight"]
    )
    damaged = map_tensors(lambda name, _: jnp.asarray(tensors[name]), sound)

    class Damaging(jspec.Drafter):
        def propose(self, target, memory, context, depth):
            logits = jnp.broadcast_to(jnp.where(jnp.arange(32) == 3, 0, -jnp.inf), (len(context.root), 2, 32))
            return jspec.Draft.chain(context.root, logits.argmax(-1), logits=logits), memory

    options = {"max_new_tokens": 9, "temperature": [0, 1], "logit_bias": {0: -np.inf, 3: -np.inf}}
    expected, results = (
        jspec.LLM(model, Damaging(draft_tokens=2), draft_tokens=2, verify="block").generate(
            [[5, 6]] * 2, seed=0, **options
        )
        for model in (sound, damaged)
    )
    assert [(x.tokens, len(x.tokens)) for x in results] == [(x.tokens, 9) for x in expected]


def test_a_model_without_a_tokenizer_asks_for_ids():
    with pytest.raises(ValueError, match="no tokenizer, so give token ids"):
        jspec.LLM(random_model()).generate("Hi")


@pytest.mark.slow
def test_importing_starts_no_back_end_and_help_does_not_even_import_jax():
    script = """
import contextlib, sys, jspec, jspec.generate, jspec.bench, jspec.check
for command in (jspec.generate, jspec.bench, jspec.check):
    with contextlib.suppress(SystemExit):
        command.main(["--help"])
assert "jax" not in sys.modules
from jspec import *
import jax._src.xla_bridge
assert not jax._src.xla_bridge.backends_are_initialized()
assert not {"torch", "transformers"} & set(sys.modules)
"""
    assert "--draft-tokens" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_a_huge_prompt_is_refused_before_it_is_tokenised(chat_model, monkeypatch):
    llm = jspec.LLM(chat_model, max_length=64)
    monkeypatch.delattr("jspec.interface.intake.encode")
    for prompt in (
        "a" * 10_000,
        [{"role": "user", "content": "a" * 10_000}],
        [{"role": "user", "content": [{"text": "a" * 10_000}]}],
    ):
        with pytest.raises(ValueError, match="10000 characters, over the limit of 64 tokens"):
            llm.generate(prompt)
