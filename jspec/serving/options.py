"""The options of `generate` and `stream`: their defaults, their ranges, and their values for each prompt."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict

import numpy as np

from jspec.runtime.validation import check_integer, check_number, did_you_mean
from jspec.text.chats import check_tools


class Options(TypedDict, total=False):
    """None is the same as leaving an option out. Those down to `seed` take one value, or one for each prompt."""

    max_new_tokens: int | Sequence[int] | None
    min_new_tokens: int | Sequence[int] | None
    temperature: float | Sequence[float] | None
    top_k: int | Sequence[int] | None
    top_p: float | Sequence[float] | None
    min_p: float | Sequence[float] | None
    repetition_penalty: float | Sequence[float] | None
    presence_penalty: float | Sequence[float] | None
    frequency_penalty: float | Sequence[float] | None
    seed: int | Sequence[int | None] | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: int | Sequence[int] | None
    ignore_eos: bool
    logprobs: bool
    raw: bool
    chat_template_kwargs: Mapping[str, Any] | None
    tools: Sequence[Any] | None


DEFAULT_NEW_TOKENS = 256
CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_new_tokens": partial(check_integer, lowest=0),
    "min_new_tokens": partial(check_integer, lowest=0),
    "temperature": partial(check_number, lowest=0, highest=1e6),
    "top_k": partial(check_integer, lowest=0),
    "top_p": partial(check_number, lowest=0, highest=1, above=True),
    "min_p": partial(check_number, lowest=0, highest=1),
    "repetition_penalty": partial(check_number, lowest=1e-3, highest=1e3),
    "presence_penalty": partial(check_number, lowest=-1e6, highest=1e6),
    "frequency_penalty": partial(check_number, lowest=-1e6, highest=1e6),
    "seed": partial(check_integer, lowest=0, highest=2**64 - 1),
}


def per_prompt(options: Mapping[str, Any], defaults: Mapping[str, Any], prompts: int) -> list[dict[str, Any]]:
    """Checks every option, and returns the numeric ones that are set for each prompt."""
    for name in options.keys() - Options.__annotations__.keys():
        raise ValueError(f"{name} is not an option: {did_you_mean(name, Options.__annotations__)}")
    if not all(isinstance(stop, str) and stop for stop in as_list(options.get("stop"))):
        raise ValueError(f"stop={options['stop']!r} must hold strings that are not empty; for ids use stop_token_ids")
    if not isinstance(options.get("chat_template_kwargs") or {}, Mapping):
        raise ValueError(f"chat_template_kwargs={options['chat_template_kwargs']!r} must be a mapping")
    check_tools(options.get("tools") or [])
    if (count := options.get("logprobs")) is not None and not isinstance(count, bool | np.bool_):
        cause = "True gives the chosen tokens' own, and jspec has no top_logprobs for the likeliest k yet"
        warnings.warn(f"logprobs={count!r} is taken as {bool(count)}: {cause}", RuntimeWarning, 2)
    settings: list[dict[str, Any]] = [{} for _ in range(prompts)]
    for name, check in CHECKS.items():
        given: Any = options.get(name)
        values = as_list(given) if np.ndim(given) else (as_list(given) or [None]) * prompts
        if len(values) != prompts:
            raise ValueError(f"{name} has {len(values)} values for {prompts} prompts: give one, or one for each")
        for setting, value in zip(settings, values, strict=True):
            if value is not None:
                setting[name] = check(name, value)
            elif name in defaults:
                setting[name] = check(f"generation_config.json's {name}", defaults[name])
    return settings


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
