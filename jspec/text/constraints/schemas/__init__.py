"""A JSON Schema, made ready for llguidance.

llguidance has no `not`, `if`, `dependencies` or overlapping `oneOf`, and lets a few invalid texts through. So it is
given only plain types under `anyOf`, in three steps:

1. `subschemas` reads any draft into one spelling, and resolves references.
2. `alternatives` multiplies out the logic, and loses no valid value.
3. `rewriting` writes each alternative in llguidance's keywords. It may leave out valid values, and never adds one.
"""

import json
from collections.abc import Mapping
from typing import Any

from jspec.text.constraints.schemas.effort import MOST_CHARACTERS, Effort
from jspec.text.constraints.schemas.probing import grammar_error
from jspec.text.constraints.schemas.rewriting import Rewriter
from jspec.text.constraints.schemas.subschemas import SchemaReader

__all__ = ["prepared"]

WRAPPER_KEYS = {"name", "description", "strict", "schema"}


def prepared(schema: Mapping[str, Any] | bool | str) -> dict[str, Any]:
    """Returns the schema for llguidance's `%json`, or raises a ValueError that names what is refused."""
    effort = Effort()
    document = _unwrapped(_parsed(schema))
    root = SchemaReader(effort).read(document)
    # pydantic's schemas and tools' parameters name no draft, and mean what they list and no more.
    names_a_draft = isinstance(document, dict) and "$schema" in document
    rewritten = Rewriter(effort, lists_are_whole=not names_a_draft).rewrite(root)
    if error := grammar_error(rewritten):
        raise ValueError(f"the schema cannot be compiled ({error}): simplify it")
    return rewritten


def _parsed(schema: Mapping[str, Any] | bool | str) -> Any:
    """Returns a copy of the schema that holds only JSON's values."""
    try:
        if isinstance(schema, Mapping):
            schema = dict(schema)
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        if len(text) <= MOST_CHARACTERS:
            document = json.loads(text.removeprefix("\ufeff"))
            # Python's parser lets through NaN, 1e999 and half of a surrogate pair.
            json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
            return document
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"it is not a valid schema, since it is not JSON ({error})") from None
    raise ValueError(f"the schema has {len(text):,} characters, over the limit of {MOST_CHARACTERS:,}: shorten it")


def _unwrapped(document: Any) -> Any:
    """Returns the schema inside OpenAI's `response_format` or its `json_schema`, or else the document itself."""
    if isinstance(document, dict) and document.get("type") == "json_schema" and "json_schema" in document:
        document = document["json_schema"]
    if isinstance(document, dict) and "schema" in document and document.keys() <= WRAPPER_KEYS:
        return document["schema"]
    return document
