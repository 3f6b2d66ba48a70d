"""The output file, which is also the only record of what has been done.

A result is appended as soon as it is known. Anything else is done by replacing the whole file, so
a kill can leave nothing worse than a torn last line.
"""

import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from shoal.cluster.batch.index import BatchIndex
from shoal.cluster.batch.results import SavedResult, encode_result, is_torn_result
from shoal.cluster.terminal import complain
from shoal.engine.errors import SetupError

_LONGEST_LINE = 2**30


class ResultStream:
    """For a pipe or a terminal, which cannot be read back."""

    def __init__(self, file: BinaryIO, index: BatchIndex) -> None:
        self._file, self._index, self._size = file, index, 0

    def resume(self, model_tag: str, retry_failed: bool) -> None:
        """Tell the index what earlier runs have done."""

    def append(self, number: int, result: dict[str, Any]) -> None:
        data = encode_result(result)
        self._file.write(data)
        self._file.flush()
        self._index.note_result(number, self._size, bool(result["error"]))
        self._size += len(data)

    def finish(self) -> None:
        """Call once every line has its result."""


class ResultFile(ResultStream):
    def __init__(self, path: Path, index: BatchIndex) -> None:
        self._name, self._path = path, path.resolve()  # a link to it stays a link
        super().__init__(_open_locked(self._path), index)

    def resume(self, model_tag: str, retry_failed: bool) -> None:
        """Nothing is changed until the whole file has proved to be this batch's."""
        has_spare = self._read_back(model_tag, retry_failed)
        if has_spare:
            self._rewrite()
            self._read_back(model_tag, retry_failed)
        elif self._size < self._file.seek(0, os.SEEK_END):
            self._file.truncate(self._size)

    def finish(self) -> None:
        starts = (start for _, start in self._index.results())
        if any(later < earlier for earlier, later in pairwise(starts)):
            try:
                self._rewrite()
            except OSError as error:
                complain(f"{self._name} is whole, but not in the input's order: {error.strerror}")

    def close(self) -> None:
        self._file.close()

    def _read_back(self, model_tag: str, retry_failed: bool) -> bool:
        """Returns whether the file holds more than the results to keep and a torn line."""
        index, has_spare, num_kept = self._index, False, 0
        is_ours, stranger = False, None
        index.forget_results()
        self._size = self._file.seek(0)
        for place, data in enumerate(iter(partial(self._file.readline, _LONGEST_LINE), b""), 1):
            if (saved := SavedResult.read(data)) is None and data.strip():
                if not is_torn_result(data) or self._file.read(1):
                    raise self._foreign(f"its line {place} is not a result of shoal batch")
                break
            start, self._size = self._size, self._size + len(data)
            has_spare |= saved is None or not data.endswith(b"\n")
            if saved is None:
                continue
            number = index.number_with_key(saved.key)
            is_known = number or index.number_with_id(saved.custom_id)
            is_ours, stranger = is_ours or bool(is_known), stranger or saved
            if not saved.failed:
                self._check_answer(saved, number, model_tag)
            if number and saved.model_tag == model_tag and not (saved.failed and retry_failed):
                index.note_result(number, start, saved.failed)
                num_kept += 1
            else:  # a failure, of a line that has since been mended or removed, or is to be retried
                has_spare = True
        if stranger and not is_ours:
            raise self._foreign("it holds the results of another input")
        return has_spare or num_kept > index.num_results

    def _check_answer(self, saved: SavedResult, number: int | None, model_tag: str) -> None:
        answer = f"it holds an answer to {saved.custom_id!r:.128}"
        if number is None:
            if changed := self._index.number_with_id(saved.custom_id):
                raise self._foreign(
                    f"{answer} as it was before line {changed} of the input changed"
                )
            raise self._foreign(f"{answer}, which is not in this input")
        if saved.model_tag != model_tag:
            raise self._foreign(f"{answer} from a model of another name")

    def _foreign(self, cause: str) -> SetupError:
        return SetupError(f"cannot add to {self._name}: {cause}; choose another --output")

    def _rewrite(self) -> None:
        """Keep the results that the index has, in its order. Their offsets are then out of date."""
        draft_path = self._path.with_name(f".{self._path.name}.shoal-draft")
        draft_path.unlink(missing_ok=True)  # a killed run's
        draft = _open_locked(draft_path)
        try:
            shutil.copymode(self._path, draft_path)
            for _, start in self._index.results():
                self._file.seek(start)
                draft.write(self._file.readline().rstrip() + b"\n")
            draft.flush()
            os.fsync(draft.fileno())
            draft_path.replace(self._path)
            self._file, draft = draft, self._file
        finally:
            draft_path.unlink(missing_ok=True)
            draft.close()


@contextmanager
def open_output(path: Path | None, index: BatchIndex) -> Iterator[ResultStream]:
    """None is standard output."""
    if path is None:
        yield ResultStream(sys.stdout.buffer, index)
    elif path.exists() and not path.is_file():
        with path.open("wb") as device:
            yield ResultStream(device, index)
    else:
        with closing(ResultFile(path, index)) as file:
            yield file


def _open_locked(path: Path) -> BinaryIO:
    """The lock ends with the process, however that ends."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else its holder replaced it
            return file
    except BlockingIOError:
        pass
    except OSError as error:
        complain(f"cannot lock {path} ({error.strerror}), so start no second run on it")
        return file
    file.close()
    raise SetupError(f"another run is writing to {path}")
