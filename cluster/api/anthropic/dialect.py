"""Anthropic's shape of an error."""

import re
from typing import Literal

from pydantic import BaseModel

from shoal.cluster.api.http.dialect import HttpDialect
from shoal.engine.errors import InvalidRequest, ShoalError
from shoal.engine.parsing import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# As a gateway or a replica words it.
_TOO_LONG = re.compile(
    r"(?:messages: )?the prompt (?:is too long\. It )?has (?:over )?(\d+) tokens, and "
    r"this model's maximum context length is (\d+) tokens(, the output included)?"
)


class MessagesErrorDetail(BaseModel):
    type: str
    message: str
    details: Json | None = None


class MessagesError(BaseModel):
    type: Literal["error"]
    error: MessagesErrorDetail


def error_detail(error: ShoalError) -> Json:
    status, message = error.http_status, str(error)
    if isinstance(error, InvalidRequest) and (found := _TOO_LONG.fullmatch(message)):
        # Claude Code reads both numbers out of these words, to decide how much to summarize.
        count, most = found[1], int(found[2])
        most -= int(count) == most  # a reply needs one token
        message = f"prompt is too long: {count} tokens > {most} maximum"
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    detail: Json = {"type": kind, "message": message}
    if message.startswith("thread: not supported"):  # on this code, clients go on without one
        detail["details"] = {"error_code": "thread_unsupported_request"}
    return detail


ANTHROPIC = HttpDialect(
    lambda error: {"type": "error", "error": error_detail(error)},
    MessagesError,
    client_header="anthropic-version",
    id_header="request-id",
)
