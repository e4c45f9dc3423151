"""OpenAI's error object."""

from typing import Any

LONGEST_MESSAGE = 1000  # characters. A message may quote what the caller sent
TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ProtocolError(ValueError):
    """A request that gets an error for its reply. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


def error_body(error: ValueError) -> dict[str, Any]:
    """The reply to a failed request. A plain ValueError is the caller's mistake."""
    if not isinstance(error, ProtocolError):
        error = ProtocolError(str(error))
    kind = TYPE_BY_STATUS.get(error.status, "invalid_request_error")
    if error.status >= 500:
        kind = "server_error"
    return {"error": {"message": _shortened(str(error)), "type": kind, "param": error.param, "code": error.code}}


def _shortened(message: str) -> str:
    """Keeps both ends, since the way out comes last."""
    if len(message) <= LONGEST_MESSAGE:
        return message
    half = LONGEST_MESSAGE // 2
    return f"{message[:half]} ... {message[-half:]}"
