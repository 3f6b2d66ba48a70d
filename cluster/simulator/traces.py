"""Reads request traces: Shoal's own log, and Mooncake's or Azure's as JSON Lines or CSV."""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.cluster.json_lines import json_records
from shoal.cluster.simulator import request_log
from shoal.cluster.simulator.arrivals import UNITS, BadTime, Column, read_arrivals
from shoal.engine.errors import SetupError
from shoal.engine.text.files import read_data_lines

CHUNK_TOKENS = 512  # Mooncake gives one id for this many prompt tokens, and so does Shoal
_MOST_SEQUENCES = 2**16  # of one logged call

# Each field's names, as `_plain` spells them. A timestamp's name may end in its unit.
_UNIT_OF: dict[str, str | None] = {"timestamp": None, "timestamputc": None} | {
    f"timestamp{word}": key for key, unit in UNITS.items() for word in (key, unit.name)
}
_UNIT_OF |= {"timestampsec": "s", "timestamp\u00b5s": "us", "timestamp\u03bcs": "us"}
_ARRIVAL = tuple(_UNIT_OF)
_PROMPT = ("inputlength", "contexttokens")
_OUTPUT = ("outputlength", "generatedtokens")

_GROUPED = re.compile(r"\d{1,3}([,.' \xa0\u202f_]\d{3})+")
_COMMENT = re.compile(r"#(?!#{4,}$|N/A$|[A-Z/0]+[!?]$)")  # but not a spreadsheet's failed cell
_SPREAD_ID = re.compile(r"hashids\d+")  # some converters give each item of a list a column

_Row = tuple[int, dict[str, Any]]  # its line's number, and its fields
_Size = tuple[int, int, tuple[int, ...], str]  # a `TraceRequest`, less its arrival


@dataclass(frozen=True, slots=True)
class TraceRequest:
    arrival_s: float  # since the first request
    prompt_tokens: int
    output_tokens: int
    chunk_ids: tuple[int, ...] = ()  # prompts agree for as long as these do; empty shares nothing
    tenant: str = ""


def read_trace(
    path: Path,
    time_unit: str | None = None,
    note: Callable[[str], object] = lambda _: None,
    model_names: Collection[str] = (),  # of the model to replay, if a log has several
) -> list[TraceRequest]:
    """The requests in order of arrival. `note` is told how the file was read."""
    lines = read_data_lines(path)
    try:
        if request_log.is_request_log(lines):
            requests = _read_log(path, lines, note, model_names)
        else:
            requests = _read_table(path, lines, time_unit, note)
    except _BadLine as error:
        raise SetupError(f"{path}, line {error.number}: {error.cause}") from None
    return sorted(requests, key=lambda request: request.arrival_s)


def _read_table(
    path: Path, lines: Sequence[str], time_unit: str | None, note: Callable[[str], object]
) -> list[TraceRequest]:
    is_json = any(line.lstrip("[ \t").startswith("{") for line in lines[:50])
    try:
        rows = list(_json_rows(lines) if is_json else _csv_rows(lines))
        if not rows:
            raise SetupError(
                f"{path} holds no requests: expected JSON Lines or CSV with timestamp, "
                "input_length and output_length, or TIMESTAMP, ContextTokens and GeneratedTokens"
            )
        times, sizes = zip(*map(_parse, rows), strict=True)
        names = rows[0][1].keys()
        named_unit = next(_UNIT_OF[name] for name in _ARRIVAL if name in names)
        column = Column(times, is_json, is_mooncake=_PROMPT[0] in names)
        arrivals, reading = read_arrivals(column, time_unit or named_unit)
    except BadTime as error:
        raise _BadLine(rows[error.index][0], error) from None
    note(f"Timestamps: read as {reading}.")
    return [TraceRequest(round(at, 6), *size) for at, size in zip(arrivals, sizes, strict=True)]


def _read_log(
    path: Path, lines: Sequence[str], note: Callable[[str], object], model_names: Collection[str]
) -> list[TraceRequest]:
    logged = list(_json_rows(request_log.record_lines(lines)))
    if not (rows := [row for row in logged if request_log.ran(row[1])]):
        raise SetupError(f"{path} is a request log, but no call in it reached a model")
    models = Counter(str(fields.get("model")) for _, fields in rows)
    try:
        model = request_log.chosen_model(models, model_names)
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    rows = [row for row in rows if str(row[1].get("model")) == model]
    times, durations, calls = zip(*map(_parse_call, rows), strict=True)
    try:
        ends, _ = read_arrivals(Column(times, is_json=True, is_mooncake=False), None)
    except BadTime as error:
        raise _BadLine(rows[error.index][0], error) from None
    starts = [end - duration for end, duration in zip(ends, durations, strict=True)]
    note(
        f"Request log: {len(rows):,} of its {len(logged):,} calls are replayed. Any others were "
        "refused, or were not for this model."
    )
    first = min(starts)
    return [
        TraceRequest(round(start - first, 6), *size)
        for start, sizes in zip(starts, calls, strict=True)
        for size in sizes
    ]


@dataclass
class _BadLine(Exception):
    number: int
    cause: object


def _json_rows(lines: Sequence[str]) -> Iterator[_Row]:
    for number, record in json_records(lines):
        if not isinstance(record, dict):
            raise _BadLine(number, record if isinstance(record, ValueError) else "not an object")
        yield number, {_plain(key): value for key, value in record.items()}


def _csv_rows(lines: Sequence[str]) -> Iterator[_Row]:
    """The rows under the header, which may follow a title and may use any common delimiter."""
    header: list[str] = []
    delimiter = ","
    for number, line in enumerate(lines, 1):
        if not header:
            for delimiter in ",;\t|":
                names = [_plain(cell) for cell in line.split(delimiter)]
                # With two of the three it is the header, and each row will say what it lacks.
                if sum(bool(set(field) & set(names)) for field in (_ARRIVAL, _PROMPT, _OUTPUT)) > 1:
                    header = names
                    break
            if any(header.count(name) > 1 for name in (*_ARRIVAL, *_PROMPT, *_OUTPUT)):
                raise _BadLine(number, "a column appears twice")
            continue
        try:
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error as error:
            raise _BadLine(number, error) from None
        cells = [cell.strip() for cell in row]
        if not any(cells) or _COMMENT.match(cells[0]) or [*map(_plain, cells)] == header:
            continue
        if any(cells[len(header) :]):
            raise _BadLine(number, f"{len(cells)} cells under a header of {len(header)}")
        fields = dict(zip(header, cells, strict=False))
        if "hashids" not in fields:
            fields["hashids"] = " ".join(x for key, x in fields.items() if _SPREAD_ID.match(key))
        yield number, fields


def _parse(row: _Row) -> tuple[str, _Size]:
    """The timestamp, which only its whole column explains, and the rest of a `TraceRequest`."""
    number, fields = row
    try:
        time = str(_field(fields, _ARRIVAL, "timestamp")).strip()
        prompt = _count(_field(fields, _PROMPT, "ContextTokens or input_length"))
        output = _count(_field(fields, _OUTPUT, "GeneratedTokens or output_length"))
        # Every request has a prompt token and an output token, even if the trace rounds to none.
        sizes = max(prompt, 1), max(output, 1), _chunk_ids(fields.get("hashids"))
        tenant = fields.get("tenant")
        return time, (*sizes, "" if tenant is None else str(tenant).strip())
    except ValueError as error:
        raise _BadLine(number, error) from None


def _parse_call(row: _Row) -> tuple[str, float, list[_Size]]:
    """When a logged call ended, how long it took, and a request for each of its choices."""
    number, fields = row
    try:
        time = str(_field(fields, ["time"], "time")).strip()
        duration_s = _number(_field(fields, ["durations"], "duration_s"))
        prompts, choices = (max(_count(fields.get(key) or 1), 1) for key in ("prompts", "choices"))
        if not 0 <= duration_s < 1e7 or prompts * choices > _MOST_SEQUENCES:
            raise ValueError("duration_s, prompts or choices is out of range")
        lengths = request_log.shares(_count(fields["prompttokens"]), prompts)
        output = _count(_field(fields, ["completiontokens"], "completion_tokens"))
        outputs = request_log.shares(output, prompts * choices)
        shared = _chunk_ids(fields.get("hashids")), str(fields.get("tenant") or "").strip()
        return (
            time,
            duration_s,
            [(n, next(outputs), *shared) for n in lengths for _ in range(choices)],
        )
    except ValueError as error:
        raise _BadLine(number, error) from None


def _field(fields: Mapping[str, Any], names: Sequence[str], meaning: str) -> Any:
    for name in names:
        if fields.get(name) not in (None, ""):
            return fields[name]
    raise ValueError(f"{meaning} is missing")


def _count(value: object) -> int:
    if isinstance(value, str):
        if re.fullmatch(r"\d{1,3}\.000", value):
            raise ValueError(f"is {value!r} in ones or thousands? Write it as plain digits")
        # Tokens come whole, so a mark before three digits separates thousands.
        value = re.sub(r"\D", "", value) if _GROUPED.fullmatch(value) else value.replace(",", ".")
    number = _number(value)
    if not 0 <= number < 2**31 or number != int(number):
        raise ValueError(f"{str(value)[:40]!r} is not a count of tokens")
    return int(number)


def _number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{str(value)[:40]!r} is not a number")


def _chunk_ids(value: object) -> tuple[int, ...]:
    if value is None:
        return ()
    if isinstance(value, str) and value.count("[") == value.count("]"):  # a CSV cell
        value = re.findall(r"[^][(){}\s,;|'\"]+", value)
    if not isinstance(value, list):
        raise ValueError("hash_ids is not a list")
    # A float cannot tell large ids apart.
    return tuple(int(x) if str(x).lstrip("-").isdecimal() else int(_number(x)) for x in value)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
