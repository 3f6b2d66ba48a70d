"""Every name under which an adapter may change one expert: on its own, or in a stack of all."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.worker.kernels.low_rank.sites import StoredPart, end_to_end


@dataclass(frozen=True, slots=True)
class ExpertParts:
    """Of the routed experts of one mixture, which lie under `module`."""

    module: str
    count: int
    hidden: int
    width: int
    is_gated: bool
    is_interleaved: bool = False  # as in `Stacking`

    def opening(self, expert: int, own: range) -> Sequence[StoredPart]:
        """Its outputs are these gates, and then what they multiply."""
        factors, inputs = 1 + self.is_gated, range(self.hidden)
        stack = f"{self.module}.{'gate_up' if self.is_gated else 'up'}_proj"
        whole, width = range(factors * self.width), self.width
        apart, stacked = [], []
        for index, name in enumerate(("gate_proj", "up_proj")[-factors:]):
            module = f"{self.module}.{expert}.{name}"
            apart.append(StoredPart(f"{module}.weight", (width, self.hidden), own, inputs))
            rows = whole[index::factors] if self.is_interleaved else whole[index * width :]
            part = StoredPart(stack, (len(whole), self.hidden), rows[own.start : own.stop], inputs)
            stacked.append(part._replace(expert=(expert, self.count)))
        return [*end_to_end(apart), *end_to_end(stacked)]

    def closing(self, expert: int, outputs: range, inputs: range) -> Sequence[StoredPart]:
        name, shape = f"{self.module}.{expert}.down_proj.weight", (self.hidden, self.width)
        apart = StoredPart(name, shape, outputs, inputs)
        return apart, apart._replace(name=f"{self.module}.down_proj", expert=(expert, self.count))
