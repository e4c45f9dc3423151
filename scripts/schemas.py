"""Measures how many real JSON schemas are taken, and which of their instances can be written.

    python scripts/schemas.py FILE [--lines even|odd] [--verbose]

Each line of FILE is a case of JSONSchemaBench's MaskBench: {"name", "schema", "tests": [{"valid", "data"}]}.
The exit status is 1 if an invalid instance can be written.
"""

import argparse
import collections
import json
import sys
from pathlib import Path
from typing import Any

import llguidance

from jspec.text.constraints.schemas import prepared

BYTES = llguidance.LLTokenizer("byte")


def matcher_for(schema: dict[str, Any]) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(BYTES, f"start: %json {json.dumps(schema)}", log_level=0)


def can_write(matcher: llguidance.LLMatcher, text: str) -> bool:
    matcher = matcher.deep_copy()
    tokens = list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


class Reorderer:
    """Puts the keys of one instance in the order of a prepared schema."""

    def __init__(self, definitions: dict[str, Any]) -> None:
        self._definitions = definitions
        self._known: dict[tuple[int, str], Any] = {}

    def ordered(self, value: Any, schema: Any) -> Any:
        if not isinstance(value, dict | list) or isinstance(schema, bool):
            return value
        if "$ref" in schema:
            key = (id(value), schema["$ref"])
            if key not in self._known:
                self._known[key] = self.ordered(value, self._definitions[schema["$ref"].rpartition("/")[2]])
            return self._known[key]
        if "anyOf" in schema:
            return self._by_any(value, schema["anyOf"])
        if isinstance(value, list):
            items = schema.get("prefixItems", []) + [schema.get("items", True)] * len(value)
            return [self.ordered(item, inner) for item, inner in zip(value, items, strict=False)]
        listed = schema.get("properties", {})
        others = [*schema.get("patternProperties", {}).values(), schema.get("additionalProperties")]
        others = [option for option in others if isinstance(option, dict)]
        members = {name: self.ordered(value[name], inner) for name, inner in listed.items() if name in value}
        return members | {name: self._by_any(value[name], others) for name in value if name not in listed}

    def _by_any(self, value: Any, options: list[Any]) -> Any:
        orders = {json.dumps(self.ordered(value, option), ensure_ascii=False) for option in options}
        if len(orders) > 1:
            matcher = matcher_for({"anyOf": options, "$defs": self._definitions})
            orders = {text for text in orders if can_write(matcher, text)}
        return json.loads(min(orders)) if orders else value


def measure(case: dict[str, Any], counts: collections.Counter[str]) -> list[str]:
    """Adds one case to the counts, and returns a line for each of its failures."""
    counts["schemas"] += 1
    try:
        schema = prepared(case["schema"])
    except ValueError as error:
        return [f"refused: {error}"]
    counts["taken"] += 1
    matcher = matcher_for(schema)
    failures = []
    for test in case["tests"]:
        text = json.dumps(test["data"])
        as_given = can_write(matcher, text)
        in_order = as_given
        if not as_given:
            ordered = Reorderer(schema["$defs"]).ordered(test["data"], schema)
            in_order = can_write(matcher, json.dumps(ordered, ensure_ascii=False))
        if test["valid"]:
            counts.update({"valid": 1, "as given": int(as_given), "in order": int(in_order)})
            if not as_given:
                stop = matcher.validate_tokens(list(text.encode()))
                failures.append(f"{'out of order' if in_order else 'lost'}: {text[:stop][-50:]} >>> {text[stop:][:30]}")
        else:
            counts.update({"invalid": 1, "invalid written": int(in_order)})
            if in_order:
                failures.append(f"INVALID, yet written: {text[:200]}")
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--lines", choices=["all", "even", "odd"], default="all", help="counted from 1")
    parser.add_argument("--verbose", action="store_true", help="print each failure")
    arguments = parser.parse_args()
    chosen = {"all": slice(None), "even": slice(1, None, 2), "odd": slice(0, None, 2)}[arguments.lines]
    counts: collections.Counter[str] = collections.Counter()
    for line in arguments.file.read_bytes().splitlines()[chosen]:
        case = json.loads(line)
        for failure in measure(case, counts):
            if arguments.verbose:
                print(case.get("name", counts["schemas"]), failure)
    for label, part, whole in [
        ("Schemas taken", "taken", "schemas"),
        ("Valid instances that can be written, as json.dumps writes them", "as given", "valid"),
        ("The same, with keys in the schema's order and no \\u escapes", "in order", "valid"),
        ("Invalid instances that can be written, either way", "invalid written", "invalid"),
    ]:
        print(f"{label}: {counts[part]} of {counts[whole]} ({counts[part] / max(counts[whole], 1):.1%})")
    return int(counts["invalid written"] > 0)


if __name__ == "__main__":
    sys.exit(main())
