"""Sources of a model's tensors, read one slice at a time."""

import pickle
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.engine.errors import SetupError
from shoal.worker.devices.host import return_freed_memory
from shoal.worker.loading.files import safetensors_header, weight_files

Shape = tuple[int, ...]
ANY_SHAPE = (-1,)  # of a quantized matrix, whose reader checks each of its tensors

_COMPARED_ROWS = 1024
_TIDY_AFTER_BYTES = 4 << 20
_DTYPES = {
    **{"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu},
    **{"U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64},
}


class StackedExpert(NamedTuple):
    """One matrix of a stack, which is [total, inputs, outputs] if transposed."""

    number: int
    total: int
    is_transposed: bool
    gates: slice | None = None  # which of its outputs are gates, if any are known to be


class Weights(ABC):
    shapes: Mapping[str, Shape]
    has_saved_names = False  # transformers may have renamed or joined tensors since

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def read(self, name: str, shape: Sequence[int], *parts: range | None) -> Tensor:
        """The given range of each leading axis. The result may be a view: see `keep`."""
        if name not in self:
            raise SetupError(f"the checkpoint lacks the weight {name!r}")
        if self.shapes.get(name, ANY_SHAPE) not in (ANY_SHAPE, tuple(shape)):
            raise SetupError(
                f"the weight {name!r} has the shape {list(self.shapes[name])}, but config.json "
                f"implies {list(shape)}"
            )
        index = tuple(slice(None) if p is None else slice(p.start, p.stop) for p in parts)
        tensor = self._read(name, tuple(shape), index)
        if len(shape) > 1 and tensor.element_size() == 1 and tensor.dtype != torch.bool:
            raise SetupError(
                f"the weight {name!r} is quantized ({tensor.dtype}), but config.json does not say "
                "how, or the checkpoint lacks its scales"
            )
        return tensor

    def read_codes(self, name: str, expert: int | None = None) -> Tensor:
        """A tensor of any type as it is stored, or one expert's part of it."""
        if expert is None:
            return self._read(name, self.shapes[name], ())
        return self._read(name, self.shapes[name], (slice(expert, expert + 1),))[0]

    def packed(
        self,
        name: str,
        shape: Sequence[int],
        outputs: range | None = None,
        inputs: range | None = None,
        expert: StackedExpert | None = None,
    ) -> Any:
        """A `Matrix` with a slice of an [outputs, inputs] weight, or None if that is floats."""
        return None

    def stored_shape(self, name: str) -> Shape:
        """Of a quantized matrix, that of the codes which have its name. Empty if it is missing."""
        return self.shapes.get(name, ())

    def tied(self, names: Sequence[str]) -> list[str]:
        """For each of the names that the config ties together, the one to read.

        As in transformers, a weight that the checkpoint holds with other values stays apart.
        """
        first, *others = [name for name in names if name in self.shapes] or [names[0]]
        apart = {name for name in others if not self._are_equal(first, name)}
        return [name if name in apart else first for name in names]

    def _are_equal(self, *names: str) -> bool:
        """A few rows at a time, as these may be the largest tensors of all."""
        shape, other = (self.shapes[name] for name in names)
        if shape != other or shape == ANY_SHAPE:
            return False
        rows = range(shape[0] if shape else 0)
        runs = [[rows[start : start + _COMPARED_ROWS]] for start in rows[::_COMPARED_ROWS]] or [[]]
        return all(torch.equal(*(self.read(name, shape, *run) for name in names)) for run in runs)

    def keep(self, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        return tensor.to(device, dtype, copy=True)

    def release(self) -> None:  # noqa: B027 (most hold nothing)
        """Give back what was kept to make reading quicker."""

    @abstractmethod
    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor: ...


class _Span(NamedTuple):
    """A tensor's bytes in a safetensors file."""

    dtype: torch.dtype
    start: int
    stop: int


class FileWeights(Weights):
    """Safetensors files, or torch's own.

    Each read maps a safetensors file anew, so that its pages do not stay resident. The header
    is parsed only once: a shard of quantized experts lists tens of thousands of tensors.
    """

    has_saved_names = True

    def __init__(self, files: Sequence[Path]) -> None:
        self.shapes: dict[str, Shape] = {}
        self._files: dict[str, Path] = {}
        self._spans: dict[str, _Span] = {}
        self._untidy_bytes = 0
        self._unpickled = lru_cache(2)(_unpickle)  # a layer may lie across two shards
        # The tensors of a module in a subfolder are named after that, as in `2_Dense.linear.bias`.
        self._prefixes = {
            f: f"{f.parent.name}." * (f.parent.parent == files[0].parent) for f in files
        }
        for file in files:
            shapes = {self._prefixes[file] + n: shape for n, shape in self._shapes_in(file).items()}
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, file)

    def release(self) -> None:
        self._unpickled.cache_clear()

    def _shapes_in(self, file: Path) -> dict[str, Shape]:
        if file.suffix != ".safetensors":
            return {name: tuple(tensor.shape) for name, tensor in self._unpickled(file).items()}
        try:
            with safe_open(file, "pt"), file.open("rb") as stream:  # the library vets the header
                header, data_start = safetensors_header(stream)
        except (OSError, SafetensorError) as error:
            raise SetupError(f"{str(file)!r} is not a whole safetensors file: {error}") from None
        for name, entry in header.items():
            start, stop = (data_start + offset for offset in entry["data_offsets"])
            dtype = _DTYPES.get(entry["dtype"])
            name = self._prefixes[file] + name
            self._spans.pop(name, None)  # of two shards that hold it, the later one is read
            if dtype and start < stop and not start % dtype.itemsize:  # the library reads others
                self._spans[name] = _Span(dtype, start, stop)
        return {name: tuple(header[name]["shape"]) for name in sorted(header)}

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        file = self._files[name]
        own_name = name.removeprefix(self._prefixes[file])
        if file.suffix != ".safetensors":
            tensor = self._unpickled(file)[own_name]
        elif span := self._spans.get(name):
            tensor = _mapped(file, span).view(self.shapes[name])
        else:
            with safe_open(file, "pt") as tensors:
                tensor = tensors.get_tensor(own_name)
        self._tidy((part := tensor[index]).nbytes)
        return part

    def _tidy(self, bytes_read: int) -> None:
        """Readers keep small tensors between large ones that they free, and so pin those too."""
        self._untidy_bytes += bytes_read
        if self._untidy_bytes >= _TIDY_AFTER_BYTES:
            self._untidy_bytes = 0
            return_freed_memory(from_now_on=False)


def weights_at_hand(folder: Path) -> FileWeights | None:
    """None unless all of them are there, as when only the config has been downloaded."""
    try:
        paths = weight_files(folder)
    except SetupError:
        return None
    return FileWeights(paths)


def _mapped(file: Path, span: _Span) -> Tensor:
    try:
        mapping = torch.UntypedStorage.from_file(str(file), False, span.stop)
    except RuntimeError as error:  # as when it was removed or cut short after it was opened
        raise SetupError(f"{str(file)!r} can no longer be read: {error}") from None
    return torch.empty(0, dtype=span.dtype, device="cpu").set_(mapping[span.start : span.stop])


def _unpickle(file: Path) -> dict[str, Tensor]:
    """torch's weights-only loader builds tensors and runs none of the file's code."""
    try:
        saved = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        return {name: value.detach() for name, value in saved.items() if torch.is_tensor(value)}
    except pickle.UnpicklingError:
        raise SetupError(
            f"{str(file)!r} holds something other than tensors, which Shoal will not unpickle"
        ) from None
    except Exception as error:  # a broken archive raises any of several kinds
        cause = str(error).partition("\n")[0][:200]
        raise SetupError(f"{str(file)!r} is not a whole file of torch weights: {cause}") from None


class LoadedWeights(Weights):
    """A state dict that is already in memory."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        return self._tensors[name].detach()[index]
