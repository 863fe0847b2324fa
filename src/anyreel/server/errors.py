"""Refusals, in the shape that OpenAI's clients read."""

from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse

from anyreel.errors import AnyreelError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The official client would repeat every 409 and 5xx. Only these can go differently the next time.
_WORTH_RETRYING = (429, 503)
_RETRY_AFTER_SECONDS = 5
_LONGEST_MESSAGE = 2000  # A message may quote the request.


class ApiError(AnyreelError):
    """`code` is for programs, `param` names the field at fault."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, dict(headers or {})

    def response(self) -> JSONResponse:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        error = {"message": str(self)[:_LONGEST_MESSAGE], "type": kind, "param": self.param, "code": self.code}
        if self.status in _WORTH_RETRYING:
            advice = {"x-should-retry": "true", "retry-after": str(_RETRY_AFTER_SECONDS)}
        else:
            advice = {"x-should-retry": "false"}
        return JSONResponse({"error": error}, self.status, advice | self.headers)


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_value", message, param)


def invalid_field(location: Sequence[Any], reason: str) -> ApiError:
    """One of pydantic's complaints."""
    name = str(location[0])
    return invalid(name, f"Invalid {name}: {reason.removeprefix('Value error, ').replace('Input', 'it', 1)}.")


def no_such_job() -> ApiError:
    return ApiError(404, "not_found", "There is no such job. It may have been deleted, or have expired.")
