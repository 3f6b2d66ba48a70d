"""All that decides a sequence's KV, and the names that its blocks therefore have.

Replicas and the router compute the same names.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

from shoal.engine.images.placed import PlacedImage, marks_by_block

BlockHash = bytes

# A client chooses the tokens, so a collision must be infeasible and not merely unlikely.
_DIGEST_BYTES = 16


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter, as it was when it was registered."""

    name: str
    source: str  # a folder, or HUB_NAME@COMMIT
    digest: str  # of its content, since a name can be loaded again


@dataclass(frozen=True, slots=True)
class Inputs:
    token_ids: list[int]
    attached_ids: list[int] = field(default_factory=list)  # an encoder reads them, in one step
    salt: str | None = None  # sequences share blocks only if theirs are equal
    adapter: Adapter | None = None
    images: tuple[PlacedImage, ...] = ()


def block_hashes(inputs: Inputs, block_size: int) -> list[BlockHash]:
    """One hash per full block. Each covers everything up to the end of its block."""
    hashes: list[BlockHash] = []
    extend_hashes(hashes, inputs, block_size, len(inputs.token_ids) // block_size)
    return hashes


def extend_hashes(known: list[BlockHash], inputs: Inputs, block_size: int, count: int) -> None:
    """Add to the hashes of the leading blocks until there are `count`."""
    marks = marks_by_block(inputs.images, block_size)
    for index in range(len(known), count):
        token_ids = inputs.token_ids[index * block_size : (index + 1) * block_size]
        parent = known[-1] if known else _root(inputs)
        known.append(_chain(parent + marks.get(index, b""), token_ids))


def _root(inputs: Inputs) -> BlockHash:
    salted = blake2b((inputs.salt or "").encode(), digest_size=_DIGEST_BYTES).digest()
    if inputs.adapter:
        salted = _chain(salted + inputs.adapter.digest.encode(), ())
    return _chain(salted, inputs.attached_ids)


def _chain(parent: BlockHash, token_ids: Sequence[int]) -> BlockHash:
    return blake2b(parent + array("i", token_ids).tobytes(), digest_size=_DIGEST_BYTES).digest()
