"""Multiplies out a schema's logic into alternatives, each of one type.

No valid value is lost here, so a schema with no alternatives is proved empty. Values that cannot be described
exactly are covered by an alternative that is marked `unwritable`, which allows too much and is never written.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

from jspec.text.constraints.schemas.effort import MOST_ALTERNATIVES, MOST_DEPTH, Effort
from jspec.text.constraints.schemas.probing import Prober
from jspec.text.constraints.schemas.string_formats import FORMATS
from jspec.text.constraints.schemas.subschemas import ANYTHING, NOTHING, ItemRule, MemberRule, Scalar, Subschema, exact

# Subschemas that must all hold of one value.
Conjunction = tuple[Subschema, ...]

KEYWORDS_OF = {
    "object": ("members", "required", "propertyNames", "minProperties", "maxProperties"),
    "array": ("items", "contains", "uniqueItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
KIND_OF = {keyword: kind for kind, keywords in KEYWORDS_OF.items() for keyword in keywords}
OPPOSITE_BOUND = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
# An item that must be somewhere in an array is put in one of its first few places.
PLACES_TRIED = 4
# How many ways to break the schemas that an alternative excludes are kept.
MOST_VIOLATIONS = 24
# How many levels of required members are searched for a contradiction.
LEVELS_SEARCHED = 3


class Bound(NamedTuple):
    value: Fraction
    is_exclusive: bool


class Alternative(NamedTuple):
    """The values of one type that keep to some plain conditions. Fields of other types keep their defaults."""

    kind: str
    values: tuple[Scalar, ...] | None = None  # only these, each of which keeps to the other fields
    other_than: tuple[Scalar, ...] = ()
    fewest: int = 0  # characters, items or properties
    most: float = math.inf

    is_integer: bool = False
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None

    patterns: tuple[str, ...] = ()
    absent_patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()

    item_rules: tuple[ItemRule, ...] = ()
    unique_at: str | None = None  # where uniqueItems was asked for

    member_rules: tuple[MemberRule, ...] = ()
    member_conditions: tuple[tuple[str, Subschema], ...] = ()  # from negations, which do not list a property
    required: tuple[str, ...] = ()
    name_rules: Conjunction = ()

    excluded: Conjunction = ()  # still to be negated
    unwritable: str | None = None  # the keyword that is to blame, and its place
    is_named: bool = False  # `type` or `enum` asked for this type
    is_incidental: bool = False  # valid only because keywords of another type do not apply to it

    def names(self) -> list[str]:
        """Returns the properties that are mentioned, the listed ones first."""
        listed = [name for rule in self.member_rules for name in rule.properties]
        return list(dict.fromkeys([*listed, *self.required, *(name for name, _ in self.member_conditions)]))

    def item(self, index: int) -> Conjunction:
        return conjunction(rule.at(index) for rule in self.item_rules)


EVERYTHING = [
    Alternative("object"),
    Alternative("array"),
    Alternative("string"),
    Alternative("number"),
    Alternative("boolean", values=(True, False)),
    Alternative("null", values=(None,)),
]


def conjunction(parts: Iterable[Subschema | None]) -> Conjunction:
    """Returns the parts without repeats, and with each bare reference followed, so that equal ones are seen as such."""
    followed = []
    for part in parts:
        if part is not None and len(part.conditions) == 1 and part.conditions[0][0] == "allOf":
            followed += part.conditions[0][1]
        elif part is not None:
            followed.append(part)
    return tuple(dict.fromkeys(part for part in followed if part.conditions))


def kind_of(value: Scalar) -> str:
    return {type(None): "null", bool: "boolean", str: "string"}.get(type(value), "number")


class Expander:
    """Finds the alternatives of conjunctions. Members and items are expanded only when they are asked for."""

    def __init__(self, effort: Effort, prober: Prober) -> None:
        self._effort = effort
        self._prober = prober
        self._expanded: dict[Conjunction, list[Alternative]] = {}
        self._under_way: set[Conjunction] = set()
        self._depth = 0

    def expand(self, parts: Conjunction) -> list[Alternative]:
        if parts not in self._expanded:
            self._under_way.add(parts)
            alternatives = EVERYTHING
            for part in parts:
                alternatives = self._within(alternatives, part)
            # Negations come last, when most is known, since most of them then turn out to hold already.
            settled = [result for alternative in alternatives for result in self._settled(alternative)]
            self._expanded[parts] = list(dict.fromkeys(settled))
            self._under_way.remove(parts)
        return self._expanded[parts]

    def member(self, alternative: Alternative, name: str) -> Conjunction:
        """Returns what the value of a property must keep to."""
        self._effort.spend(1 + (len(alternative.member_rules) + len(alternative.member_conditions)) // 4)
        parts = [part for rule in alternative.member_rules for part in self._ruled(rule, name)]
        parts += [part for other, part in alternative.member_conditions if other == name]
        return conjunction(parts)

    def _ruled(self, rule: MemberRule, name: str) -> list[Subschema]:
        parts = [part for pattern, part in rule.patterns.items() if self._prober.finds(pattern, name)]
        if name in rule.properties:
            return [rule.properties[name], *parts]
        return parts or [rule.additional or ANYTHING]

    def _within(self, alternatives: list[Alternative], part: Subschema) -> list[Alternative]:
        """Returns what is left of the alternatives where the subschema holds."""
        self._descend(part)
        for keyword, value in part.conditions:
            alternatives = [kept for each in alternatives for kept in self._keeping(each, keyword, value, part.where)]
            if sum(each.values is None for each in alternatives) > MOST_ALTERNATIVES:
                raise ValueError(
                    f"{part.where} has over {MOST_ALTERNATIVES} alternatives, once multiplied out: use fewer"
                )
        self._depth -= 1
        kinds = {KIND_OF[keyword] for keyword, _ in part.conditions if keyword in KIND_OF}
        if not kinds:
            return alternatives
        return [each if each.kind in kinds else each._replace(is_incidental=True) for each in alternatives]

    def _descend(self, part: Subschema) -> None:
        self._effort.spend()
        self._depth += 1
        if self._depth > MOST_DEPTH:
            raise ValueError(
                f"{part.where} refers to itself with no property or item between, "
                f"or is over {MOST_DEPTH} deep: flatten it"
            )

    def _keeping(self, alternative: Alternative, keyword: str, value: Any, where: str) -> list[Alternative]:
        """Returns what is left of an alternative where one condition holds."""
        self._effort.spend()
        if KIND_OF.get(keyword, alternative.kind) != alternative.kind:
            return [alternative]
        match keyword:
            case "allOf":
                alternatives = [alternative]
                for part in value:
                    alternatives = self._within(alternatives, part)
                return alternatives
            case "anyOf":
                return list(dict.fromkeys(kept for part in value for kept in self._within([alternative], part)))
            case "oneOf":
                alternatives = []
                for index, part in enumerate(value):
                    for kept in self._within([alternative], part):
                        self._effort.spend(len(value) // 8)
                        alternatives.append(
                            kept._replace(excluded=(*kept.excluded, *value[:index], *value[index + 1 :]))
                        )
                return alternatives
            case "not":
                return [alternative._replace(excluded=(*alternative.excluded, value))]
            case "type":
                if alternative.kind in value:
                    return [alternative._replace(is_named=True)]
                if alternative.kind == "number" and "integer" in value:
                    return self._checked(alternative._replace(is_named=True, is_integer=True))
                return []
            case "enum":
                return self._checked(alternative._replace(is_named=True, values=self._among(alternative, value)))
            case "contains":
                part, count = value
                return self._containing(alternative, part, count, 0, f"contains at {where}")
        return self._checked(_tightened(alternative, keyword, value))

    def _among(self, alternative: Alternative, values: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        """Returns those of the values that are of the alternative's type, and among its own if it has any."""
        self._effort.spend(len(values) // 16)
        of_kind = [value for value in values if kind_of(value) == alternative.kind]
        allowed = set(of_kind if alternative.values is None else alternative.values)
        return tuple(value for value in of_kind if value in allowed)

    def _containing(self, array: Alternative, part: Subschema, count: int, start: int, place: str) -> list[Alternative]:
        """Returns the arrays in which `count` items, from `start` on, keep to the subschema."""
        alternatives = []
        for index in range(start, start + PLACES_TRIED):
            self._effort.spend(index + count)
            placed = _tightened(array, "items", ItemRule((ANYTHING,) * index + (part,) * count, ANYTHING))
            alternatives += self._checked(_tightened(placed, "minItems", index + count))
        return [*alternatives, array._replace(unwritable=place)]

    def _checked(self, alternative: Alternative) -> list[Alternative]:
        """Returns the alternative with only the values that keep to it, or nothing if it is plainly empty."""
        if alternative.fewest > alternative.most or len(alternative.required) > alternative.most:
            return []
        low, high = alternative.low, alternative.high
        if low and high and not (_is_above(high.value, low) and _is_below(low.value, high)):
            return []
        if alternative.values is None:
            return [alternative]
        self._effort.spend((len(alternative.values) + len(alternative.other_than)) // 4)
        forbidden = set(alternative.other_than)
        values = tuple(
            value for value in alternative.values if value not in forbidden and self._fits(alternative, value)
        )
        return [alternative._replace(values=values)] if values else []

    def _fits(self, alternative: Alternative, value: Scalar) -> bool:
        if isinstance(value, str):
            return (
                alternative.fewest <= len(value) <= alternative.most
                and all(self._prober.finds(pattern, value) for pattern in alternative.patterns)
                and not any(self._prober.finds(pattern, value) for pattern in alternative.absent_patterns)
            )
        if value is None or isinstance(value, bool):
            return True
        number = exact(value)
        return (
            _is_above(number, alternative.low)
            and _is_below(number, alternative.high)
            and (not alternative.is_integer or number.denominator == 1)
            and (alternative.step is None or number % alternative.step == 0)
        )

    def _is_empty(self, alternative: Alternative, levels: int = LEVELS_SEARCHED) -> bool:
        """Whether a required member or item is proved to have no value."""
        if levels == 0:
            return False
        needed = [self.member(alternative, name) for name in alternative.required]
        if alternative.kind == "array":
            needed += [alternative.item(index) for index in range(min(alternative.fewest, PLACES_TRIED))]
        for parts in needed:
            if NOTHING in parts:
                return True
        for parts in needed:
            # One subschema alone is seldom empty, and one that is under way cannot be asked yet.
            if len(parts) <= 1 or parts in self._under_way or len(self._under_way) > LEVELS_SEARCHED:
                continue
            if all(self._is_empty(inner, levels - 1) for inner in self.expand(parts)):
                return True
        return False

    def _settled(self, alternative: Alternative) -> list[Alternative]:
        """Returns the alternative without the values of the subschemas that it excludes."""
        if not alternative.excluded:
            return [alternative]
        plain = alternative._replace(excluded=())
        alternatives = [] if self._is_empty(plain) else [plain]
        for part in alternative.excluded:
            alternatives = self._outside(alternatives, part)
        return alternatives

    def _outside(self, alternatives: list[Alternative], part: Subschema) -> list[Alternative]:
        """Returns what is left of the alternatives where the subschema does not hold."""
        self._descend(part)
        left = []
        for alternative in alternatives:
            if alternative.unwritable or all(map(self._is_empty, self._within([alternative], part))):
                left.append(alternative)
                continue
            broken = []
            for keyword, value in part.conditions:
                broken += self._breaking(alternative, keyword, value, part.where)
            if alternative in broken:
                left.append(alternative)
            else:
                left += [each for each in broken if not self._is_empty(each)]
        self._depth -= 1
        return _thinned(left, part.where)

    def _breaking(self, alternative: Alternative, keyword: str, value: Any, where: str) -> list[Alternative]:
        """Returns what is left of an alternative where one condition does not hold."""
        self._effort.spend()
        if KIND_OF.get(keyword, alternative.kind) != alternative.kind:
            return []
        place = f"the opposite of {keyword} at {where}"
        unwritable = alternative._replace(unwritable=place)
        if keyword in OPPOSITE_BOUND:
            return self._checked(_tightened(alternative, OPPOSITE_BOUND[keyword], value))
        match keyword:
            case "allOf":
                return [left for part in value for left in self._outside([alternative], part)]
            case "anyOf":
                alternatives = [alternative]
                for part in value:
                    alternatives = self._outside(alternatives, part)
                return alternatives
            case "oneOf":
                alternatives = self._breaking(alternative, "anyOf", value, where)
                for index, part in enumerate(value):
                    with_another = [("allOf", [part]), ("anyOf", value[index + 1 :])]
                    alternatives += self._keeping_all(alternative, with_another, where)
                return alternatives
            case "not":
                return self._keeping_all(alternative, value.conditions, where)
            case "type":
                if alternative.kind in value:
                    return []
                if alternative.kind == "number" and "integer" in value:
                    return _not_multiples(alternative, Fraction(1), unwritable)
                return [alternative]
            case "multipleOf":
                return _not_multiples(alternative, value, unwritable)
            case "enum":
                other_than = (*alternative.other_than, *self._among(alternative, value))
                return self._checked(alternative._replace(other_than=other_than))
            case "minLength" | "minItems" | "minProperties":
                return self._checked(alternative._replace(most=min(alternative.most, value - 1)))
            case "maxLength" | "maxItems" | "maxProperties":
                return self._checked(alternative._replace(fewest=max(alternative.fewest, value + 1)))
            case "pattern":
                return self._checked(alternative._replace(absent_patterns=(*alternative.absent_patterns, value)))
            case "format":
                return [*self._breaking(alternative, "pattern", FORMATS[value].outline, where), unwritable]
            case "required":
                return [_with_member(alternative, name, NOTHING) for name in value if name not in alternative.required]
            case "members":
                return self._breaking_members(alternative, value, where)
            case "items":
                return self._breaking_items(alternative, value, place)
            case "contains":
                part, count = value
                without = _tightened(alternative, "items", ItemRule((), part.negated))
                return [without] if count == 1 else [without, unwritable]
        return [unwritable]

    def _keeping_all(
        self, alternative: Alternative, conditions: list[tuple[str, Any]], where: str
    ) -> list[Alternative]:
        kept = self._within([alternative], Subschema(where, conditions))
        return [result for each in kept for result in self._settled(each)]

    def _breaking_members(self, alternative: Alternative, rule: MemberRule, where: str) -> list[Alternative]:
        alternatives = []
        for name in dict.fromkeys([*alternative.names(), *rule.properties]):
            held = self.member(alternative, name)
            for part in conjunction(self._ruled(rule, name)):
                if part not in held:
                    present = _tightened(alternative, "required", (name,))
                    alternatives.append(present if part is NOTHING else _with_member(present, name, part.negated))
        if conjunction([rule.additional, *rule.patterns.values()]):
            alternatives.append(alternative._replace(unwritable=f"the opposite of additionalProperties at {where}"))
        return alternatives

    def _breaking_items(self, array: Alternative, rule: ItemRule, place: str) -> list[Alternative]:
        alternatives = []
        for index, part in enumerate(rule.prefix):
            self._effort.spend(index)
            placed = _tightened(array, "items", ItemRule((ANYTHING,) * index + (part.negated,), ANYTHING))
            alternatives += self._checked(_tightened(placed, "minItems", index + 1))
        if rule.rest.conditions:
            alternatives += self._containing(array, rule.rest.negated, 1, len(rule.prefix), place)
        return alternatives


def _tightened(alternative: Alternative, keyword: str, value: Any) -> Alternative:
    """Returns the alternative with one more plain condition on its own type."""
    match keyword:
        case "minLength" | "minItems" | "minProperties":
            return alternative._replace(fewest=max(alternative.fewest, value))
        case "maxLength" | "maxItems" | "maxProperties":
            return alternative._replace(most=min(alternative.most, value))
        case "minimum" | "exclusiveMinimum" if _is_above(value, alternative.low):
            return alternative._replace(low=Bound(value, keyword == "exclusiveMinimum"))
        case "maximum" | "exclusiveMaximum" if _is_below(value, alternative.high):
            return alternative._replace(high=Bound(value, keyword == "exclusiveMaximum"))
        case "multipleOf":
            return alternative._replace(step=common_multiple(alternative.step or value, value))
        case "pattern":
            return alternative._replace(patterns=_joined(alternative.patterns, value))
        case "format":
            return alternative._replace(formats=_joined(alternative.formats, value))
        case "items":
            return alternative._replace(item_rules=_joined(alternative.item_rules, value))
        case "uniqueItems":
            return alternative._replace(unique_at=value)
        case "members":
            return alternative._replace(member_rules=_joined(alternative.member_rules, value))
        case "required":
            return alternative._replace(required=_joined(alternative.required, *value))
        case "propertyNames":
            return alternative._replace(name_rules=conjunction([*alternative.name_rules, value]))
    return alternative  # a bound that is looser than its own


def common_multiple(first: Fraction, second: Fraction) -> Fraction:
    return Fraction(math.lcm(first.numerator, second.numerator), math.gcd(first.denominator, second.denominator))


def _joined(known: tuple[Any, ...], *added: Any) -> tuple[Any, ...]:
    return tuple(dict.fromkeys((*known, *added)))


def _is_above(number: Fraction, low: Bound | None) -> bool:
    return low is None or number > low.value or (number == low.value and not low.is_exclusive)


def _is_below(number: Fraction, high: Bound | None) -> bool:
    return high is None or number < high.value or (number == high.value and not high.is_exclusive)


def _with_member(alternative: Alternative, name: str, part: Subschema) -> Alternative:
    return alternative._replace(member_conditions=_joined(alternative.member_conditions, (name, part)))


def _not_multiples(alternative: Alternative, step: Fraction, unwritable: Alternative) -> list[Alternative]:
    if alternative.values is None:
        return [] if alternative.is_integer and step == 1 else [unwritable]
    values = tuple(value for value in alternative.values if isinstance(value, int | float) and exact(value) % step)
    return [alternative._replace(values=values)] if values else []


def _thinned(alternatives: list[Alternative], where: str) -> list[Alternative]:
    """Returns few enough alternatives to go on with. One that is unwritable stands for all that are left out."""
    writable = [each for each in dict.fromkeys(alternatives) if not each.unwritable]
    left_out = [each for each in alternatives if each.unwritable] + writable[MOST_VIOLATIONS:]
    if not left_out:
        return writable
    cause = left_out[0].unwritable or f"the opposite of {where}"
    return [*writable[:MOST_VIOLATIONS], Alternative(left_out[0].kind, unwritable=cause)]
