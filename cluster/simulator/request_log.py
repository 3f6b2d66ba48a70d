"""Shoal's own request log, as a trace."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

# Ray, Docker and `kubectl logs --prefix` put a source or a time before each line.
_RECORD = re.compile(r'\{.*"(request_id|duration_s)"')
_DURATION = '"duration_s"'


def is_request_log(lines: Sequence[str]) -> bool:
    return any(_DURATION in line and '"timestamp' not in line for line in lines[:1000])


def record_lines(lines: Sequence[str]) -> list[str]:
    """With a blank in place of each line of the server's other output."""
    if not any(map(_RECORD.search, lines)) or lines[0].lstrip().startswith(("[{", "[ {")):
        return list(lines)  # reformatted, and so it holds nothing else
    return [line[found.start() :] if (found := _RECORD.search(line)) else "" for line in lines]


def ran(fields: Mapping[str, Any]) -> bool:
    """A refused call has no sizes, and neither has one that asked no model for anything."""
    return bool(fields.get("prompttokens"))


def chosen_model(models: Counter[str], names: Collection[str]) -> str:
    """The one model whose calls are replayed."""
    if len(matching := models.keys() & set(names) or models.keys()) > 1:
        listed = ", ".join(repr(name[:64]) for name, _ in models.most_common(8))
        raise ValueError(f"it has calls to several models ({listed}); choose one with --model")
    return next(iter(matching))


def shares(total: int, count: int) -> Iterator[int]:
    """The log gives a call's tokens in all, so its prompts and choices get equal parts."""
    return (max((total + index) // count, 1) for index in range(count))
