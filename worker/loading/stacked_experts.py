"""Gives experts that are stored in one tensor the names that they would have if stored apart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shoal.worker.loading.weights import Shape, Weights

_APART = re.compile(r"(.*)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


@dataclass(frozen=True, slots=True)
class Stacking:
    """How `gate_up_proj` and `down_proj` lie, after their first axis, which counts experts."""

    transposed: bool = False  # [inputs, outputs]
    interleaved: bool = False  # gates alternate with the other outputs, rather than come first


class UnstackedExperts(Weights):
    """Only `NAME.3.gate_proj.weight` and its like can be read, so formats see plain matrices."""

    def __init__(self, stored: Weights, count: int, stacking: Stacking, *, gated: bool) -> None:
        self.shapes, self._is_gated = {}, gated
        self._stored, self._count, self._stacking = stored, count, stacking

    def __contains__(self, name: str) -> bool:
        return _APART.fullmatch(name) is not None

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        found = _APART.fullmatch(name)
        assert found
        stem, expert, projection, kind = found.groups()
        whole = (*index, slice(None), slice(None))
        parts: Sequence[range] = [range(size)[i] for size, i in zip(shape, whole, strict=False)]
        (rows, *others), (outputs, *inputs), step = parts, shape, slice(None)
        if projection != "down" and self._is_gated:
            is_up = projection == "up"
            if self._stacking.interleaved:
                rows, step = range(2 * rows.start, 2 * rows.stop), slice(int(is_up), None, 2)
            elif is_up:
                rows = range(outputs + rows.start, outputs + rows.stop)
            projection, outputs = "gate_up", 2 * outputs
        order = -1 if self._stacking.transposed else 1
        tensor = self._stored.read(
            f"{stem}.{projection}_proj{'_bias' if kind == 'bias' else ''}",
            [self._count, *[outputs, *inputs][::order]],
            range(int(expert), int(expert) + 1),
            *[rows, *others][::order],
        )[0]
        return (tensor.t() if self._stacking.transposed else tensor)[step]
