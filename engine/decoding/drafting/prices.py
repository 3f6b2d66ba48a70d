"""What drafted tokens add to a step's time, learnt from the steps that the engine runs."""

from collections import deque
from statistics import median_low
from typing import NamedTuple

_ASSUMED_PRICE = 0.2  # at most; it is low so that a size which has not been measured gets tried
_HIGHEST_PRICE = 1.5  # one stalled step must not rule a size out for long
_TRUSTED_WEIGHT, _MEMORY = 2, 16  # in measurements of one size
_HALF_LIFE_STEPS = 512  # of a measurement, so that a size which looked dear is tried again
_BASELINE_LIFE_STEPS = 64  # contexts grow, and plain steps grow slower with them


class _Measured(NamedTuple):
    price: float
    weight: float
    step: int


class DraftPrices:
    """A price is the time of one drafted token over that of one token of a plain step.

    It is near 0 where a step waits for memory, and near 1 where it waits for arithmetic. So it is
    also the chance of being kept at which a guess breaks even. Each step with drafts is compared
    with the plain steps just before it, which cancels the contexts' lengths and the machine's load.
    """

    def __init__(self) -> None:
        self._measured: dict[tuple[int, int], _Measured] = {}  # by the sizes of decodes and drafts
        self._assumed: dict[int, float] = {}  # by the size of decodes
        self._plain_times: deque[float] = deque(maxlen=3)  # for each token
        self._plain_size = 0
        self._plain_step = self._step = 0

    def has_baseline(self, num_plain: int) -> bool:
        """Whether a step with this many tokens of its own could be compared with plain ones."""
        is_fresh = self._step - self._plain_step < _BASELINE_LIFE_STEPS
        return is_fresh and len(self._plain_times) > 1 and self._is_like_baseline(num_plain)

    def slowdown(self, num_plain: int, num_drafted: int) -> float:
        """The time of a step with drafts over its time without them."""
        plain_class = _size_class(num_plain)
        price, weight = self._recall((plain_class, _size_class(num_drafted)))
        assumed = self._assumed.get(plain_class, _ASSUMED_PRICE)
        price = assumed + (price - assumed) * min(1.0, weight / _TRUSTED_WEIGHT)
        return 1 + price * num_drafted / num_plain

    def observe(self, num_plain: int, num_drafted: int, seconds: float) -> None:
        self._step += 1
        if not num_drafted:
            if not self._is_like_baseline(num_plain):
                self._plain_times.clear()
                self._plain_size = num_plain
            self._plain_times.append(seconds / num_plain)
            self._plain_step = self._step
        elif self._plain_times and (token_s := median_low(self._plain_times)) > 0:
            seen = min(max(0.0, (seconds / token_s - num_plain) / num_drafted), _HIGHEST_PRICE)
            size = _size_class(num_plain), _size_class(num_drafted)
            price, weight = self._recall(size)
            price += (seen - price) / (weight + 1)
            self._measured[size] = _Measured(price, min(weight + 1, _MEMORY), self._step)
            # Where one size is cheap, the others must look as cheap, or they would never be tried.
            self._assumed[size[0]] = min(price, _ASSUMED_PRICE)

    def forget_baseline(self) -> None:
        self._plain_times.clear()

    def _is_like_baseline(self, num_plain: int) -> bool:
        return 8 * abs(num_plain - self._plain_size) <= self._plain_size

    def _recall(self, size: tuple[int, int]) -> tuple[float, float]:
        price, weight, step = self._measured.get(size, (0.0, 0.0, 0))
        return price, weight * 0.5 ** ((self._step - step) / _HALF_LIFE_STEPS)


def _size_class(count: int) -> int:
    """Its two leading bits: 1, 2, 3, 4-5, 6-7, 8-11, 12-15 and so on."""
    dropped = max(0, count.bit_length() - 2)
    return count >> dropped << dropped
