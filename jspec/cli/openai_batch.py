"""OpenAI's batch files: a request on each line of the input, and its response on that line of the output.

`jspec.protocol` is imported where it is used, since its types take time to build, and most runs have no batch.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jspec.result import Result
from jspec.text.prompt_files import Record

if TYPE_CHECKING:
    from jspec.interface.requests import Request
    from jspec.llm import LLM
    from jspec.protocol import ChatBody, CompletionBody

FIELDS = ("custom_id", "method", "url", "body")


def is_request(record: Record) -> bool:
    """A record that has a prompt of its own is none, whatever its other fields are called."""
    return record.error is not None and len(record.fields.keys() & FIELDS) >= len(FIELDS) - 1


def checked_requests(records: Iterable[Record]) -> Iterator[Record]:
    """Each with the error of its own line, if any. A `custom_id` that comes twice is the whole file's error."""
    seen: set[str] = set()
    for record in records:
        custom_id = record.fields.get("custom_id")
        if isinstance(custom_id, str):
            if custom_id in seen:
                raise ValueError(
                    f"{record.where}: an earlier request has the custom_id {custom_id!r}: give each its own"
                )
            seen.add(custom_id)
        if record.is_readable:
            fault = _fault(record.fields)
            record = record._replace(error=fault and f"{record.where}: {fault}")
        yield record


class BatchModel:
    """Answers a request as the server would."""

    def __init__(self, llm: "LLM", name: str) -> None:
        from jspec.protocol import ServedModel

        self._llm = llm
        self._model = ServedModel.of(llm, name)

    def requests(self, body: "ChatBody | CompletionBody") -> list["Request"]:
        from jspec.protocol import prompts_and_options

        return self._llm.requests(*prompts_and_options(body, self._model))

    def response(self, body: "ChatBody | CompletionBody", results: list[Result]) -> dict[str, Any]:
        from jspec.protocol import response_body

        return response_body(body, results, self._model)


def body_of(record: Record) -> "ChatBody | CompletionBody":
    from jspec.protocol import BODY_BY_URL, ProtocolError, parse_body

    body = parse_body(BODY_BY_URL[record.fields["url"]], record.fields["body"])
    if body.stream:
        raise ProtocolError("a batch cannot stream: leave out stream", "stream")
    return body


def output_line(record: Record, outcome: dict[str, Any] | ValueError, unique: str) -> dict[str, Any]:
    """`outcome` is a response's body, or an error. Clients look for that in two places, so both have it."""
    from jspec.protocol import error_body

    response: dict[str, Any] = {"status_code": 200, "request_id": f"req_{unique}", "body": outcome}
    error = None
    if isinstance(outcome, ValueError):
        response["status_code"] = getattr(outcome, "status", 400)
        response["body"] = error_body(outcome)
        details = response["body"]["error"]
        error = {"code": details["code"] or details["type"], "message": details["message"]}
    return {
        "id": f"batch_req_{unique}",
        "custom_id": record.fields.get("custom_id"),
        "response": response,
        "error": error,
    }


def was_cut_short(line: Mapping[str, Any]) -> bool:
    return any(choice["finish_reason"] == "length" for choice in line["response"]["body"]["choices"])


def _fault(fields: Mapping[str, Any]) -> str | None:
    from jspec.protocol import BODY_BY_URL

    if missing := [name for name in FIELDS if fields.get(name) is None]:
        return f"the request has no {missing[0]}: each in a batch needs {', '.join(FIELDS)}"
    if not isinstance(fields["custom_id"], str):
        return f"custom_id={fields['custom_id']!r} must be a string"
    if fields["method"] != "POST":
        return f"method={fields['method']!r} must be 'POST'"
    if not isinstance(fields["url"], str) or fields["url"] not in BODY_BY_URL:
        return f"url={fields['url']!r} is not supported: use {' or '.join(BODY_BY_URL)}"
    return None
