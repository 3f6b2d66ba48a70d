"""Sources of a model's tensors, read one slice at a time."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.engine.errors import SetupError

Shape = tuple[int, ...]


class Weights(ABC):
    shapes: Mapping[str, Shape]

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def read(self, name: str, shape: Sequence[int], *parts: range | None) -> Tensor:
        """The given range of each leading axis. The result may be a view: see `keep`."""
        if name not in self:
            raise SetupError(f"the checkpoint lacks the weight {name!r}")
        if self.shapes.get(name, tuple(shape)) != tuple(shape):
            raise SetupError(
                f"the weight {name!r} has the shape {list(self.shapes[name])}, but config.json "
                f"implies {list(shape)}"
            )
        index = tuple(slice(None) if p is None else slice(p.start, p.stop) for p in parts)
        return self._read(name, tuple(shape), index)

    def tied(self, names: Sequence[str]) -> list[str]:
        """For each of the names that the config ties together, the one to read.

        As in transformers, a weight that the checkpoint holds with other values stays apart.
        """
        first, *others = [name for name in names if name in self.shapes] or [names[0]]
        apart = {
            name
            for name in others
            if not torch.equal(*(self.read(key, self.shapes[key]) for key in (first, name)))
        }
        return [name if name in apart else first for name in names]

    def keep(self, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        return tensor.to(device, dtype, copy=True)

    @abstractmethod
    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor: ...


class FileWeights(Weights):
    """Safetensors files. Each read maps the file anew, so that its pages do not stay resident."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.shapes: dict[str, Shape] = {}
        self._files: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    for name in tensors.keys():  # noqa: SIM118 (it is no mapping)
                        self.shapes[name] = tuple(tensors.get_slice(name).get_shape())
                        self._files[name] = file
            except (OSError, SafetensorError) as error:
                raise SetupError(
                    f"{str(file)!r} is not a whole safetensors file: {error}"
                ) from None

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        with safe_open(self._files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if len(shape) > 1 and tensor.element_size() == 1 and tensor.dtype != torch.bool:
            raise SetupError(f"the weight {name!r} is quantized ({tensor.dtype}) in an unknown way")
        return tensor[index]


class LoadedWeights(Weights):
    """A state dict that is already in memory."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        return self._tensors[name].detach()[index]


class RandomWeights(Weights):
    """Whatever is asked for, for timing a model's shape with no download."""

    def __init__(self) -> None:
        self.shapes = {}

    def __contains__(self, name: str) -> bool:
        return True

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        if len(shape) < 2:
            return torch.full(shape, 0.0 if name.endswith("bias") else 1.0)[index]
        # Rows are overlapping views of one short run of numbers, which is quick at any size.
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        numbers = torch.randn(sum(shape), generator=generator).mul_(0.02)
        return numbers.as_strided(shape, [1] * len(shape))[index]
