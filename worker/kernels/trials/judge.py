"""Makes up operands, and judges results."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from shoal.worker.kernels.operands import Batch
from shoal.worker.kernels.reference import ReferenceKernels

T = TypeVar("T")
Operation = Callable[..., Any]

HOST = torch.device("cpu")
# Of the largest element of a result. Rounding stays several times below these.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_ALIGNMENT = 16  # bytes; Triton compiles for whether a pointer has it


class WrongResult(Exception):
    pass


class Judge:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.reference = device, ReferenceKernels(HOST, dtype)
        self._tolerance, self._random = _TOLERANCES[dtype], torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, device=HOST)

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._random, device=HOST)

    def shuffled(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._random, device=HOST).tolist()

    def ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def batch(
        self,
        spans: Sequence[range],
        block_ids: Sequence[int],
        tables: Sequence[int],
        slots: Sequence[int] | None = None,
    ) -> Batch:
        """Each sequence computes a span of positions. Without `slots` nothing is stored."""
        positions = [position for span in spans for position in span]
        lengths = [span.stop for span in spans]
        return Batch(
            positions=self.ints(positions),
            slots=self.ints(slots or [-1] * len(positions)),
            query_starts=self.ints([0, *accumulate(map(len, spans))]),
            context_lens=self.ints(lengths),
            block_ids=self.ints(block_ids),
            table_starts=self.ints(tables),
            max_query_len=max(map(len, spans)),
            max_context_len=max(lengths),
        )

    def like(self, real: Tensor, rows: int, fill: Callable[[int], Tensor] | None = None) -> Tensor:
        """Laid out as `real`, with so many rows. `fill` gives elements, by default normal ones."""
        shape, offset = (rows, *real.shape[1:]), real.data_ptr() % _ALIGNMENT // real.itemsize
        last = sum((size - 1) * stride for size, stride in zip(shape, real.stride(), strict=True))
        elements = (fill or self.normal)(offset + last + 1).to(real.dtype).to(self.device)
        return elements.as_strided(shape, real.stride(), offset)

    def compare(self, what: str, actual: Tensor, expected: Tensor, slack: float = 0.0) -> None:
        """NaN marks what must not have been written."""
        if actual.shape != expected.shape:
            raise WrongResult(f"{what}: the shape is {[*actual.shape]}, not {[*expected.shape]}")
        actual, expected = actual.to(HOST).float(), expected.float()
        if not torch.equal(actual.isnan(), expected.isnan()):
            raise WrongResult(f"{what}: NaN in other places than plain torch gives")
        if expected.numel():
            expected = expected.nan_to_num()
            error = (actual.nan_to_num() - expected).abs().max() / (expected.abs().max() + 1e-6)
            if error > self._tolerance + slack:
                raise WrongResult(f"{what}: off by {float(error):.1%} of the largest value")

    def compare_exactly(self, what: str, actual: Tensor, expected: Tensor) -> None:
        if not torch.equal(actual.to(HOST), expected.to(HOST)):
            raise WrongResult(f"{what}: not equal to what is expected")

    def compare_calls(self, what: str, tried: Operation, known: Operation, *operands: Any) -> None:
        expected = known(*on_host(operands))
        self.compare(what, tried(*operands), expected)


def on_host(operands: T) -> T:
    """A copy of tensors, or of tuples and dataclasses of them. One that occurs twice still does."""
    copies: dict[int, Tensor] = {}

    def copy(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in copies:
                copies[id(value)] = value.to(HOST, copy=True)
            return copies[id(value)]
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{f.name: copy(getattr(value, f.name)) for f in fields(value)})
        return tuple(map(copy, value)) if type(value) is tuple else value

    result: T = copy(operands)
    return result
