"""What a pool calls a block, given its cache group and the hash of the tokens up to its end."""

from collections.abc import Hashable, Sequence
from typing import cast

from shoal.engine.cache.kinds import CacheKind
from shoal.engine.inputs import BlockHash


class BlockNames:
    """The group that keeps the most is named by bare hashes, which is what the router sees."""

    def __init__(self, groups: Sequence[CacheKind]) -> None:
        self._lead = min(range(len(groups)), key=lambda index: groups[index].order)

    def of(self, group: int, block_hash: BlockHash) -> Hashable:
        return block_hash if group == self._lead else (group, block_hash)

    def split(self, name: Hashable) -> tuple[int, BlockHash]:
        return (self._lead, name) if isinstance(name, bytes) else cast(tuple[int, BlockHash], name)
