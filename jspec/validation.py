"""Checks on what users type. Each error names the value and the way out."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any


def did_you_mean(word: object, known: Iterable[str]) -> str:
    known = sorted(known)
    close = difflib.get_close_matches(str(word).lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"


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
