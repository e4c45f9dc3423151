"""Patterns for the numbers within bounds."""

import math
from collections.abc import Mapping
from typing import Any

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
LARGEST = 10**15 - 1  # where a side has no bound
FRACTION = r"\.[0-9]{0,8}[1-9]0?"  # never all zeros


def within(bounds: Mapping[str, Any], whole: bool) -> str:
    for name, value in bounds.items():
        if type(value) not in (int, float) or not math.isfinite(value) or (not whole and value % 1):
            raise ValueError(f"{name}={value!r} is not implemented: a bound must be a whole number")
    lows, highs = ([bounds[name] for name in side if name in bounds] for side in (BOUNDS[:2], BOUNDS[2:]))
    low, high = math.ceil(max([-LARGEST, *lows])), math.floor(min([LARGEST, *highs]))
    first, last = low + (low == bounds.get("exclusiveMinimum")), high - (high == bounds.get("exclusiveMaximum"))
    zero = "" if whole else r"(\.0)?"
    branches = [x + zero for x in _naturals(max(first, 0), last)]
    branches += [f"-{x}{zero}" for x in _naturals(max(-last, 1), -first)]
    if not whole:
        branches += [x + FRACTION for x in _naturals(max(low, 0), high - 1)]
        branches += [f"-{x}{FRACTION}" for x in _naturals(max(-high, 0), -low - 1)]
    if not branches:
        raise ValueError("no number is within its bounds")
    return f"({'|'.join(branches)})"


def _naturals(low: int, high: int) -> list[str]:
    """As blocks of a fixed prefix and some free digits."""
    blocks = []
    while low <= high:
        free = max((k for k in range(16) if low and low % 10**k == 0 and low + 10**k - 1 <= high), default=0)
        blocks.append(f"{low // 10**free}[0-9]{{{free}}}")
        low += 10**free
    return blocks
