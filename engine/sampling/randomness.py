"""Random numbers keyed by (seed, choice, position).

There is no generator state, so batching, preemption, speculation and failover cannot shift them.
"""

import struct
from hashlib import blake2b

_WORD = struct.Struct("<Q")


class Randomness:
    """One choice's."""

    def __init__(self, seed: int, choice: int) -> None:
        self._keyed = blake2b(struct.pack("<2Q", seed % 2**64, choice), digest_size=8)

    def bits(self, position: int) -> int:
        """64 of them."""
        hasher = self._keyed.copy()
        hasher.update(_WORD.pack(position))
        bits: int = _WORD.unpack(hasher.digest())[0]
        return bits

    def uniform(self, position: int) -> float:
        """In [0, 1)."""
        return (self.bits(position) >> 11) * 2.0**-53
