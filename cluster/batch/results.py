"""One line of a batch's output. Its id names the request and the model, so a run can resume."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

from shoal.cluster.batch.lines import BatchLine, digest
from shoal.cluster.terminal import to_json

_ID = re.compile(r"batch_req_([0-9a-f]{24})([0-9a-f]{8})")
_OPENING = b'{"id": "batch_req_'


@dataclass(frozen=True, slots=True)
class HttpReply:
    status: int
    request_id: str | None
    body: Any  # None if it was not JSON
    retry_after_s: float = 0

    @classmethod
    def of(cls, status: int, headers: Any, data: bytes) -> "HttpReply":
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            body = None
        wait = headers.get("retry-after", "")
        return cls(
            status, headers.get("x-request-id"), body, float(wait) if wait.isdecimal() else 0
        )

    @property
    def error(self) -> dict[str, str]:
        """From any dialect's shape."""
        error = self.body.get("error") if isinstance(self.body, dict) else None
        fields = error if isinstance(error, dict) else {"message": error}
        return {
            "code": str(fields.get("code") or fields.get("type") or self.status),
            "message": str(fields.get("message") or f"HTTP {self.status}"),
        }


@dataclass(frozen=True, slots=True)
class SavedResult:
    key: str
    model_tag: str
    custom_id: Any
    failed: bool

    @classmethod
    def read(cls, data: bytes) -> "SavedResult | None":
        """None for anything that `result_of` did not make."""
        try:
            record = json.loads(data)
            match = _ID.fullmatch(record["id"])
            return match and cls(match[1], match[2], record["custom_id"], bool(record["error"]))
        except (ValueError, LookupError, TypeError, RecursionError):
            return None


def tag_of(model: str) -> str:
    return digest(os.path.normpath(model), 4)


def result_of(line: BatchLine, model_tag: str, reply: HttpReply | None) -> dict[str, Any]:
    """A line that was not sent has no reply. Every failure has an `error`."""
    response, error = None, None
    if reply is None:
        error = {"code": "invalid_line", "message": line.fault, "line": line.number}
    else:
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        if reply.status != 200:
            error = {**reply.error, "line": line.number}
    identity = {"id": f"batch_req_{line.key}{model_tag}", "custom_id": line.custom_id}
    return {**identity, "response": response, "error": error}


def encode_result(result: dict[str, Any]) -> bytes:
    return f"{to_json(result)}\n".encode()


def is_torn_result(data: bytes) -> bool:
    """Whether a write that was cut short could have left this. A power cut may add zeros."""
    return not data.endswith(b"\n") and _OPENING.startswith(data.rstrip(b"\0")[: len(_OPENING)])
