"""Reads request traces: Mooncake's JSON Lines, and the CSV of Azure's LLM inference traces."""

import csv
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from shoal.cluster.json_lines import json_records
from shoal.engine.errors import SetupError
from shoal.engine.text_files import read_data_lines

CHUNK_TOKENS = 512  # Mooncake gives one id for this many prompt tokens

# Each field's name in the two formats, as `_plain` spells it.
_ARRIVAL = ("timestamp",)
_PROMPT = ("inputlength", "contexttokens")
_OUTPUT = ("outputlength", "generatedtokens")

_GROUPED = re.compile(r"\d{1,3}([,.' \xa0\u202f_]\d{3})+")
_LOCAL_DATE = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d\d)\b,?")
_CLOCK = re.compile(r"[ T]+(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*([AP]M)?\s*(.*)", re.I)


@dataclass(frozen=True, slots=True)
class TraceRequest:
    arrival_s: float  # since the first request
    prompt_tokens: int
    output_tokens: int
    chunk_ids: tuple[int, ...] = ()  # prompts agree for as long as these do; empty shares nothing


def read_trace(path: Path) -> list[TraceRequest]:
    """The requests in order of arrival. The content tells the format, not the file's name."""
    lines = read_data_lines(path)
    is_json = any(line.lstrip("[ \t").startswith("{") for line in lines[:50])
    try:
        requests = list(_read_json(lines) if is_json else _read_csv(lines))
    except _BadLine as error:
        raise SetupError(f"{path}, line {error.number}: {error.cause}") from None
    if not requests:
        raise SetupError(
            f"{path} holds no requests: expected JSON Lines with timestamp, input_length and "
            "output_length, or CSV with TIMESTAMP, ContextTokens and GeneratedTokens"
        )
    requests.sort(key=lambda request: request.arrival_s)
    start = requests[0].arrival_s
    return [replace(request, arrival_s=round(request.arrival_s - start, 6)) for request in requests]


@dataclass
class _BadLine(Exception):
    number: int
    cause: object


def _read_json(lines: Sequence[str]) -> Iterator[TraceRequest]:
    for number, record in json_records(lines):
        if not isinstance(record, dict):
            raise _BadLine(number, record if isinstance(record, ValueError) else "not an object")
        fields = {_plain(key): value for key, value in record.items()}
        try:
            arrival_s = _number(_field(fields, _ARRIVAL, "timestamp")) / 1000
            yield TraceRequest(arrival_s, *_lengths(fields), _chunk_ids(fields.get("hashids")))
        except ValueError as error:
            raise _BadLine(number, error) from None


def _read_csv(lines: Sequence[str]) -> Iterator[TraceRequest]:
    rows = list(_csv_rows(lines))
    for (number, fields), arrival_s in zip(rows, _arrivals(rows), strict=True):
        try:
            yield TraceRequest(arrival_s, *_lengths(fields))
        except ValueError as error:
            raise _BadLine(number, error) from None


def _csv_rows(lines: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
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
        if not any(cells) or cells[0].startswith("#") or [*map(_plain, cells)] == header:
            continue
        if any(cells[len(header) :]):
            raise _BadLine(number, f"{len(cells)} cells under a header of {len(header)}")
        yield number, dict(zip(header, cells, strict=False))


def _arrivals(rows: Sequence[tuple[int, Mapping[str, str]]]) -> list[float]:
    """A date like 01/02/2024 is a fault only if its two readings give different intervals."""
    readings, faults = [], []
    is_local = any(_LOCAL_DATE.match(fields.get("timestamp", "")) for _, fields in rows)
    for day_first in (False, True) if is_local else (False,):
        seconds = []
        try:
            for _, fields in rows:
                seconds.append(_seconds(_field(fields, _ARRIVAL, "TIMESTAMP"), day_first))
            readings.append([moment - seconds[0] for moment in seconds])
        except ValueError as error:
            faults.append(_BadLine(rows[len(seconds)][0], error))
    if not readings:
        raise max(faults, key=lambda fault: fault.number)
    for (number, fields), one, other in zip(rows, readings[0], readings[-1], strict=True):
        if abs(one - other) > 1:
            cause = (
                f"is {fields['timestamp']!r} day first or month first? Write dates as 2024-01-31"
            )
            raise _BadLine(number, cause)
    return readings[0]


def _seconds(text: str, day_first: bool) -> float:
    """A date and time, or a plain number of seconds."""
    if re.fullmatch(r"\d+([.,]\d+)?", text):
        return float(text.replace(",", "."))
    if local := _LOCAL_DATE.match(text):
        day, month = (local[1], local[2]) if day_first else (local[2], local[1])
        date, rest = f"{local[3]:0>4}-{month:0>2}-{day:0>2}", text[local.end() :]
        date = "20" + date[2:] if len(local[3]) == 2 else date
    else:
        date, rest = re.sub("[./]", "-", text[:10]), text[10:]
    try:
        if not (clock := _CLOCK.fullmatch(rest)):
            raise ValueError
        hour = int(clock[1]) % 12 + 12 * (clock[3].upper() == "PM") if clock[3] else int(clock[1])
        moment = datetime.fromisoformat(f"{date}T{hour:02}{clock[2]}{clock[4].replace('UTC', '')}")
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a time like 2024-01-31 18:15:46.68") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _lengths(fields: Mapping[str, Any]) -> tuple[int, int]:
    """Every request has a prompt token and an output token, even if the trace rounds to none."""
    prompt = _count(_field(fields, _PROMPT, "ContextTokens or input_length"))
    return max(prompt, 1), max(
        _count(_field(fields, _OUTPUT, "GeneratedTokens or output_length")), 1
    )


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
    if not isinstance(value, list):
        raise ValueError("hash_ids is not a list")
    return tuple(item if type(item) is int else int(_number(item)) for item in value)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
