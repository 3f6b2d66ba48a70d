"""Which rows of the ranks' buffer hold each image's features. A row is one token's."""

from collections import OrderedDict
from collections.abc import Container

import numpy as np

from shoal.engine.plan import Ints

FeatureKey = tuple[str | None, bytes]  # the salt, as for blocks, and the image's digest


class FeatureSlots:
    def __init__(self, count: int) -> None:
        self.count = count
        self._free: Ints = np.arange(count, dtype=np.int32)
        self._held: OrderedDict[FeatureKey, Ints] = OrderedDict()  # least recently used first

    def __contains__(self, key: FeatureKey) -> bool:
        return key in self._held

    def use(self, key: FeatureKey) -> Ints:
        self._held.move_to_end(key)
        return self._held[key]

    def take(self, count: int, kept: Container[FeatureKey]) -> Ints:
        """Evict what it takes. The caller has checked that there is room beside those `kept`."""
        for key in [key for key in self._held if key not in kept]:
            if len(self._free) < count:
                self.give_back(self._held.pop(key))
        taken, self._free = self._free[:count].copy(), self._free[count:]
        return taken

    def publish(self, key: FeatureKey, slots: Ints) -> None:
        self._held[key] = slots

    def give_back(self, slots: Ints) -> None:
        self._free = np.concatenate([slots, self._free])
