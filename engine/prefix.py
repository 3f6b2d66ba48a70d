"""Names for the full blocks of a token sequence. Replicas and the router compute the same ones."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

BlockHash = bytes

# A client chooses the tokens, so a collision must be infeasible and not merely unlikely.
_DIGEST_BYTES = 16


def root_hash(salt: str | None = None, source_ids: Sequence[int] = ()) -> BlockHash:
    """The parent of a sequence's first block: all that its KV depends on besides its tokens."""
    salted = blake2b((salt or "").encode(), digest_size=_DIGEST_BYTES).digest()
    return child_hash(salted, source_ids)


def child_hash(parent: BlockHash, token_ids: Sequence[int]) -> BlockHash:
    return blake2b(parent + array("i", token_ids).tobytes(), digest_size=_DIGEST_BYTES).digest()


def block_hashes(
    token_ids: Sequence[int], block_size: int, salt: str | None = None
) -> list[BlockHash]:
    """One hash per full block. Each covers every token up to the end of its block."""
    hashes = [root_hash(salt)]
    for end in range(block_size, len(token_ids) + 1, block_size):
        hashes.append(child_hash(hashes[-1], token_ids[end - block_size : end]))
    return hashes[1:]
