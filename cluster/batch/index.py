"""A batch's lines and where their results lie, in a temporary database, as there may be millions.

It is also the run's own copy of the input, which may therefore be a pipe, or be edited meanwhile.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from shoal.cluster.batch.lines import FIELDS, BatchLine, read_line
from shoal.cluster.json_lines import json_records, stream_lines
from shoal.cluster.terminal import complain, progress_bar
from shoal.engine.errors import SetupError

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE lines (number INTEGER PRIMARY KEY, custom_id UNIQUE, key UNIQUE, url, body, fault);
    CREATE TABLE results (number INTEGER PRIMARY KEY, start, failed);
"""
_MOST_NOTED_FIELDS = 8


class BatchIndex:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._database.executescript(_SCHEMA)
        self.num_lines = 0

    def add(self, line: BatchLine) -> BatchLine:
        """A line that repeats an id fails, and loses it, so that an id names one result."""
        if first := self.number_with_id(line.custom_id):
            fault = f"custom_id: line {first} already has {line.custom_id!r:.128}"
            line = BatchLine(line.number, None, fault=fault)
        custom_id = None if line.custom_id is None else json.dumps(line.custom_id)
        row = (line.number, custom_id, line.key, line.url, line.body, json.dumps(line.fault))
        self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", row)
        self.num_lines += 1
        return line

    def number_with_id(self, custom_id: object) -> int | None:
        return self._one("SELECT number FROM lines WHERE custom_id = ?", json.dumps(custom_id))

    def number_with_key(self, key: str) -> int | None:
        return self._one("SELECT number FROM lines WHERE key = ?", key)

    def pending(self) -> Iterator[BatchLine]:
        """The lines that have no result, in order."""
        query = """SELECT number, coalesce(custom_id, 'null'), url, body, fault FROM lines
            WHERE number NOT IN (SELECT number FROM results) ORDER BY number"""
        for number, custom_id, url, body, fault in self._database.execute(query):
            yield BatchLine(number, json.loads(custom_id), url, body, json.loads(fault))

    def note_result(self, number: int, start: int, failed: bool) -> None:
        """`start` is its offset in the output."""
        self._database.execute("REPLACE INTO results VALUES (?, ?, ?)", (number, start, failed))

    def results(self) -> Iterator[tuple[int, int]]:
        """Each line's number and its result's offset, in the input's order."""
        return self._database.execute("SELECT number, start FROM results ORDER BY number")

    def forget_results(self) -> None:
        self._database.execute("DELETE FROM results")

    @property
    def num_results(self) -> int:
        return self._one("SELECT count(*) FROM results") or 0

    @property
    def num_failed(self) -> int:
        return self._one("SELECT sum(failed) FROM results") or 0

    def _one(self, query: str, *values: object) -> int | None:
        row = self._database.execute(query, values).fetchone()
        return row[0] if row else None


@contextmanager
def open_index(source: Path) -> Iterator[BatchIndex]:
    """Reads the whole input. One that holds no request at all is refused."""
    try:
        with closing(sqlite3.connect("")) as database:  # it has no name, so a kill leaves no file
            index = BatchIndex(database)
            with progress_bar(transient=True) as progress:
                records = json_records(stream_lines(source))
                _fill(index, progress.track(records, description="Reading"), source)
            yield index
    except sqlite3.OperationalError as error:
        raise SetupError(f"cannot keep a copy of {source}: {error}; set TMPDIR") from None


def _fill(index: BatchIndex, records: Iterable[tuple[int, Any]], source: Path) -> None:
    has_request, first_fault, other_fields = False, "", set[str]()
    for number, record in records:
        line = index.add(read_line(number, record))
        if line.fault:
            first_fault = first_fault or f"; line {number}: {line.fault}"
            continue
        has_request = True
        for name in sorted(record.keys() - FIELDS - other_fields):
            if len(other_fields) < _MOST_NOTED_FIELDS:
                other_fields.add(name)
                complain(f"line {number}: {name[:64]!r} is outside the body, and is passed over")
    if not has_request:
        raise SetupError(f"{source} holds no request in OpenAI's batch format{first_fault}")
