"""Bodies to options, and results to responses, with no engine."""

import dataclasses
import json
import math

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from jspec.checkpoints.tokenizer import load_tokenizer
from jspec.protocol import ChatBody, CompletionBody, ServedModel, parse_body, prompts_and_options, response_body
from jspec.result import Result, Stats

HELLO = [{"role": "user", "content": "Hello"}]
HELLO_TOKENS = len("[user]Hello[assistant]") + 2
TEMPLATE_EXTRAS = {"chat_template_kwargs", "continue_final_message", "add_generation_prompt"}
EXTRAS = {"top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos", "stop_token_ids", "skip_special_tokens"}
EXTRAS |= {"structured_outputs", "return_token_ids", "cache_salt", "use_beam_search", "include_stop_str_in_output"}


@pytest.fixture
def model(chat_model):
    return ServedModel("toy", load_tokenizer(chat_model), 258, [1], 200, 200, {"temperature": 0.0})


def options_of(model, **fields):
    return prompts_and_options(parse_body(ChatBody, {"messages": HELLO} | fields), model)[1]


@pytest.mark.parametrize(
    ("kind", "params", "own"),
    [
        (ChatBody, chat_create_params, {"best_of", "echo", "thinking_budget", *TEMPLATE_EXTRAS}),
        (CompletionBody, completion_create_params, {"response_format"}),
    ],
)
def test_each_field_is_spelt_as_the_client_spells_it_or_is_a_known_extra(kind, params, own):
    official = {*params.CompletionCreateParamsBase.__annotations__, "stream"}
    assert kind.model_fields.keys() - official <= own | EXTRAS


def test_harmless_fields_change_nothing(model):
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "service_tier": "auto", "best_of": 1}
    harmless |= {"audio": None, "n": None, "stop": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    harmless |= {"response_format": {"type": "text"}, "modalities": ["text"], "logprobs": False, "top_logprobs": 0}
    assert options_of(model, **harmless) == options_of(model)


def test_parts_the_developer_role_and_old_reasoning_reach_the_template(model):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "b", "reasoning_content": "c", "refusal": None, "annotations": []},
        *HELLO,
    ]
    plain = [{"role": "system", "content": "a"}, {"role": "assistant", "content": "b"}, *HELLO]
    assert options_of(model, messages=messages) == options_of(model, messages=plain)


def test_a_chat_runs_as_far_as_the_context_the_cache_and_the_models_default_allow(model):
    def limit(**changes):
        return options_of(dataclasses.replace(model, **changes))["max_new_tokens"]

    assert limit() == 200 - HELLO_TOKENS
    assert limit(cache_length=64) == 64 - HELLO_TOKENS
    assert limit(defaults={"temperature": 0.0, "max_new_tokens": 9}) == 9
    assert options_of(model, max_tokens=1, max_completion_tokens=5)["max_new_tokens"] == 5
    assert prompts_and_options(parse_body(CompletionBody, {"prompt": "a"}), model)[1]["max_new_tokens"] == 16


@pytest.mark.parametrize(
    ("default", "fields", "expected"),
    [
        (0.0, {}, 0.0),
        (0.0, {"top_p": 1, "top_k": -1}, 0.0),
        (0.0, {"top_p": 0.9}, 1.0),
        (0.0, {"n": 2}, 1.0),
        (0.0, {"n": 2, "temperature": 0}, 0.0),
        (0.6, {"n": 2}, 0.6),
    ],
)
def test_the_temperature_is_the_models_unless_the_request_needs_sampling(model, default, fields, expected):
    model = dataclasses.replace(model, defaults={"temperature": default})
    assert options_of(model, **fields)["temperature"] == expected


@pytest.mark.parametrize(
    ("variable", "effort", "expected"),
    [
        ("enable_thinking", "none", {"enable_thinking": False}),
        ("enable_thinking", "high", {"enable_thinking": True}),
        ("reasoning_effort", "low", {"reasoning_effort": "low"}),
        ("reasoning_effort", "none", None),
        ("'<think>'", "none", None),
        ("''", "none", {"enable_thinking": False}),
        ("''", "high", None),
    ],
)
def test_reasoning_effort_sets_the_templates_own_switch_or_is_refused(model, variable, effort, expected):
    model.tokenizer.chat_template = "{{ messages[0].content }}{{ " + variable + " }}"
    if expected is None:
        with pytest.raises(ValueError, match="no switch for reasoning_effort"):
            options_of(model, reasoning_effort=effort)
    else:
        assert options_of(model, reasoning_effort=effort)["chat_template_kwargs"] == expected


def test_a_request_overrides_the_servers_template_defaults(model):
    model = dataclasses.replace(model, template_defaults={"enable_thinking": False})
    assert options_of(model)["chat_template_kwargs"] == {"enable_thinking": False}
    assert options_of(model, reasoning_effort="low")["chat_template_kwargs"] == {"enable_thinking": True}


def test_logprobs_have_each_tokens_bytes_and_place_and_are_finite(model):
    prompt = model.tokenizer.encode("éa")
    tokens = model.tokenizer.encode("€b", add_special_tokens=False)
    result = Result(
        text="€b",
        tokens=tokens,
        finish_reason="length",
        logprobs=[-1.0, -2.0, -3.0, -math.inf],
        stats=Stats([], len(prompt), 0, 0, 0),
        top_logprobs=[{tokens[1]: -0.5}] * 4,
        prompt_token_ids=prompt,
        prompt_logprobs=[None, -4.0, -5.0, -6.0],
    )
    chat = response_body(parse_body(ChatBody, {"messages": HELLO}), [result], model)
    entries = chat["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "€b"
    assert entries[-1]["logprob"] == -9999

    completion = response_body(parse_body(CompletionBody, {"prompt": "éa", "echo": True}), [result], model)
    json.dumps(completion, allow_nan=False)
    [choice] = completion["choices"]
    assert choice["text"] == "éa€b"
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 2, 2, 2, 3]
    assert choice["logprobs"]["top_logprobs"][4] == {"bytes:\\x82": -0.5, "bytes:\\xe2": -1.0}


def test_a_sentencepiece_token_keeps_its_space_and_its_byte(model):
    vocabulary = {"▁": 0, "a": 1, "▁a": 2, "<0xE2>": 3}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Prepend("▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    model = dataclasses.replace(model, tokenizer=PreTrainedTokenizerFast(tokenizer_object=backend))
    assert [model.token_bytes(token) for token in range(5)] == [b" ", b"a", b" a", b"\xe2", b""]
