"""An image as a request carries it: its bytes, and the tokens that stand for it."""

from dataclasses import dataclass, field
from hashlib import sha256

Run = tuple[int, int]  # the first of some consecutive tokens, and the one after the last


@dataclass(frozen=True, slots=True)
class PlacedImage:
    data: bytes = field(repr=False)  # a file
    digest: bytes  # of `data`
    runs: tuple[Run, ...]  # the tokens that take its features, one each and in order
    # Rows and columns, if its tokens rotate by their place in it. It then has one run.
    grid: tuple[int, int] | None = None
    is_bidirectional: bool = False  # whether a token attends to the rest of its run
    is_processed: bool = False  # then `data` is a processor's tensors, as safetensors

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def stop(self) -> int:
        return self.runs[-1][1]

    @property
    def num_tokens(self) -> int:
        return sum(stop - start for start, stop in self.runs)

    @property
    def rotary_shift(self) -> int:
        """Later tokens rotate as if it were only as long as its longer side."""
        return max(self.grid) - self.num_tokens if self.grid else 0

    @property
    def mark(self) -> bytes:
        """All that decides its tokens' KV, for the name of the block in which it starts."""
        return self.digest + repr((self.runs, self.grid, self.is_bidirectional)).encode()


def image_digest(data: bytes) -> bytes:
    return sha256(data).digest()


def marks_by_block(images: tuple[PlacedImage, ...], block_size: int) -> dict[int, bytes]:
    marks: dict[int, bytes] = {}
    for image in images:
        block = image.start // block_size
        marks[block] = marks.get(block, b"") + image.mark
    return marks


def runs_of(positions: list[int]) -> tuple[Run, ...]:
    """Of ascending positions."""
    runs: list[Run] = []
    for position in positions:
        start = runs.pop()[0] if runs and runs[-1][1] == position else position
        runs.append((start, position + 1))
    return tuple(runs)
