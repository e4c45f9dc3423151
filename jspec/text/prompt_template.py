"""`--template`: text with places for a record's fields.

`str.format` cannot stand in. It takes the braces of a JSON example for a field, and a dot in a name for an attribute.
"""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jspec.runtime.validation import did_you_mean
from jspec.text.textfile import read_text

MAX_BYTES = 16 << 20
# A name has a letter or a digit. What is in quotes, or spans lines, is an example of JSON or of code.
FIELD = re.compile(r"""\{(?![ \t]*')(?=[^{}"\n\w]*\w)([^{}"\n]*)\}""")
BRACE = re.compile(r"[{}]")


class Field(NamedTuple):
    name: str


class PromptTemplate:
    """`{name}` is a field. `{{` and the `}}` that closes it are single braces, and any other brace is itself."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._parts = list(_parts(source))
        self.names = tuple(dict.fromkeys(part.name for part in self._parts if isinstance(part, Field)))

    @classmethod
    def from_flag(cls, value: str) -> "PromptTemplate":
        """`value` is the name of a file, or else the template itself."""
        is_file = os.path.isfile(os.path.expanduser(value))  # unlike Path's, it takes a text of any length
        source = value
        if is_file:
            # The last line's end is the editor's, and would change what a model continues.
            source = read_text(value, limit=MAX_BYTES, way_out="save it as UTF-8").removesuffix("\n")
        template = cls(source)
        if not template.names:
            cause = "names no field" if is_file else "is no file, and names no field"
            raise ValueError(f"--template {value[:60]!r} {cause}: write each in single braces, as in {{question}}")
        return template

    def fill(self, fields: Mapping[str, Any], where: str) -> str:
        """`where` is the record's place, for errors."""
        texts = {name: _text_of(name, fields, where) for name in self.names}
        return "".join(texts[part.name] if isinstance(part, Field) else part for part in self._parts)

    def empty_fields(self, fields: Mapping[str, Any]) -> list[str]:
        """Those of its names that are blank in a record. A table has no other way to say that a value is missing."""
        return [name for name in self.names if not _text_of(name, fields, "").strip()]

    def uses(self, field_name: str) -> bool:
        return field_name.strip().lower() in map(str.lower, self.names)


def _parts(source: str) -> Iterator[str | Field]:
    opened: list[str] = []  # as each brace that is still open was written
    position = 0
    while brace := BRACE.search(source, position):
        start = brace.start()
        yield source[position:start]
        if field := FIELD.match(source, start):
            yield Field(field[1].strip())
            position = field.end()
            continue
        written = brace[0]
        if written == "{":
            if source.startswith("{{", start):
                written = "{{"
            opened.append(written)
        elif opened and opened.pop() == "{{" and source.startswith("}}", start):
            written = "}}"
        yield brace[0]
        position = start + len(written)
    yield source[position:]


def _key_for(name: str, fields: Mapping[str, Any]) -> str | None:
    """The field of that name, or else the only one that differs from it in case alone."""
    if name in fields:
        return name
    keys = [key for key in fields if key.strip().lower() == name.lower()]
    return keys[0] if len(keys) == 1 else None


def _text_of(name: str, fields: Mapping[str, Any], where: str) -> str:
    key = _key_for(name, fields)
    if key is None:
        way_out = did_you_mean(name, list(fields)) if fields else "it is empty"
        raise ValueError(
            f"{where}: the record has no field {name!r} for --template ({way_out}). "
            f"If the braces are meant as text, double them: {{{{{name}}}}}"
        )
    value = fields[key]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(
            f"{where}: the field {name!r} is null, and --template needs it: fill it in, or drop the record"
        )
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)
