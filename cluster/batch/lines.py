"""One line of a batch's input: a request, or the reason why it is none."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from shoal.cluster.api.http.routes import ROUTES

FIELDS = ("custom_id", "method", "url", "body")
# Those that work on a body for any caller. An operator's routes are never among them.
URLS = [route.path for route in ROUTES if route.body and route.access == "inference"]
_STREAMING = ("stream", "stream_options")  # a result holds the whole reply


@dataclass(frozen=True, slots=True)
class BatchLine:
    number: int
    custom_id: str | int | None
    url: str = ""
    body: str = ""  # JSON, in ASCII
    fault: str = ""

    @property
    def key(self) -> str:
        """Names what is asked. A request keeps it wherever it stands and however it is saved."""
        asked = [self.number, self.fault] if self.fault else [self.url, self.body]
        return digest(json.dumps([self.custom_id, *asked]), 12)


def digest(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=size).hexdigest()


def read_line(number: int, record: Any) -> BatchLine:
    """`record` is one of `json_records`."""
    if not isinstance(record, dict):
        expected = f"expected an object with {', '.join(FIELDS)}"
        return BatchLine(
            number, None, fault=str(record) if isinstance(record, ValueError) else expected
        )
    custom_id = record.get("custom_id")
    if type(custom_id) not in (str, int) or custom_id == "":
        return BatchLine(number, None, fault="custom_id: each line needs a string of its own")
    try:
        return BatchLine(number, custom_id, _read_url(record), _read_body(record.get("body")))
    except ValueError as error:
        return BatchLine(number, custom_id, fault=str(error))


def _read_url(record: dict[str, Any]) -> str:
    if str(record.get("method") or "POST").strip().upper() != "POST":
        raise ValueError("method: a batch takes only POST")
    given = record.get("url")
    path = "/" + str(given).strip().strip("/")
    for url in (path, f"/v1{path}"):  # Azure's files leave the version out
        if url in URLS:
            return url
    raise ValueError(f"url: a batch takes {', '.join(URLS)}; not {given!r:.128}")


def _read_body(body: Any) -> str:
    if not isinstance(body, dict):
        raise ValueError("body: each line needs the request's JSON object")
    try:
        return json.dumps({name: body[name] for name in body if name not in _STREAMING})
    except RecursionError:
        raise ValueError("body: it is nested too deeply") from None
