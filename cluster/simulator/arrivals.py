"""Turns a trace's column of timestamps, in whatever unit or spelling, into seconds."""

import logging
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

logger = logging.getLogger("shoal")


class Unit(NamedTuple):
    name: str
    seconds: Decimal


UNITS = {
    "s": Unit("seconds", Decimal(1)),
    "ms": Unit("milliseconds", Decimal("1e-3")),
    "us": Unit("microseconds", Decimal("1e-6")),
    "ns": Unit("nanoseconds", Decimal("1e-9")),
    "days": Unit("days", Decimal(86400)),
}

_CHOOSE = f"--time-unit {'|'.join(UNITS)}"
_YEAR_S = 365 * 86400
_UNIX_TIMES_S = (30 * _YEAR_S, 130 * _YEAR_S)  # the years 2000 to 2100
_SERIAL_DATES = (40179, 54789)  # 2010 to 2050, as spreadsheets count days

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?")
_GROUPED = re.compile(r"([1-9]\d{0,2}([,.' \xa0\u202f_])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_LOCAL_DATE = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d\d)\b,?")
_CLOCK = re.compile(r"[ T]+(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*([AP]M)?\s*(.*)", re.I)


class BadTime(ValueError):
    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


class Column(NamedTuple):
    texts: Sequence[str]
    is_json: bool
    is_mooncake: bool  # by the names of the other fields


def read_arrivals(column: Column, unit: str | None) -> tuple[list[float], str]:
    """Seconds since the earliest timestamp, and a phrase for how the timestamps were read."""
    if not _is_number(first := column.texts[0]) and any(map(str.isdigit, first)):
        return _read_dates(column.texts), "dates and times"
    numbers = _read_numbers(column, unit)
    known = unit or _absolute_unit(numbers, column.texts)
    unit = known or _usual_unit(numbers, column)
    start, scale = min(numbers), UNITS[unit].seconds
    seconds = [float((number - start) * scale) for number in numbers]
    if max(seconds) > 10 * _YEAR_S:
        last = seconds.index(max(seconds))
        raise BadTime(
            last,
            f"in {UNITS[unit].name}, {column.texts[last][:40]!r} is {seconds[last] / _YEAR_S:,.0f} "
            f"years after the first request. Write every timestamp in one unit, and give {_CHOOSE}",
        )
    if known:
        return seconds, UNITS[unit].name
    gap_s = max(seconds) / max(len(seconds) - 1, 1)
    reading = (
        f"{UNITS[unit].name}, which puts requests {gap_s:.3g} s apart on average. If that is "
        f"wrong, give {_CHOOSE}"
    )
    if gap_s > 10 or (unit == "ms" and 0 < gap_s < 0.01) or _may_be_serial_dates(numbers):
        logger.warning("timestamps are read as %s", reading)
    return seconds, reading


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text) or _GROUPED.fullmatch(text))


def _read_numbers(column: Column, unit: str | None) -> list[Decimal]:
    texts = column.texts
    for index, text in enumerate(texts):
        if not _is_number(text):
            raise BadTime(index, f"{text[:40]!r} is not a number")
    numbers = [_ungrouped(text) for text in texts]
    if all(map(_NUMBER.fullmatch, texts)):
        decimals = [Decimal(text.replace(",", ".")) for text in texts]
        if not _marks_thousands(column, unit, numbers, decimals):
            return decimals
    return numbers


def _ungrouped(text: str) -> Decimal:
    if grouped := _GROUPED.fullmatch(text):
        return Decimal(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
    return Decimal(text.replace(",", "."))


def _marks_thousands(
    column: Column, unit: str | None, wholes: list[Decimal], decimals: list[Decimal]
) -> bool:
    """Whether 3.052 or 3,052 is 3052, which the rest of the column has to tell."""
    others = [text for text in column.texts if not _GROUPED.fullmatch(text)]
    if column.is_json or not all(re.fullmatch(r"\d{1,3}", text) for text in others):
        return False
    if wholes == sorted(wholes) and decimals != sorted(decimals):
        return True
    if unit is None:  # 3052 milliseconds and 3.052 seconds are the same time
        return column.is_mooncake and not any(map(int, others))
    return UNITS[unit].seconds < 1


def _absolute_unit(numbers: Sequence[Decimal], texts: Sequence[str]) -> str | None:
    """The unit in which the numbers are dates of our own time, if there is one."""
    first, last = min(numbers), max(numbers)
    for unit in ("s", "ms", "us", "ns"):
        scale = UNITS[unit].seconds
        if _UNIX_TIMES_S[0] <= first * scale < _UNIX_TIMES_S[1]:
            finest = min(int(number.as_tuple().exponent) for number in numbers)
            if scale.scaleb(finest) > 1:
                raise BadTime(0, f"{texts[0]!r} has lost its last digits; save them in full")
            return unit
    # Serial dates are as large as a day's seconds, but requests are far closer than a day.
    if _may_be_serial_dates(numbers) and (last - first) / len(numbers) < Decimal("0.001"):
        return "days"
    return None


def _may_be_serial_dates(numbers: Sequence[Decimal]) -> bool:
    in_range = _SERIAL_DATES[0] <= min(numbers) < max(numbers) < _SERIAL_DATES[1]
    return in_range and any(number % 1 for number in numbers)


def _usual_unit(numbers: Sequence[Decimal], column: Column) -> str:
    """Mooncake counts milliseconds, and Azure seconds. Raises `BadTime` if another is as likely."""
    unit = "ms" if column.is_mooncake else "s"
    first, last, scale = min(numbers), max(numbers), UNITS[unit].seconds
    if first == last:
        return unit
    may_be_days = _may_be_serial_dates(numbers) and (last - first) / (len(numbers) - 1) < 0.05
    if column.is_mooncake:
        is_unusual = not column.is_json and any(x != x.to_integral_value() for x in numbers)
    else:
        is_unusual = column.is_json
    if is_unusual or first * scale > _UNIX_TIMES_S[0] * 5 or may_be_days:
        index = numbers.index(last)
        cause = f"the unit of the timestamp {column.texts[index][:40]!r} is unclear; give {_CHOOSE}"
        raise BadTime(index, cause)
    return unit


def _read_dates(texts: Sequence[str]) -> list[float]:
    """A date like 01/02/2024 is a fault only if its two readings give different intervals."""
    readings, faults = [], []
    for day_first in (False, True) if any(map(_LOCAL_DATE.match, texts)) else (False,):
        moments: list[datetime] = []
        try:
            for text in texts:
                moments.append(_moment(text, day_first))
            readings.append([(moment - moments[0]).total_seconds() for moment in moments])
        except ValueError as error:
            faults.append(BadTime(len(moments), str(error)))
    if not readings:
        raise max(faults, key=lambda fault: fault.index)
    for index, (one, other) in enumerate(zip(readings[0], readings[-1], strict=True)):
        if abs(one - other) > 1:
            cause = f"is {texts[index]!r} day first or month first? Write dates as 2024-01-31"
            raise BadTime(index, cause)
    start = min(readings[0])
    return [seconds - start for seconds in readings[0]]


def _moment(text: str, day_first: bool) -> datetime:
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
    return moment.replace(tzinfo=moment.tzinfo or UTC)
