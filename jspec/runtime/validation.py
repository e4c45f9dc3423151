"""Checks on what users type. Each error names the value and the way out."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any

MAX_NESTING = 50
# Other tools' names for what we have. A prompt is no flag, and `--prompts` is something else.
SYNONYMS = {
    "max tokens": "max new tokens",
    "max completion tokens": "max new tokens",
    "min tokens": "min new tokens",
    "max model len": "max length",
    "max num seqs": "batch size",
    "num speculative tokens": "draft tokens",
    "num return sequences": "n",
    "enable prefix caching": "prefix cache",
    "draft model": "drafter",
    "repeat penalty": "repetition penalty",
    "stop strings": "stop",
    "stop sequences": "stop",
    "eos token id": "stop token ids",
    "temp": "temperature",
    "lr": "learning rate",
    "output": "out",
    "eagle2": "eagle1",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "prompt": "",
}


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """Suggests a synonym or another spelling. A name that only looks alike, as min does max, would mislead."""

    def words(name: object) -> list[str]:
        return re.findall(r"[a-z0-9]+", str(name).lower())

    def misspelt(a: str, b: str) -> bool:
        return a == b or ((a + b).isalpha() and len(b) > 3 and difflib.SequenceMatcher(None, a, b).ratio() >= 0.75)

    known, typed = sorted(known), words(SYNONYMS.get(" ".join(words(word)), word))
    same = [name for name in known if "".join(words(name)) == "".join(typed)]
    same += [name for name in known if len(words(name)) == len(typed) and all(map(misspelt, typed, words(name)))]
    return f"did you mean {same[0]}?" if same else f"use one of {', '.join(known)}"


def too_deep(where: str) -> ValueError:
    return ValueError(f"{where}: this is nested deeper than the limit of {MAX_NESTING} levels")


def check_nesting(where: str, value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [y for x in level if isinstance(x, list | dict) for y in (x.values() if isinstance(x, dict) else x)]
        if not level:
            return
    raise too_deep(where)


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name}={value!r} is unknown: {did_you_mean(value, choices)}")


def check_integer(name: str, value: Any, lowest: int, highest: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
        raise ValueError(f"{name}={value!r} is out of range: give a whole number from {lowest} to {highest}")
    return int(value)


def check_number(
    name: str, value: Any, lowest: float = -math.inf, highest: float = math.inf, *, above: bool = False
) -> float:
    """With `above`, `lowest` itself is refused."""
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and lowest <= number <= highest) or (above and number == lowest):
        bounds = [f"above {lowest:g}" if above else f"at least {lowest:g}"] * math.isfinite(lowest)
        bounds += [f"at most {highest:g}"] * math.isfinite(highest)
        raise ValueError(f"{name}={value!r} is out of range: give a number {' and '.join(bounds)}".rstrip())
    return number


def first_line(error: BaseException) -> str:
    """A compiler's or a runtime's message can run to pages."""
    return str(error).strip().partition("\n")[0]
