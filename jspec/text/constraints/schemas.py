"""A JSON Schema, made ready for llguidance."""

import json
from collections.abc import Mapping
from typing import Any


def prepared(schema: Mapping[str, Any] | bool | str) -> dict[str, Any]:
    """Returns the schema for llguidance's `%json`, or raises a ValueError that names what is refused."""
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not a valid schema ({error})") from None
    if schema is True:
        schema = {}
    if not isinstance(schema, Mapping):
        raise ValueError(f"a schema must be a JSON object, not {schema!r:.40}")
    if "schema" in schema and schema.keys() <= {"name", "description", "strict", "schema"}:
        return prepared(schema["schema"])
    return {**schema, "x-guidance": {"whitespace_pattern": " ?"}}
