"""What is known of one request, gathered for its log line and its metrics."""

import json
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime

from shoal.cluster.api.caller import ANYONE, Caller
from shoal.cluster.api.telemetry.fields import field_at_fault
from shoal.cluster.history import Stay
from shoal.engine.errors import InvalidRequest, ShoalError
from shoal.engine.options.model import Options

_REQUEST_ID = re.compile(r"[!-~]([ -~]{0,126}[!-~])?")  # safe in a header and in a log


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0  # of the completion's

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Asked:
    """What a call wants of a model."""

    task: str
    model: str | None  # the name that it gave, which is one that is served
    options: Options
    at: float = field(default_factory=time.monotonic)


@dataclass(slots=True)
class Record:
    protocol: str
    route: str  # one of a fixed few, since it labels metrics
    request_id: str = field(default_factory=lambda: secrets.token_hex(16))
    started: float = field(default_factory=time.monotonic)
    is_probe: bool = False  # machines poll it, so only a refusal or a fault is logged
    caller: Caller = ANYONE
    model: str | None = None  # by its first name, once the call has found it
    error: ShoalError | None = None
    usage: Usage = field(default_factory=Usage)
    finish_reasons: set[str] = field(default_factory=set)
    first_token_s: float | None = None
    seed: int | None = None
    moves: int = 0
    prompt: str | None = None
    shape: dict[str, object] = field(default_factory=dict)  # from `replay_fields`
    asked: Asked | None = None
    stays: Sequence[Stay] = ()
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    trace_id: str | None = None  # if it was traced

    @property
    def code(self) -> str:
        return "OK" if self.error is None else self.error.code

    def suggest_id(self, request_id: str | None) -> bool:
        """Take the client's id, if it is fit to echo."""
        if request_id is None or not _REQUEST_ID.fullmatch(request_id):
            return False
        self.request_id = request_id
        return True

    def require_id(self, request_id: str | None) -> None:
        if request_id and not self.suggest_id(request_id):
            raise InvalidRequest("request_id: use up to 128 printable ASCII characters")

    def log_line(self, owner: str, duration_s: float, *, with_user_text: bool) -> str:
        # Why a request was invalid may quote it.
        quotes_user = isinstance(self.error, InvalidRequest)
        fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": self.request_id,
            "trace_id": self.trace_id,
            "gateway": owner,
            "protocol": self.protocol,
            "route": self.route,
            "model": self.model,
            "tenant": self.caller.tenant,
            "code": self.code,
            "field": field_at_fault(str(self.error)) if quotes_user else None,
            "error": self.error
            and (None if quotes_user and not with_user_text else str(self.error)),
            "duration_s": round(duration_s, 4),
            "first_token_s": self.first_token_s and round(self.first_token_s, 4),
            **(asdict(self.usage) if self.usage.prompt_tokens else {}),
            "finish_reason": ",".join(sorted(self.finish_reasons)) or None,
            "seed": self.seed,
            "moves": self.moves or None,
            "prompt": self.prompt,
            **(self.shape if self.usage.prompt_tokens else {}),
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})


TRACKED: ContextVar[Record | None] = ContextVar("tracked", default=None)  # this task's request


def note_model(name: str) -> None:
    if (record := TRACKED.get()) is not None:
        record.model = name
