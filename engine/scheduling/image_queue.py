"""Decides which image is encoded next, and how far a sequence can go with those that are ready.

The images that sequences still need are put in one order. As many as fit from its start are kept
or encoded, and any other may be evicted. So the first in that order can always go on.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from shoal.engine.cache.feature_slots import FeatureKey, FeatureSlots
from shoal.engine.errors import ShoalError
from shoal.engine.images.placed import PlacedImage
from shoal.engine.plan import Ints
from shoal.engine.scheduling.sequence import Sequence, Ticket

_IDLE_S = 0.01


class ImageWork(Protocol):
    def advance(self, wait_s: float) -> bool:
        """Do one slice, and say whether it was the last. A `ShoalError` is this image's alone.

        Until its file has been read, this only waits, for `wait_s` at most.
        """

    def abandon(self) -> None: ...


# Begins the work that leaves an image's features in these slots.
ImageEncoder = Callable[[PlacedImage, Ints], ImageWork]


class _Underway(NamedTuple):
    key: FeatureKey
    slots: Ints
    work: ImageWork


class ImageQueue:
    def __init__(self, num_slots: int, encoder: ImageEncoder | None) -> None:
        self.features = FeatureSlots(num_slots)
        self.sequences: set[Sequence] = set()  # all that have images
        self.num_encoded = 0
        self._encoder = encoder
        self._underway: _Underway | None = None
        self._is_idle = False

    @property
    def is_encoding(self) -> bool:
        return self._underway is not None

    def join(self, sequence: Sequence) -> None:
        if sequence.inputs.images:
            self.sequences.add(sequence)

    def leave(self, sequence: Sequence) -> None:
        if sequence in self.sequences:
            self.sequences.remove(sequence)
            if (underway := self._underway) and not any(self._needing(underway.key)):
                self._drop(underway)

    def close(self) -> None:
        if self._underway:
            self._drop(self._underway)

    def has_next(self, sequence: Sequence) -> bool:
        """Whether the next image that it comes to, if there is any, is ready."""
        upcoming = next(_upcoming(sequence), None)
        return upcoming is None or upcoming[0] in self.features

    def reach(self, sequence: Sequence, start: int, end: int) -> int:
        """Where a chunk must stop: before features that are missing, or a run that it would cut."""
        for key, image in _upcoming(sequence):
            if image.start >= end:
                break
            if key not in self.features:
                return max(image.start, start)
            for first, stop in image.runs if image.is_bidirectional else ():
                if first < end < stop:
                    return max(first, start)
        return end

    def encode_some(self) -> list[tuple[Ticket, ShoalError]]:
        """One slice of work, between two steps. Returns the requests that it has made fail."""
        if (underway := self._underway) is None:
            return []
        try:
            is_done = underway.work.advance(_IDLE_S * self._is_idle)
        except ShoalError as error:
            self._drop(underway)
            return [(sequence.ticket, error) for sequence in self._needing(underway.key)]
        if is_done:
            self.features.publish(underway.key, underway.slots)
            self._underway = None
            self.num_encoded += 1
        return []

    def choose(self, look_up: Callable[[Sequence], object], *, is_idle: bool) -> None:
        """Once a step is filled, start on the next image. No slot is written before that step."""
        self._is_idle = is_idle
        while self._encoder and not self._underway:
            wanted = self._wanted()
            if (key := next((key for key in wanted if key not in self.features), None)) is None:
                return
            sequence, image = wanted[key]
            if not sequence.tables:  # its blocks may have been cached while it waited
                look_up(sequence)
            if _position(sequence) < image.stop:
                slots = self.features.take(image.num_tokens, wanted)
                self._underway = _Underway(key, slots, self._encoder(image, slots))

    def _wanted(self) -> dict[FeatureKey, tuple[Sequence, PlacedImage]]:
        wanted: dict[FeatureKey, tuple[Sequence, PlacedImage]] = {}
        room = self.features.count
        behind = (each for each in self.sequences if _position(each) < each.inputs.images[-1].stop)
        for sequence in sorted(behind, key=_turn):
            for key, image in _upcoming(sequence):
                if key not in wanted:
                    if (room := room - image.num_tokens) < 0:
                        return wanted
                    wanted[key] = sequence, image
        return wanted

    def _needing(self, key: FeatureKey) -> Iterator[Sequence]:
        return (each for each in self.sequences if any(own == key for own, _ in _upcoming(each)))

    def _drop(self, underway: _Underway) -> None:
        underway.work.abandon()
        self.features.give_back(underway.slots)
        self._underway = None


def feature_key(sequence: Sequence, image: PlacedImage) -> FeatureKey:
    return sequence.inputs.salt, image.digest


def _position(sequence: Sequence) -> int:
    return sequence.num_computed if sequence.tables else sequence.expected_hit


def _upcoming(sequence: Sequence) -> Iterator[tuple[FeatureKey, PlacedImage]]:
    position = _position(sequence)
    for image in sequence.inputs.images:
        if position < image.stop:
            yield feature_key(sequence, image), image


def _turn(sequence: Sequence) -> tuple[bool, float, Any]:
    """Those that hold blocks go first, and then the tenant that has had least."""
    return not sequence.tables, sequence.ticket.account.served, sequence.rank
