"""Names what decides a model's answers: its files' contents, and the arithmetic done on them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import xxhash

from shoal.engine.errors import SetupError
from shoal.engine.inputs import Adapter
from shoal.worker.loading import files

Stamp = tuple[int, int, int]

READ_WHOLE_BYTES = 2**31  # weights that are larger than this are sampled

_WINDOW_BYTES = 4096
_WINDOWS = 2**14  # of a whole checkpoint, unless it has more than half as many tensors
_CHUNK_BYTES = 2**20
_PICKLE_SPANS = 512
_READERS = 16  # on a network file system, each window is a round trip


class FilesChanged(SetupError):
    """The model's files are not the ones that were being served."""


class Fingerprint(NamedTuple):
    text: str  # the config, the tokenizer and the chat template
    weights: str
    numerics: str  # dtype, quantization, kernels and whatever else decides the rounding

    def __str__(self) -> str:
        return "_".join(("fp", *self))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        prefix, *parts = text.split("_")
        return cls(*parts) if prefix == "fp" and len(parts) == len(cls._fields) else None

    def with_adapter(self, adapter: Adapter | None) -> Self:
        return self._replace(weights=digest_of(self.weights, adapter.digest)) if adapter else self

    @property
    def model(self) -> tuple[str, str]:
        return self.text, self.weights


def digest_of(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())[:12]


def text_digest(folder: Path, remote_code: bool) -> str:
    names = files.text_names(files.names_in(folder), remote_code)
    return digest_of([(name, _whole(folder / name)) for name in names])


def weights_digest(paths: Sequence[Path], *, whole: bool = False) -> str:
    """Equal for copies of the same files, wherever they lie and whenever they were written."""
    whole = whole or sum(path.stat().st_size for path in paths) <= READ_WHOLE_BYTES
    read = _whole if whole else partial(_sampled, num_windows=_WINDOWS // len(paths))
    with ThreadPoolExecutor(_READERS) as readers:
        return digest_of(*readers.map(read, paths))


def stamps(paths: Sequence[Path]) -> list[Stamp]:
    """They differ after any write to the files, on this machine alone."""
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, paths)]


def _whole(path: Path) -> int:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.intdigest()


def _sampled(path: Path, num_windows: int) -> int:
    """Both ends of every tensor, and evenly spaced windows between them."""
    with path.open("rb") as file:
        edges = _safetensors_edges(file) if path.suffix == ".safetensors" else _even_edges(file)
        digest = xxhash.xxh3_64(repr(edges).encode())
        steps = max(num_windows // len(edges), 1)
        for start, stop in pairwise(edges):
            length = min(_WINDOW_BYTES, stop - start)
            for offset in sorted({(stop - start - length) * i // steps for i in range(steps + 1)}):
                digest.update(os.pread(file.fileno(), length, start + offset))
    return digest.intdigest()


def _safetensors_edges(file: BinaryIO) -> list[int]:
    """Where the header and each tensor begin and end."""
    entries, data_start = files.safetensors_header(file)
    offsets = {offset for entry in entries.values() for offset in entry["data_offsets"]}
    return [0, *(data_start + offset for offset in sorted(offsets))]


def _even_edges(file: BinaryIO) -> list[int]:
    size = os.fstat(file.fileno()).st_size
    return [size * index // _PICKLE_SPANS for index in range(_PICKLE_SPANS + 1)]
