"""Gives experts that are stored in one tensor the names that they would have if stored apart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from shoal.worker.loading.weights import Shape, StackedExpert, Weights

_APART = re.compile(r"(.*)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


@dataclass(frozen=True, slots=True)
class Stacking:
    """How `gate_up_proj` and `down_proj` lie, after their first axis, which counts experts."""

    transposed: bool = False  # [inputs, outputs]
    interleaved: bool = False  # gates alternate with the other outputs, rather than come first


class _Place(NamedTuple):
    name: str
    expert: int
    outputs: int  # of each expert in the stack
    rows: range
    step: slice  # of those rows
    gates: slice | None  # among all the outputs


class UnstackedExperts(Weights):
    """Only `NAME.3.gate_proj.weight` and its like can be read, so formats see plain matrices."""

    def __init__(self, stored: Weights, count: int, stacking: Stacking, *, gated: bool) -> None:
        self.shapes, self._is_gated = {}, gated
        self._stored, self._count, self._stacking = stored, count, stacking

    def __contains__(self, name: str) -> bool:
        return _APART.fullmatch(name) is not None

    def packed(
        self,
        name: str,
        shape: Sequence[int],
        outputs: range | None = None,
        inputs: range | None = None,
        expert: StackedExpert | None = None,
    ) -> Any:
        place = self._find(name, shape[0], range(shape[0]) if outputs is None else outputs)
        own = StackedExpert(place.expert, self._count, self._stacking.transposed, place.gates)
        matrix = self._stored.packed(place.name, (place.outputs, shape[1]), place.rows, inputs, own)
        return matrix and matrix.rows(place.step)

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        whole = (*index, slice(None), slice(None))
        rows, *others = [range(size)[i] for size, i in zip(shape, whole, strict=False)]
        place, order = self._find(name, shape[0], rows), -1 if self._stacking.transposed else 1
        tensor = self._stored.read(
            place.name,
            [self._count, *[place.outputs, *shape[1:]][::order]],
            range(place.expert, place.expert + 1),
            *[place.rows, *others][::order],
        )[0]
        return (tensor.t() if self._stacking.transposed else tensor)[place.step]

    def _find(self, name: str, outputs: int, rows: range) -> _Place:
        found = _APART.fullmatch(name)
        assert found
        (stem, expert, projection, kind), step, gates = found.groups(), slice(None), None
        if projection != "down" and self._is_gated:
            is_up = projection == "up"
            if self._stacking.interleaved:
                rows, step = range(2 * rows.start, 2 * rows.stop), slice(int(is_up), None, 2)
            elif is_up:
                rows = range(outputs + rows.start, outputs + rows.stop)
            gates = slice(0, None, 2) if self._stacking.interleaved else slice(outputs)
            projection, outputs = "gate_up", 2 * outputs
        stack = f"{stem}.{projection}_proj{'_bias' if kind == 'bias' else ''}"
        return _Place(stack, int(expert), outputs, rows, step, gates)
