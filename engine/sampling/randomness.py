"""Random numbers keyed by (seed, choice, position).

There is no generator state, so batching, preemption, speculation and failover cannot shift them.
"""

import struct
from hashlib import blake2b


def random_bits(seed: int, choice: int, position: int) -> int:
    """64 of them."""
    key = struct.pack("<3Q", seed % 2**64, choice, position)
    return int.from_bytes(blake2b(key, digest_size=8).digest(), "little")


def uniform(seed: int, choice: int, position: int) -> float:
    """In [0, 1)."""
    return (random_bits(seed, choice, position) >> 11) / 2**53
