"""The tensors of one quantized matrix, and their way into a format."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.engine.errors import SetupError
from shoal.worker.formats.grouped import Code, Grouped, ScaleType
from shoal.worker.formats.int8 import Int8
from shoal.worker.formats.interface import Matrix
from shoal.worker.formats.published.columns import with_inputs
from shoal.worker.loading.weights import Shape, StackedExpert, Weights

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
E4M3 = torch.float8_e4m3fn

_SCALE_TYPES = {E4M3: "e4m3", torch.uint8: "e8m0"}
_GROUP_OF_A_ROW = 128  # a row that has one zero is held as groups that all have it


@dataclass(frozen=True, slots=True)
class StoredModule:
    """`outputs` and `inputs` are the whole matrix's, of which only `rows` are wanted."""

    weights: Weights
    name: str  # that its floats would have
    outputs: int
    inputs: int
    rows: range
    expert: StackedExpert | None

    def name_of(self, key: str) -> str:
        """A stack of experts has no `.weight`: its scales are NAME_scale or NAME_weight_scale."""
        if self.expert and (whole := f"{self.name}_{key}") in self.weights.shapes:
            return whole
        if key.startswith("weight"):
            return self.name + key.removeprefix("weight")
        return self.name.removesuffix("weight") + key

    def shape_of(self, key: str) -> Shape | None:
        shape = self.weights.shapes.get(self.name_of(key))
        if shape is None or self.expert is None:
            return shape
        return shape[:0:-1] if self.expert.is_transposed and len(shape) == 3 else shape[1:]

    def tensor(self, key: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> Tensor:
        """All of it, perhaps as a view of the file. It has one of the shapes, if any are given."""
        name, shape = self.name_of(key), self.shape_of(key)
        if shape is None:
            raise self.lack(key)
        if shapes and shape not in shapes:
            raise self.misfit(key, f"should have the shape {list(shapes[0])}")
        if self.expert is None or self.weights.shapes[name] in ((), (1,)):  # one for all experts
            tensor = self.weights.read_codes(name).reshape(shape)
        else:
            if self.weights.shapes[name][:1] != (self.expert.total,):
                raise self.misfit(key, f"should hold {self.expert.total} experts")
            tensor = self.weights.read_codes(name, self.expert.number)
            tensor = tensor.t() if self.expert.is_transposed and len(shape) == 2 else tensor
        if tensor.dtype == torch.float8_e8m0fnu:
            tensor = tensor.view(torch.uint8)
        if tensor.dtype not in dtypes:
            raise SetupError(
                f"the tensor {name!r} is {tensor.dtype}, which Shoal cannot read there"
            )
        return tensor

    def own_rows(self, key: str, dtypes: Collection[torch.dtype], *row_shape: int) -> Tensor:
        tensor = self.tensor(key, dtypes, (self.outputs, *row_shape))
        tensor = tensor[self.rows.start : self.rows.stop]
        if tensor.dtype == E4M3 and (tensor.view(torch.uint8) & 127 == 127).any():
            raise SetupError(f"the checkpoint has NaN in {self.name_of(key)!r}")
        return tensor

    def number(self, key: str) -> Tensor:
        """One float, for each wanted row. An expert's gates may have one, and the rest another."""
        gates = self.expert.gates if self.expert else None
        pairs = [(2,), (2, 1), (1, 2)] if gates else []
        numbers = self.tensor(key, FLOATS, (), (1,), (1, 1), *pairs).float().flatten()
        of_outputs = numbers[-1].repeat(self.outputs)
        of_outputs[gates or slice(0)] = numbers[0]
        return of_outputs[self.rows.start : self.rows.stop]

    def group_size(self, key: str, groups: int, stated: Sequence[int]) -> int:
        """The first that suits of the sizes which the config states, or else an even division."""
        for size in (*stated, self.inputs // groups if groups and not self.inputs % groups else 0):
            if size > 0 and -(-self.inputs // size) == groups:
                return size
        raise self.misfit(key, f"cannot have {groups} groups")

    def bits(self, key: str, words: int, count: int) -> int:
        """Of each of `count` integers that are packed in so many words. A config may vary it."""
        for bits in (4, 8):
            if -(-count * bits // 32) == words:
                return bits
        raise self.misfit(key, "is packed with neither 4 nor 8 bits")

    def width_of(self, key: str, axis: int) -> int:
        shape = self.shape_of(key)
        if shape is None:
            raise self.lack(key)
        if len(shape) != 2:
            raise self.misfit(key, "should have two axes")
        return shape[axis]

    def lack(self, key: str) -> SetupError:
        return SetupError(f"the checkpoint lacks the tensor {self.name_of(key)!r}")

    def misfit(self, key: str, how: str) -> SetupError:
        name = self.name_of(key)
        return SetupError(
            f"the tensor {name!r} has the shape {list(self.weights.shapes[name])}, but for the "
            f"{self.outputs} by {self.inputs} weight that config.json implies it {how}"
        )


@dataclass(frozen=True, slots=True)
class Coded:
    """The wanted rows, laid out as `Grouped` has them but for padding."""

    code: Code
    codes: Tensor
    output_scales: Tensor | None = None
    group: int | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    group_of_input: Tensor | None = None  # if a group's inputs may lie anywhere

    @property
    def has_finite_scales(self) -> bool:
        """As an e8m0, 255 is NaN. An e4m3 was checked as it was read."""
        given = (self.output_scales, self.scales)
        return all(
            (each != 255 if each.dtype == torch.uint8 else each.isfinite()).all()
            for each in given
            if each is not None and each.dtype != E4M3
        )

    def matrix(self, dtype: torch.dtype, width: int, inputs: range) -> Matrix:
        """Some of its `width` inputs."""
        scales, zeros, group = self.scales, self.zeros, self.group
        output_scales, order = self.output_scales, self.group_of_input
        if output_scales is None:
            output_scales = torch.ones(len(self.codes), dtype=torch.float32, device="cpu")
        if scales is not None and scales.shape[1] == 1 and scales.dtype in FLOATS:
            output_scales, group, order = output_scales * scales[:, 0], None, None
            if zeros is not None:
                group = _GROUP_OF_A_ROW
                zeros = zeros.expand(-1, -(-width // group))
                scales = torch.ones_like(zeros, dtype=torch.float16)
        if self.code == "int8" and not group:
            integers = (self.codes[:, inputs.start : inputs.stop] ^ 128).view(torch.int8)
            return Matrix(Int8(dtype), (integers, output_scales), len(inputs))
        form, of_groups = Grouped(dtype, self.code), []
        if group and scales is not None:
            kind = _SCALE_TYPES.get(scales.dtype, str(scales.dtype).removeprefix("torch."))
            form = replace(
                form, group=group, scale_type=cast(ScaleType, kind), has_zeros=zeros is not None
            )
            of_groups = [scales.view(torch.uint8) if scales.dtype == E4M3 else scales]
            of_groups += [] if zeros is None else [zeros]
        codes = self.codes
        if missing := form.padded(width) * form.bits // 8 - codes.shape[1]:
            codes = F.pad(codes, (0, missing))
        return with_inputs(Matrix(form, (codes, output_scales, *of_groups), width), inputs, order)


def bytes_of(words: Tensor) -> Tensor:
    """[..., 4 * words]. The lowest bits come first."""
    return words.contiguous().view(torch.uint8) if words.numel() else words.byte().repeat(1, 4)


def integers_of(words: Tensor, bits: int) -> Tensor:
    """A byte for each integer that is packed along the last axis."""
    return Grouped(torch.float32, integer_code(bits)).unpack(bytes_of(words))


def integer_code(bits: int) -> Code:
    return "int4" if bits == 4 else "int8"


def fp4(module: StoredModule, key: str, output_scales: Tensor | None = None) -> Coded:
    """NVFP4 if it has scales for its outputs, and otherwise MXFP4."""
    group, kind = (32, torch.uint8) if output_scales is None else (16, E4M3)
    codes = module.own_rows(key, [torch.uint8], module.inputs // 2)
    scales = module.own_rows("weight_scale", [kind], -(-module.inputs // group))
    return Coded("e2m1", codes, output_scales, group, scales)
