"""Writes a schema's alternatives in the keywords that llguidance keeps to, with a definition for each conjunction."""

import collections
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from jspec.text.constraints.schemas import ecma, scalars
from jspec.text.constraints.schemas.alternatives import EVERYTHING, Alternative, Conjunction, Expander, conjunction
from jspec.text.constraints.schemas.effort import MOST_ALTERNATIVES, MOST_DEPTH, MOST_ITEMS, MOST_PROPERTIES, Effort
from jspec.text.constraints.schemas.probing import Prober
from jspec.text.constraints.schemas.scalars import Unwritable
from jspec.text.constraints.schemas.subschemas import Subschema, exact

Schema = dict[str, Any]

# At most one space, and only where json.dumps puts one, so that no answer can run on in white space.
SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
ESCAPES_WITHOUT_UNICODE = 'nrbtf\\"'
CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")  # those with no short escape
DEFINITIONS = "#/$defs/"


class Rewriter:
    """Rewrites one schema.

    A conjunction counts as empty until a finite value of it is found, and those that use it are then written again.
    So no answer can enter a member that it could never finish.

    With `lists_are_whole`, an object that lists properties or an array that lists items gets no others, unless
    `additionalProperties` or `items` invites them.
    """

    def __init__(self, effort: Effort, lists_are_whole: bool) -> None:
        self._lists_are_whole = lists_are_whole
        self._effort = effort
        self._prober = Prober(effort)
        self._expander = Expander(effort, self._prober)
        self._numbers: dict[Conjunction, int] = {}
        self._definitions: dict[int, Schema] = {}
        self._users: dict[Conjunction, dict[Conjunction, None]] = collections.defaultdict(dict)
        self._queue: dict[Conjunction, None] = {}
        self._current: Conjunction = ()
        self._causes: dict[Conjunction, str] = {}  # why alternatives were left out
        self._has_ambiguous_keys = False
        self._needs_unicode_escapes = False

    def rewrite(self, root: Subschema) -> Schema:
        parts = conjunction([root])
        self._numbers[parts] = 0
        self._queue[parts] = None
        while self._queue:
            self._current = next(iter(self._queue))
            del self._queue[self._current]
            self._define(self._current)
        if 0 not in self._definitions:
            raise ValueError(self._why_empty())
        definitions: dict[str, Schema] = {}
        self._gather(self._definitions[0], definitions, 0)
        options = {**SPACING, "json_allow_general_unicode_escapes": True}
        if self._has_ambiguous_keys:
            if self._needs_unicode_escapes:
                raise ValueError("a constant with a control character, beside additionalProperties, is not implemented")
            # llguidance compares keys as they are spelled, so "\u0061" would pass as a key other than "a".
            options = {**SPACING, "json_allowed_escapes": ESCAPES_WITHOUT_UNICODE}
        return {**self._definitions[0], "$defs": definitions, "x-guidance": options}

    def _why_empty(self) -> str:
        for parts, cause in self._causes.items():
            if self._numbers[parts] not in self._definitions:
                return f"{cause} is not implemented: leave it out, and check it afterwards"
        empty = [parts for parts, number in self._numbers.items() if number not in self._definitions]
        return (
            f"no finite value keeps to the schema at {_where(empty[-1])}: look for keywords that contradict each other"
        )

    def _gather(self, schema: Any, definitions: dict[str, Schema], depth: int) -> None:
        """Collects the definitions that a schema reaches."""
        if depth > MOST_DEPTH:
            raise ValueError(
                f"the schema is nested over {MOST_DEPTH} deep, once its references are followed: flatten it"
            )
        for name in _references(schema):
            if name not in definitions:
                definitions[name] = self._definitions[int(name)]
                self._gather(definitions[name], definitions, depth + 1)

    def _define(self, parts: Conjunction) -> None:
        alternatives = self._expander.expand(parts)
        schema: Schema = {}
        if not set(EVERYTHING) <= set(alternatives):
            # `{"properties": ...}` allows any number too, but its author wants an object.
            meant = [each for each in alternatives if each.is_named or not each.is_incidental]
            options = self._options(meant or alternatives)
            if not options:
                return
            schema = options[0] if len(options) == 1 else {"anyOf": options}
        if self._numbers[parts] not in self._definitions:
            self._queue.update(self._users[parts])
        self._definitions[self._numbers[parts]] = schema

    def _options(self, alternatives: list[Alternative]) -> list[Schema]:
        options = []
        values = []
        for alternative in alternatives:
            self._effort.spend()
            if alternative.unwritable:
                self._causes[self._current] = alternative.unwritable
                continue
            try:
                if alternative.values is None:
                    options += self._typed(alternative)
                else:
                    values += scalars.constants(alternative, self._prober)
            except Unwritable as cause:
                self._causes[self._current] = f"{cause} at {_where(self._current)}"
            except ValueError as error:
                raise ValueError(f"at {_where(self._current)}, {error}") from None
        # llguidance joins these into one automaton, which tracks all their remainders at once.
        steps = [exact(option["multipleOf"]).numerator for option in options if "multipleOf" in option]
        if math.lcm(*steps) > scalars.MOST_REMAINDERS:
            raise ValueError(
                f"the values of multipleOf at {_where(self._current)} have too few common factors: use one"
            )
        if values:
            self._needs_unicode_escapes |= any(isinstance(value, str) and CONTROL.search(value) for value in values)
            options.append({"enum": values})
        return options

    def _typed(self, alternative: Alternative) -> list[Schema]:
        if alternative.kind == "object":
            return self._objects(alternative)
        if alternative.kind == "array":
            return self._arrays(alternative)
        if alternative.kind == "string":
            return scalars.strings(alternative, self._prober)
        return scalars.numbers(alternative, self._prober)

    def _reference(self, parts: Conjunction) -> Schema | bool:
        """Returns the schema of a member or an item, which is False while no value of it is known."""
        self._effort.spend()
        if not parts:
            return True
        if parts not in self._numbers:
            self._numbers[parts] = len(self._numbers)
            self._queue[parts] = None
        self._users[parts][self._current] = None
        number = self._numbers[parts]
        return {"$ref": f"{DEFINITIONS}{number}"} if number in self._definitions else False

    def _arrays(self, array: Alternative) -> list[Schema]:
        length = max((len(rule.prefix) for rule in array.item_rules), default=0)
        if max(array.fewest, length) > MOST_ITEMS:
            raise ValueError(f"minItems or prefixItems is over the limit of {MOST_ITEMS:,}")
        most = array.most
        if self._lists_are_whole and not array.item(length) and any(rule.is_tuple for rule in array.item_rules):
            most = min(most, max(length, array.fewest))
        if array.unique_at and most > 1:
            return self._unique_arrays(array, length)
        items = [self._reference(array.item(index)) for index in range(length + 1)]
        if False in items:
            most = min(most, items.index(False))
        if array.fewest > most:
            return []
        schema: Schema = {"type": "array", "prefixItems": items[:-1], "items": items[-1], "minItems": array.fewest}
        if most < math.inf:
            schema["maxItems"] = min(most, MOST_ITEMS)
            # llguidance spells out every place.
            self._effort.spend(schema["maxItems"] // 4)
        self._effort.spend(array.fewest // 4)
        return [schema]

    def _unique_arrays(self, array: Alternative, prefix_length: int) -> list[Schema]:
        """Lists every array of different constants: in any order if they are few, or else in the order given."""
        alternatives = self._expander.expand(array.item(0))
        if not prefix_length and all(each.values is not None and not each.unwritable for each in alternatives):
            by_kind = {
                (each.kind, value): value for each in alternatives for value in scalars.constants(each, self._prober)
            }
            values = list(by_kind.values())
            lengths = range(array.fewest, int(min(array.most, len(values))) + 1)
            for arrange in (itertools.permutations, itertools.combinations):
                every = (list(items) for length in lengths for items in arrange(values, length))
                arrays = list(itertools.islice(every, MOST_ALTERNATIVES + 1))
                self._effort.spend(sum(map(len, arrays)))
                if len(arrays) <= MOST_ALTERNATIVES:
                    return [{"enum": arrays}] if arrays else []
        raise ValueError(
            "uniqueItems is implemented only for a short enum: leave it out, and remove repeats afterwards"
        )

    def _objects(self, alternative: Alternative) -> list[Schema]:
        names = alternative.names()
        key_pattern = None
        takes_other_keys = not self._lists_are_whole or _invites_other_keys(alternative)
        if alternative.name_rules:
            allowed, key_pattern = self._allowed_keys(alternative)
            if takes_other_keys:
                names = list(dict.fromkeys([*names, *allowed]))
            takes_other_keys = takes_other_keys and key_pattern is not None
        if len(names) > MOST_PROPERTIES:
            raise ValueError(f"an object has {len(names):,} properties, over the limit of {MOST_PROPERTIES}")
        properties: dict[str, Schema | bool] = {}
        for name in names:
            properties[name] = False
            if self._is_allowed_key(alternative, name):
                properties[name] = self._reference(self._expander.member(alternative, name))
        others = self._other_members(alternative, names, takes_other_keys, key_pattern)
        if any(properties[name] is False for name in alternative.required):
            return []
        schema = {"type": "object", "properties": properties, "required": list(alternative.required), **others}
        return self._counted(schema, alternative.fewest, alternative.most)

    def _is_allowed_key(self, alternative: Alternative, name: str) -> bool:
        if not alternative.name_rules:
            return True
        spelling = Subschema(_where(self._current), [("enum", (name,))])
        left = self._expander.expand((spelling, *alternative.name_rules))
        return any(not each.unwritable and scalars.constants(each, self._prober) for each in left)

    def _allowed_keys(self, alternative: Alternative) -> tuple[list[str], str | None]:
        """Returns the keys that `propertyNames` lists, and a pattern for the others that it allows."""
        listed: list[str] = []
        patterns = []
        for each in self._expander.expand(alternative.name_rules):
            if each.kind != "string" or each.unwritable:
                continue
            if each.values is not None:
                listed += map(str, each.values)
            else:
                patterns.append(scalars.as_pattern(each))
        return listed, "|".join(f"(?:{pattern})" for pattern in patterns) if patterns else None

    def _other_members(
        self, alternative: Alternative, names: list[str], takes_other_keys: bool, key_pattern: str | None
    ) -> Schema:
        """Returns `patternProperties` and `additionalProperties`."""
        rules = alternative.member_rules
        patterns = list(dict.fromkeys(pattern for rule in rules for pattern in rule.patterns))
        if patterns and alternative.name_rules:
            raise ValueError("propertyNames beside patternProperties is not implemented: put it into their patterns")
        # Where no key could follow a comma, llguidance would still allow the comma.
        patterns = [pattern for pattern in patterns if self._finds_another_key(pattern, names)]
        if key_pattern is not None and not self._finds_another_key(key_pattern, names):
            takes_other_keys = False
        by_pattern: Schema = {}
        for pattern in patterns:
            # llguidance takes only patterns that share no key, so one that overlaps an earlier one is left out.
            if any(self._may_share_a_key(pattern, earlier) for earlier in by_pattern):
                takes_other_keys = False
                continue
            parts: list[Subschema | None] = []
            for rule in rules:
                parts += [part for other, part in rule.patterns.items() if self._may_share_a_key(pattern, other)]
                if pattern not in rule.patterns:
                    parts.append(rule.additional)
            by_pattern[pattern] = self._reference(conjunction(parts))
        if by_pattern and not any(by_pattern.values()):
            takes_other_keys = takes_other_keys and self._leaves_a_key(patterns, names)
        additional = takes_other_keys and self._reference(conjunction(rule.additional for rule in rules))
        if additional is True and key_pattern is None and names and not patterns:
            key_pattern = f"^{ecma.ANY_CHARACTER}*$"  # a key that matches a pattern has no \u spelling
        if additional is not False and key_pattern is not None:
            by_pattern[key_pattern] = additional
            additional = False
        if additional is not False and (names or patterns):
            self._has_ambiguous_keys = True
        if by_pattern and not all(name.isprintable() for name in names):
            self._has_ambiguous_keys = True
        return {"patternProperties": by_pattern, "additionalProperties": additional}

    def _finds_another_key(self, pattern: str, names: list[str]) -> bool:
        found = [name for name in names if self._prober.finds(pattern, name)]
        if not found:
            return not self._prober.is_empty({"type": "string", "pattern": pattern})
        self._effort.spend(sum(len(name) ** 2 for name in found) // 100)
        return self._may_share_a_key(pattern, ecma.none_of(found))

    def _leaves_a_key(self, patterns: list[str], names: list[str]) -> bool:
        """Whether some key is seen to be neither listed nor found by a pattern."""
        keys = [key for key in ("other", "key", "X", "0", "_", "") if key not in names]
        return any(not any(self._prober.finds(pattern, key) for pattern in patterns) for key in keys)

    def _may_share_a_key(self, first: str, second: str) -> bool:
        return first == second or self._prober.may_overlap({"pattern": first}, {"pattern": second})

    def _counted(self, schema: Schema, fewest: int, most: float) -> list[Schema]:
        """Returns objects that keep to `minProperties` and `maxProperties`.

        llguidance counts only where no listed property is optional. So the choice among those is spelled out.
        """
        required = schema["required"]
        needed = max(fewest - len(required), 0)
        room = most - len(required)
        optional = [name for name, member in schema["properties"].items() if member and name not in required]
        has_others = any([schema["additionalProperties"], *schema["patternProperties"].values()])
        if not needed and (room == math.inf or (room >= len(optional) and not has_others)):
            return [schema]
        objects = []
        # Other keys may repeat, so they are sure to add only one to the count.
        if has_others and needed <= 1:
            counts = {"minProperties": fewest} if most == math.inf else {"minProperties": fewest, "maxProperties": most}
            objects.append({**_choosing(schema, [], optional), **counts})
        if most < math.inf:
            schema = {**schema, "patternProperties": {}, "additionalProperties": False}
        for count, (present, absent) in enumerate(_choices(optional, needed, room)):
            self._effort.spend(len(schema["properties"]))
            if count >= MOST_ALTERNATIVES:
                raise ValueError("minProperties or maxProperties leaves too many choices: require more properties")
            objects.append(_choosing(schema, present, absent))
        if has_others and not objects:
            raise Unwritable("minProperties over 1 of keys that are not listed")
        return objects


def _choices(optional: list[str], needed: int, room: float) -> Iterator[tuple[list[str], list[str]]]:
    """Yields the names that must be present and absent, for each way to have from `needed` to `room` of them."""
    if needed > len(optional):
        return
    if room >= len(optional):
        for present in itertools.combinations(optional, needed):
            passed = optional[: optional.index(present[-1])] if present else []
            yield list(present), [name for name in passed if name not in present]
        return
    for count in range(needed, int(room) + 1):
        for present in itertools.combinations(optional, count):
            yield list(present), [name for name in optional if name not in present]


def _choosing(schema: Schema, present: list[str], absent: list[str]) -> Schema:
    properties = schema["properties"] | dict.fromkeys(absent, False)
    return {**schema, "properties": properties, "required": [*schema["required"], *present]}


def _invites_other_keys(alternative: Alternative) -> bool:
    """Whether an object has `additionalProperties`, or lists nothing."""
    rules = alternative.member_rules
    if any(rule.additional is not None for rule in rules):
        return True
    return not any(rule.properties or rule.patterns for rule in rules)


def _references(schema: Any) -> Iterator[str]:
    """Yields the names of the definitions that one rewritten schema uses directly."""
    if isinstance(schema, bool):
        return
    if "$ref" in schema:
        yield schema["$ref"].removeprefix(DEFINITIONS)
    members = [*schema.get("properties", {}).values(), *schema.get("patternProperties", {}).values()]
    members += [*schema.get("anyOf", ()), *schema.get("prefixItems", ())]
    for member in [*members, schema.get("items", True), schema.get("additionalProperties", True)]:
        yield from _references(member)


def _where(parts: Conjunction) -> str:
    return parts[0].where if parts else "#"
