"""Every option of `LLM` and of `generate`, once. An entry is the keyword, its flag, its preset's key and its check.

The commands import this before they parse their flags, so it leaves jax alone.
"""

import contextlib
import math
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypedDict

import numpy as np

from jspec.runtime.option import Option, checked, choice, from_json, mapping, number, table, whole, whole_or
from jspec.runtime.validation import check_integer, check_number
from jspec.text.chats import check_tools
from jspec.text.constraints import CONSTRAINTS, check_constraint, check_tool_choice
from jspec.text.prompts import PromptError

DEFAULT_NEW_TOKENS = 256
Integers = int | Sequence[int | None] | None
Numbers = float | Sequence[float | None] | None
ToolChoice = str | Mapping[str, Any]


def _parse_mesh(text: str) -> dict[str, int]:
    """Takes JSON's spelling too, which is how a preset's mapping arrives."""
    pairs = [re.split("[=:]", part) for part in re.sub(r'[{}"\s]', "", text).split(",")]
    if not all(len(pair) == 2 and pair[1].isdecimal() for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise ArgumentTypeError(f"{text!r} is not of the form data=2,tensor=4, with each axis once")
    return {axis: int(size) for axis, size in pairs}


def _as_text(text: str) -> str:
    """Unlike `str`, it lets a preset give a mapping."""
    return text


def _parse_tool_choice(text: str) -> ToolChoice:
    return from_json(dict, text) if text.lstrip().startswith("{") else text


def _check_switch(name: str, value: Any) -> None:
    if value not in (True, False):
        raise ValueError(f"{name}={value!r} must be True or False")


def _check_stop(name: str, value: Any) -> None:
    if not all(isinstance(stop, str) and stop for stop in as_list(value)):
        raise ValueError(f"{name}={value!r} must hold strings that are not empty; for ids use stop_token_ids")


def _check_logprobs(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_) and value != "sampled":
        raise ValueError(
            f"{name}={value!r} must be True, False or 'sampled': for the likeliest tokens, give top_logprobs={value!r}"
        )


def _check_text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be a string that is not empty")
    return value


class Loading(TypedDict, total=False):
    """`load_model` takes these too, and checks them against the model and the devices."""

    revision: Annotated[str | None, Option("the model's branch, tag or commit on the hub", "NAME")]
    adapter: Annotated[str | os.PathLike[str] | None, Option("a LoRA from peft, to merge into the model", "ID|DIR")]
    dtype: Annotated[str | type | np.dtype, Option("float32, bfloat16 or float16; auto chooses", default="auto")]
    mesh: Annotated[Mapping[str, int] | None, Option("its axes' sizes, such as data=2,tensor=4", "AXES", _parse_mesh)]
    kernels: Annotated[str, Option("pallas, xla, or auto for the tuned ones where they pass a check", default="auto")]


class Sizing(TypedDict, total=False):
    """`load_drafter` takes these too, and the drafter checks them."""

    draft_tokens: Annotated[
        int | Literal["auto"], whole_or("auto", "the depth of a draft; auto chooses in each round", default="auto")
    ]
    tree_nodes: Annotated[int | Literal["static"] | None, whole_or("static", "a tree's nodes, root included")]
    tree_width: Annotated[int | None, Option("the nodes that a tree's level expands, and their children", "N", int)]
    confidence_threshold: Annotated[float | None, Option("cuts a draft at a token of lower confidence", "X", float)]


_VERIFY = "auto is coupled with a seed, and block without; none is for a K-Forcing student alone, and is lossy"
_LOGPROBS = "adds each token's log-probability; followed by 'sampled', after penalties, temperature and filters"
_PROMPT_LOGPROBS = "adds the log-probability of each token of the prompt, and this many of the likeliest in its place"
_TOOL_CHOICE = "whether the reply may, must not or must call a tool, or the tool that it must call"
_SKIP_SPECIAL = "leaves all special tokens out of the text; by default, only those that begin, end or pad a text"
_PREFILL_TOKENS = "the most tokens in one pass of prefill; by default, from the device"
_LOSSLESS = "cannot change checked output"


class Settings(Sizing, Loading, total=False):
    """The keywords of `LLM`."""

    verify: Annotated[str, choice(_VERIFY, "auto", "block", "token", "coupled", "none", default="auto")]
    quantize: Annotated[str | None, choice("for the target, whose output changes", "int8", "int4", "none", off="none")]
    drafter_quantize: Annotated[
        str | None, choice(_LOSSLESS, "auto", "int8", "int4", "none", default="auto", off="none")
    ]
    drafter_revision: Annotated[str | None, Option("the drafter's branch, tag or commit on the hub", "NAME")]
    drafter_vocab: Annotated[int | None, whole(f"cuts the drafter's head to this many frequent tokens; {_LOSSLESS}")]
    max_length: Annotated[int | None, whole("a limit on prompt and output together, below the model's own")]
    batch_size: Annotated[int | None, whole("rows decoded at once; by default, from the free memory")]
    prefix_cache: Annotated[bool, Option("reuses prompts' prefixes between calls", None, bool, _check_switch, True)]
    cache_tokens: Annotated[int | None, whole("the tokens that the cache holds; by default, from the free memory")]
    prefill_tokens: Annotated[int | None, whole(_PREFILL_TOKENS, highest=65_536)]
    spare_experts: Annotated[int, whole("places for copies of busy experts, on each device and layer", 0, default=0)]
    rebalance: Annotated[bool, Option("moves experts by their load, between calls", None, bool, _check_switch, True)]
    generation_config: Annotated[Mapping[str, Any] | None, mapping("keys that replace generation_config.json's")]


class PerPrompt(TypedDict, total=False):
    """These take one value, or one for each prompt. `generation_config.json` has their defaults."""

    max_new_tokens: Annotated[Integers, whole("the most tokens to generate for a prompt", 0)]
    min_new_tokens: Annotated[Integers, whole("no end-of-text or stop token comes sooner", 0)]
    temperature: Annotated[Numbers, number("0 is greedy", 0, 1e6)]
    top_k: Annotated[Integers, whole("samples among this many of the likeliest tokens", 0)]
    top_p: Annotated[Numbers, number("samples among the likeliest tokens that have this mass", 0, 1, above=True)]
    min_p: Annotated[Numbers, number("drops tokens under this share of the best one's probability", 0, 1)]
    repetition_penalty: Annotated[Numbers, number("above 1, discourages tokens of prompt and output", 1e-3, 1e3)]
    presence_penalty: Annotated[Numbers, number("is taken from the logit of a token that was generated", -1e6, 1e6)]
    frequency_penalty: Annotated[Numbers, number("the same, for each time that it was", -1e6, 1e6)]
    seed: Annotated[Integers, whole("repeats a sample (verify=auto: with any drafter but a student)", 0, 2**64 - 1)]
    cache_salt: Annotated[
        str | Sequence[str | None] | None,
        Option("only prompts with the same salt share cached prefixes and earlier answers", "TEXT", str, _check_text),
    ]


class Shaping(TypedDict, total=False):
    """These shape a prompt or its reply. They too take one value, or a list with one for each prompt."""

    json_schema: Annotated[Any | None, Option("the answer is JSON of this schema", "JSON", _as_text, check_constraint)]
    regex: Annotated[
        str | Sequence[str | None] | None, Option("the whole answer matches this", "PATTERN", str, check_constraint)
    ]
    choices: Annotated[
        Sequence[str] | Sequence[Sequence[str] | None] | None,
        Option("the answer is one of these", "TEXT", str, check_constraint, many=True),
    ]
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None, mapping('such as {"enable_thinking": false}')
    ]
    tools: Annotated[
        Sequence[Any] | None, Option("the schemas of functions to call", "JSON", partial(from_json, list), check_tools)
    ]
    tool_choice: Annotated[
        ToolChoice | Sequence[ToolChoice | None] | None,
        Option(_TOOL_CHOICE, "auto|none|required|NAME", _parse_tool_choice, check_tool_choice),
    ]
    parallel_tool_calls: Annotated[
        bool | Sequence[bool | None] | None, Option("lets a reply make several calls", None, bool, _check_switch)
    ]
    thinking_budget: Annotated[Integers, whole("the most tokens of thinking, after which its end is forced", 0)]


class Options(PerPrompt, Shaping, total=False):
    """The keywords of `generate`. None is the same as leaving one out. `LLM` checks token ids against the model."""

    n: Annotated[int | None, whole("the results for each prompt, each from its own random stream", default=1)]
    logit_bias: Annotated[Mapping[Any, float] | None, mapping('is added to the logits of ids, such as {"42": -100}')]
    stop: Annotated[str | Sequence[str] | None, Option("strings to stop before", "TEXT", str, _check_stop, many=True)]
    stop_token_ids: Annotated[int | Sequence[int] | None, Option("tokens to stop at", "ID", int, many=True)]
    ignore_eos: Annotated[bool, Option("goes on past the model's end-of-text token", parse=bool)]
    skip_special_tokens: Annotated[bool | None, Option(_SKIP_SPECIAL, None, bool, _check_switch)]
    logprobs: Annotated[
        bool | Literal["sampled"] | None, Option(_LOGPROBS, None, bool, _check_logprobs, word="sampled")
    ]
    top_logprobs: Annotated[int | None, whole("adds this many of the likeliest tokens at each position", 0, 64)]
    prompt_logprobs: Annotated[int | None, whole(_PROMPT_LOGPROBS, 0, 64)]
    raw: Annotated[bool, Option("skips the chat template", parse=bool)]


LOADING, SIZING, SETTINGS, PER_PROMPT, OPTIONS = map(table, (Loading, Sizing, Settings, PerPrompt, Options))
SHAPING = table(Shaping)


def per_prompt(options: Mapping[str, Any], defaults: Mapping[str, Any], prompts: int) -> list[dict[str, Any]]:
    """Checks every option, and returns those of `PerPrompt` that are set for each prompt."""
    for_all = {name: value for name, value in options.items() if not is_listed(name, value)}
    checked(OPTIONS, {name: value for name, value in for_all.items() if name not in PER_PROMPT})
    _check_one_constraint(for_all)
    settings: list[dict[str, Any]] = [{} for _ in range(prompts)]
    for name, option in PER_PROMPT.items():
        own: Any = options.get(name)
        values = as_list(own) if np.ndim(own) else (as_list(own) or [None]) * prompts
        if len(values) != prompts:
            raise ValueError(f"{name} has {len(values)} values for {prompts} prompts: give one, or one for each")
        for setting, value in zip(settings, values, strict=True):
            if value is not None:
                setting[name] = option.check(name, value)
            elif name in defaults:
                setting[name] = option.check(f"generation_config.json's {name}", defaults[name])
    return settings


def is_listed(name: str, value: Any) -> bool:
    """Whether an option of `Shaping` has been given a value for each prompt."""
    is_array = len(getattr(value, "shape", ())) > 0
    if name not in SHAPING or not (is_array or isinstance(value, list | tuple)):
        return False
    if name in ("choices", "tools"):  # whose one value is a list too
        return len(value) > 0 and all(item is None or isinstance(item, list | tuple) for item in value)
    return True


def options_by_prompt(options: Mapping[str, Any], prompts: int) -> list[Mapping[str, Any]]:
    """The options as each prompt has them, with its own value of those of `Shaping`."""
    listed = {name: as_list(value) for name, value in options.items() if is_listed(name, value)}
    for name, values in listed.items():
        if len(values) != prompts:
            raise ValueError(f"{name} has {len(values)} values for {prompts} prompts: give one, or one for each")
    if not listed:
        return [options] * prompts
    by_prompt: list[Mapping[str, Any]] = []
    for index in range(prompts):
        own = {name: values[index] for name, values in listed.items()}
        by_prompt.append({**options, **own})
        try:
            checked(SHAPING, own)
            _check_one_constraint(by_prompt[-1])
        except ValueError as error:
            raise PromptError(index, str(error)) from error
    return by_prompt


def _check_one_constraint(options: Mapping[str, Any]) -> None:
    if len(given := [name for name in CONSTRAINTS if options.get(name) is not None]) > 1:
        raise ValueError(f"give only one of {' and '.join(given)}")


def logit_biases(name: str, given: Any, vocab: int) -> dict[int, float]:
    """JSON makes the ids strings, and YAML makes -inf one."""
    if not isinstance(given, Mapping):
        raise ValueError(f"{name} must map token ids to numbers, as in {{42: -100}}")
    biases = {}
    for key, amount in given.items():
        token = check_integer(f"{name} id", int(key) if isinstance(key, str) and key.isdecimal() else key, 0, vocab - 1)
        with contextlib.suppress(ValueError):
            amount = float(amount) if isinstance(amount, str) else amount
        biases[token] = amount if amount == -math.inf else check_number(f"{name}[{key}]", amount, -1e30, 1e30)
    return biases


def as_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [] if value is None else list(value) if isinstance(value, list | tuple | set | range) else [value]
