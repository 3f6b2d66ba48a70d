"""What the tiers need from the ranks, each of which has slots for its blocks in host memory."""

from collections.abc import Sequence
from typing import Any, Protocol

from shoal.engine.tiers.pages import Page, PageName


class TierRunner(Protocol):
    key: str  # engines whose keys are equal can use each other's pages
    num_slots: int
    keeps_evicted: bool  # otherwise the slots are only a passage to disks and other replicas
    page_sizes: list[int]  # in bytes, by kind
    bytes_worth_a_token: float  # that take as long to copy in as a token takes to compute
    asynchronous: bool

    def copy_out(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        """Copies start after the last plan, in order, and may run beside the next."""

    def copy_in(self, blocks: Sequence[int], slots: Sequence[int]) -> None: ...

    def fence(self) -> None:
        """Make the next plan wait for the copies so far."""

    def read(self, slots: Sequence[int]) -> Any:
        """Every rank's bytes, as the copies so far leave them."""

    def write(self, slots: Sequence[int], raw: Any) -> None: ...

    def to_pages(self, names: Sequence[PageName], raw: Any) -> list[Page]:
        """This and `to_raw` are safe on any thread."""

    def to_raw(self, pages: Sequence[Page]) -> Any: ...
