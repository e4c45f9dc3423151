"""From a request's JSON to its body, or to an error that names the field."""

import json
import math
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from jspec.protocol.errors import ProtocolError
from jspec.runtime.validation import MAX_NESTING

MOST_DIGITS = 100
TOO_LARGE = 10**MOST_DIGITS
TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"
TOO_MANY_DIGITS = f"has a number of over {MOST_DIGITS} digits"

Body = TypeVar("Body", bound=BaseModel)


def parse_json(text: bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ProtocolError(f"the body {TOO_DEEP}") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"the body is not valid JSON: {error}") from None
    except ValueError:  # Python's own limit on an integer's digits
        raise ProtocolError(f"the body {TOO_MANY_DIGITS}") from None


def parse_body(kind: type[Body], data: Any) -> Body:
    """Checks all that can be checked of one field without the model."""
    if not isinstance(data, dict):
        raise ProtocolError("the body must be a JSON object")
    for name, value in data.items():
        if fault := _fault_in([name, value], levels=MAX_NESTING):
            shown = name.encode(errors="backslashreplace").decode()
            raise ProtocolError(f"{shown} {fault}", shown)
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise _first_mistake(error) from None


def _fault_in(values: Any, levels: int) -> str | None:
    """What Python's parser lets through, though it is no JSON, or would overflow something later."""
    if levels < 0:
        return TOO_DEEP
    for value in values:
        if isinstance(value, int):
            if abs(value) >= TOO_LARGE:
                return TOO_MANY_DIGITS
        elif isinstance(value, float):
            if not math.isfinite(value):
                return "has a number that is not finite"
        elif isinstance(value, str):
            if not _is_unicode(value):
                return "is not valid Unicode: it has half of a surrogate pair"
        elif isinstance(value, list | dict):
            inner = [*value, *value.values()] if isinstance(value, dict) else value
            if fault := _fault_in(inner, levels - 1):
                return fault
    return None


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _first_mistake(error: ValidationError) -> ProtocolError:
    """A field with several types has an error for each. That of the type which the value has is the useful one."""
    mistakes = error.errors(include_url=False, include_input=False)
    field = mistakes[0]["loc"][:1]
    candidates = [mistake for mistake in mistakes if mistake["loc"][:1] == field]
    mistake = max(candidates, key=lambda candidate: (len(candidate["loc"]), not candidate["type"].endswith("_type")))

    param = ".".join(str(step) for step in mistake["loc"] if not _is_type_name(step))
    if mistake["type"] == "extra_forbidden":
        return ProtocolError(f"{param} is not supported: leave it out", param, code="unsupported_parameter")
    if mistake["type"] == "missing":
        return ProtocolError(f"{param} is missing", param, code="missing_required_parameter")
    return ProtocolError(f"{param}: {mistake['msg']}", param, code="invalid_value")


def _is_type_name(step: int | str) -> bool:
    """pydantic puts the member of a union into an error's path."""
    return isinstance(step, str) and ("[" in step or step in ("str", "constrained-str", "NamedToolChoice"))
