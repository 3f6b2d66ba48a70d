"""Turns a model's tensor-parallel plan into each rank's cuts, along whole heads."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from shoal.worker.models.sharding import Heads, scaled, split_heads, split_width
from shoal.worker.models.stock.assembly import linear_shape
from shoal.worker.models.stock.attention import AttentionCall
from shoal.worker.models.stock.layers import Cut

# Styles under which the module between two projections works on a part of the width.
_OPEN_STYLES = {"colwise", "rowwise", "unit_colwise", "unit_rowwise"}


@dataclass(frozen=True, slots=True)
class Planned:
    """A linear layer that the plan divides."""

    name: str
    by_outputs: bool
    width: int  # of the side that is divided
    open: bool


Units = Mapping[str, Sequence[Planned]]


class Splitter:
    """Sibling projections, such as an MLP's, are a unit: they are cut alike or not at all."""

    def __init__(
        self,
        model: PreTrainedModel,
        calls: Sequence[AttentionCall],
        skipped: Collection[str],
        size: int,
    ) -> None:
        self._size = size
        self._calls = {call.module: call for call in calls}
        self._units: dict[str, list[Planned]] = defaultdict(list)
        plan = model.tp_plan or {}
        for name, module in model.named_modules():
            style = str(plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name), ""))
            shape, by_outputs = linear_shape(module), "colwise" in style
            if shape and (by_outputs or "rowwise" in style) and name not in skipped:
                planned = Planned(name, by_outputs, shape[not by_outputs], style in _OPEN_STYLES)
                self._units[name.rpartition(".")[0]].append(planned)
        self._units.pop("", None)  # the output projection, which is always split
        self.open_units: Units = {
            unit: layers
            for unit, layers in self._units.items()
            if all(layer.open for layer in layers)
            and {layer.by_outputs for layer in layers} == {True, False}
            and (unit in self._calls or len({layer.width for layer in layers}) == 1)
        }

    @property
    def has_plan(self) -> bool:
        return bool(self._units)

    def cuts(self, rank: int, opened: Collection[str]) -> dict[str, Cut]:
        """In a unit that is not opened, the weights are still divided but the work is whole."""
        cuts = {}
        for unit, layers in self._units.items():
            parts = None
            if unit in opened and unit in self._calls:
                parts = self._by_heads(self._calls[unit], layers, rank)
            hidden = unit not in opened or (unit in self._calls and parts is None)
            parts = parts or [split_width(layer.width, self._size)[rank] for layer in layers]
            for layer, part in zip(layers, parts, strict=True):
                outputs, inputs = (part, None) if layer.by_outputs else (None, part)
                cuts[layer.name] = Cut(outputs, inputs, hidden)
        return cuts

    def heads(self, call: AttentionCall, cuts: Mapping[str, Cut], rank: int) -> Heads:
        """The heads that attention sees under these cuts."""
        layers = self._units.get(call.module)
        if layers and not cuts[layers[0].name].hidden:
            return split_heads(call.query_heads, call.kv_heads, self._size)[rank]
        return Heads(range(call.query_heads), range(call.kv_heads))

    def _by_heads(
        self, call: AttentionCall, layers: Sequence[Planned], rank: int
    ) -> list[range] | None:
        if self._size > call.query_heads:
            return None
        own, parts = split_heads(call.query_heads, call.kv_heads, self._size)[rank], []
        kv_widths = (call.kv_heads * call.key_dim, call.kv_heads * call.value_dim)
        for layer in layers:
            if layer.by_outputs and layer.width in kv_widths:
                parts.append(scaled(own.kv, layer.width // call.kv_heads))
            elif layer.width % call.query_heads == 0:
                parts.append(scaled(own.queries, layer.width // call.query_heads))
            else:
                return None
        return parts
