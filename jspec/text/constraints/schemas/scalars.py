"""Writes an alternative of strings, numbers or constants in llguidance's keywords."""

import math
from fractions import Fraction
from typing import Any

from jspec.text.constraints.schemas import ecma
from jspec.text.constraints.schemas.alternatives import Alternative, Bound, common_multiple
from jspec.text.constraints.schemas.probing import Prober
from jspec.text.constraints.schemas.string_formats import FORMATS
from jspec.text.constraints.schemas.subschemas import Scalar, exact

# llguidance holds a bound or a constant in a float, which is exact up to here.
LARGEST_NUMBER = 2**53
LONGEST_STRING = 1_000_000
MOST_EXCLUDED_CHARACTERS = 1_000
DIGITS_OF_A_FLOAT = 15
# llguidance visits every remainder of a step, read without its decimal point, and does not count that work.
MOST_REMAINDERS = 10_000
MOST_DECIMALS = 8


class Unwritable(Exception):
    """An alternative may have valid values, but llguidance cannot be kept to them. It names the keyword to blame."""


def constants(alternative: Alternative, prober: Prober) -> list[Scalar]:
    """Returns those of an alternative's values that can be written."""
    values = []
    for value in alternative.values or ():
        if isinstance(value, str) and not all(prober.allows(_of_format(name), value) for name in alternative.formats):
            continue
        if isinstance(value, int | float) and abs(value) > LARGEST_NUMBER:
            raise ValueError(f"the constant {value} is over 2**53, and cannot be written exactly: make it a string")
        if isinstance(value, float) and alternative.is_integer:
            value = int(value)
        values.append(value)
    return values


def strings(alternative: Alternative, prober: Prober) -> list[dict[str, Any]]:
    schema: dict[str, Any] = {"type": "string"}
    if alternative.fewest > LONGEST_STRING:
        raise ValueError(f"minLength is over the limit of {LONGEST_STRING:,}")
    if alternative.fewest:
        schema["minLength"] = alternative.fewest
    if alternative.most < math.inf:
        schema["maxLength"] = min(alternative.most, LONGEST_STRING)
    parts = [{"pattern": pattern} for pattern in alternative.patterns]
    parts += [FORMATS[name].written for name in alternative.formats]
    if excluded := {value for value in alternative.other_than if isinstance(value, str)}:
        if sum(map(len, excluded)) > MOST_EXCLUDED_CHARACTERS:
            raise Unwritable(f"the opposite of an enum of over {MOST_EXCLUDED_CHARACTERS:,} characters")
        parts.append({"pattern": ecma.none_of(excluded)})
    if parts:
        schema["allOf"] = parts
        if _is_empty(schema, "pattern or format", prober):
            return []
    if any(prober.may_overlap(schema, {"pattern": pattern}) for pattern in alternative.absent_patterns):
        raise Unwritable("the opposite of a pattern or a format")
    return [schema]


def as_pattern(alternative: Alternative) -> str:
    """Returns one pattern for an alternative of strings, which is all that llguidance takes for a key."""
    patterns: list[str | None] = list(alternative.patterns)
    for name in alternative.formats:
        written = FORMATS[name].written
        patterns.append(written["pattern"] if written.keys() == {"pattern"} else None)
    if excluded := {value for value in alternative.other_than if isinstance(value, str)}:
        patterns.append(ecma.none_of(excluded) if sum(map(len, excluded)) <= MOST_EXCLUDED_CHARACTERS else None)
    if alternative.fewest or alternative.most < math.inf or not patterns:
        most = "" if alternative.most == math.inf else alternative.most
        patterns.append(f"^{ecma.ANY_CHARACTER}{{{alternative.fewest},{most}}}$")
    if len(patterns) > 1 or patterns[0] is None or alternative.absent_patterns:
        raise ValueError("this propertyNames is not implemented: give it one pattern, or an enum")
    return patterns[0]


def numbers(alternative: Alternative, prober: Prober) -> list[dict[str, Any]]:
    """Returns a schema for each range between the numbers that are excluded."""
    schemas = []
    low = alternative.low
    high = alternative.high
    for hole in sorted({exact(value) for value in alternative.other_than if isinstance(value, int | float)}):
        if (low is None or hole >= low.value) and (high is None or hole <= high.value):
            schemas += _range(alternative, low, Bound(hole, is_exclusive=True), prober)
            low = Bound(hole, is_exclusive=True)
    return schemas + _range(alternative, low, high, prober)


def _range(alternative: Alternative, low: Bound | None, high: Bound | None, prober: Prober) -> list[dict[str, Any]]:
    step = alternative.step
    if alternative.is_integer:
        step = common_multiple(step or Fraction(1), Fraction(1))
    schema: dict[str, Any] = {"type": "integer" if alternative.is_integer else "number"}
    greatest = Fraction(LARGEST_NUMBER)
    least = -greatest
    if low is not None:
        least = max(least, _least(low, step))
    if high is not None:
        greatest = min(greatest, -_least(Bound(-high.value, high.is_exclusive), step))
    if least > LARGEST_NUMBER or greatest < -LARGEST_NUMBER:
        raise Unwritable("a minimum or a maximum beyond 2**53")
    if least > greatest:
        return []
    if low is not None:
        schema["minimum"] = _as_json(least)
    if high is not None:
        schema["maximum"] = _as_json(greatest)
    if alternative.step is None or step is None:
        schemas = [schema]
    else:
        schemas = [{**schema, "multipleOf": _as_json(coarser)} for coarser in _with_fewer_decimals(step)]
        schemas = [each for each in schemas if not _is_empty(each, "multipleOf", prober)]
    # llguidance misses a number that is spelled as the start of a bound, such as 99.9 under 99.99.
    starts = [start for bound in (least, greatest) for start in _starts(bound) if least <= start <= greatest]
    if step is not None:
        starts = [start for start in starts if start % step == 0]
    if starts:
        schemas.append({"enum": [_as_json(start) for start in dict.fromkeys(starts)]})
    return schemas


def _with_fewer_decimals(step: Fraction) -> list[Fraction]:
    """Returns a step for each count of decimals. For 0.25, llguidance alone would take 0.50 but not 0.5."""
    steps = [common_multiple(step, Fraction(1, 10**decimals)) for decimals in range(MOST_DECIMALS + 1)]
    if step not in steps or step * 10 ** steps.index(step) > MOST_REMAINDERS:
        raise ValueError(
            f"multipleOf is over {MOST_REMAINDERS:,} when read without its decimal point, "
            f"or has over {MOST_DECIMALS} decimals: count in steps, with an integer"
        )
    return list(dict.fromkeys(steps))


def _starts(bound: Fraction) -> list[Fraction]:
    """Returns a fractional bound cut off after each of its decimals."""
    if bound.denominator == 1:
        return []
    return [Fraction(math.trunc(bound * 10**decimals), 10**decimals) for decimals in range(DIGITS_OF_A_FLOAT)]


def _least(low: Bound, step: Fraction | None) -> Fraction:
    """Returns an inclusive bound. An exclusive one would let through 1.00000000000000000001, which parses as 1."""
    if step is not None:
        multiples = math.floor(low.value / step) + 1 if low.is_exclusive else math.ceil(low.value / step)
        return multiples * step
    if not low.is_exclusive or abs(low.value) > LARGEST_NUMBER:
        return low.value
    magnitude = math.floor(math.log10(abs(low.value))) if low.value else 0
    return _least(low, Fraction(10) ** (magnitude + 1 - DIGITS_OF_A_FLOAT))


def _as_json(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)


def _of_format(name: str) -> dict[str, Any]:
    return {"type": "string", **FORMATS[name].written}


def _is_empty(schema: dict[str, Any], keyword: str, prober: Prober) -> bool:
    try:
        return prober.is_empty(schema)
    except ValueError as error:
        raise ValueError(f"its {keyword} cannot be compiled ({error}): simplify it") from None
