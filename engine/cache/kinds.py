"""What a kind of layer keeps for a sequence. The scheduler and the pool know nothing else of it."""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

N = TypeVar("N")  # a count, or an array of them


@dataclass(frozen=True, slots=True)
class CacheKind:
    """The keys and values of every token. The other kinds say how they differ from that."""

    # Whether entry p is written with token p. Then a full block is named by the tokens up to
    # its end and can be shared by prefix, and a block that is shared is copied before a write.
    follows_tokens: ClassVar[bool] = True

    def num_entries(self, num_tokens: N, num_attached: N) -> N:
        return num_tokens

    def first_needed(self, position: int) -> int:
        """The first entry that the token at this position reads. Those before it can be freed."""
        return 0

    def most_blocks(self, num_entries: int, block_size: int, max_chunk: int) -> int:
        """The most that a sequence holds at once on its way to this many entries."""
        return -(-num_entries // block_size)

    def longest_table(self, max_tokens: int, block_size: int) -> int:
        return -(-max_tokens // block_size)

    def within(self, max_tokens: int) -> "CacheKind":
        """The simplest kind that does the same for sequences no longer than this."""
        return self

    @property
    def order(self) -> tuple[bool, int]:
        """Groups are listed in this order. The first keeps the most, and speaks for all."""
        return not self.follows_tokens, 0


FULL = CacheKind()


@dataclass(frozen=True, slots=True)
class Window(CacheKind):
    """Position p attends to (p - size, p]."""

    size: int

    def first_needed(self, position: int) -> int:
        return max(0, position - self.size + 1)

    def most_blocks(self, num_entries: int, block_size: int, max_chunk: int) -> int:
        # A window, a chunk, and a part of a block at each end.
        return min(-(-num_entries // block_size), (self.size + max_chunk) // block_size + 3)

    def within(self, max_tokens: int) -> CacheKind:
        return FULL if self.size >= max_tokens else self

    @property
    def order(self) -> tuple[bool, int]:
        return False, self.size


@dataclass(frozen=True, slots=True)
class Cross(CacheKind):
    """The keys and values of a sequence's attachment, written once, when that is encoded."""

    follows_tokens: ClassVar[bool] = False

    def num_entries(self, num_tokens: N, num_attached: N) -> N:
        return num_attached


@dataclass(frozen=True, slots=True)
class State(CacheKind):
    """All that the recurrent layers remember of a sequence, which is as large at any length.

    A model has one such group at most, and it comes last.
    """

    follows_tokens: ClassVar[bool] = False

    blocks: int

    def most_blocks(self, num_entries: int, block_size: int, max_chunk: int) -> int:
        return 2 * self.blocks  # one to go on from, and one to roll back to

    def longest_table(self, max_tokens: int, block_size: int) -> int:
        return 3 * self.blocks  # on average: the state read, the one written, and one saved


def attention_kind(window: int | None) -> CacheKind:
    return Window(window) if window else FULL
