"""What two replicas say over a bulk line. Each line serves one question.

The giver makes offers. The taker answers each with the pages that it wants, and gets them in
batches. While the giver has nothing to say, it sends `StillThere`.
"""

from collections.abc import Iterable

import msgspec
import xxhash

from shoal.cluster.transport import wire
from shoal.engine.inputs import BlockHash
from shoal.engine.tiers.pages import Page, PageName

HEARTBEAT_S = 0.5
SILENCE_S = 5.0  # for a connection, a message or a batch, after which computing is the better bet
FETCH_LIMIT_S = 30.0  # for all of the pages of one offer


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class AskPrefix(_Message):
    key: str
    hashes: list[BlockHash]
    start: int  # the blocks that the taker already has
    compute: wire.Submit | None = None  # to be run, with an offer as each chunk of it is done


class AskHottest(_Message):
    key: str
    most_bytes: int


class PageOffer(_Message):
    names: list[PageName]
    length: int = 0  # the blocks after which the taker could then go on
    is_last: bool = True
    cached_tokens: int | None = None  # of a prompt that was run for the taker, once it has been


class PagesWanted(_Message):
    names: list[PageName]


class PageBatch(_Message):
    """The pages' bytes follow it."""

    names: list[PageName]
    checksum: int


class AllSent(_Message):
    """Those that were wanted and have not come have been evicted."""


class StillThere(_Message):
    pass


Question = AskPrefix | AskHottest


def checksum_of(pages: Iterable[Page]) -> int:
    """TCP's own has 16 bits, and a wrong page would be a wrong answer for all who share it."""
    digest = xxhash.xxh3_64()
    for name, data in pages:
        digest.update(b"%d:%b" % name)
        digest.update(data)
    return digest.intdigest()
