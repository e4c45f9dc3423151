"""A schema as a flag or a preset gives it. Only these may name a file: a record, a request or a keyword never does."""

import json
from argparse import ArgumentTypeError
from pathlib import Path

from jspec.text.textfile import read_text

MAX_BYTES = 4 << 20


def schema_or_file(text: str) -> str:
    """Returns the schema's JSON. That of a file is without its indentation, which would count towards the limit."""
    if text.lstrip().startswith("{") or text.strip() in ("true", "false"):
        return text
    try:
        if not Path(text).expanduser().exists():
            raise ValueError(f"{text[:80]!r} is neither a JSON object nor a file")
        schema = json.loads(read_text(text, limit=MAX_BYTES, way_out="save it as UTF-8"))
        return json.dumps(schema, ensure_ascii=False)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ArgumentTypeError(f"{text} is not JSON ({error})") from None
    except (OSError, ValueError) as error:
        raise ArgumentTypeError(str(error)) from None
