"""Decides, once a step and for all requests together, how many tokens each may draft."""

import time
from collections.abc import Callable

from shoal.engine.decoding.drafting.acceptance import Acceptance
from shoal.engine.decoding.drafting.prices import DraftPrices
from shoal.engine.decoding.tasks import Bid
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.step import ScheduledStep

MOST_GUESSES = 31  # with the token before them, they fill one of a GPU's buckets
_LEAST_GAIN = 1.05  # in tokens a second; a smaller one may be an error of measurement
_MOST_SLOWDOWN_AMONG_TENANTS = 1.1
_LONGEST_REST_STEPS = 64
_TOKENS_PER_REST_STEP = 8


class Governor:
    """It grants the likeliest guesses, as many as give the step the most tokens a second."""

    def __init__(
        self,
        scheduler: Scheduler,
        asynchronous: bool,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.asynchronous = asynchronous
        self.takes_bids = False  # while it does not, drafters do no work at all
        self._scheduler = scheduler
        self._clock = clock
        self._prices = DraftPrices()
        self._records: dict[str, Acceptance] = {}
        self._began_at = 0.0
        self._began_ahead = self._was_plain = False
        self._num_plain = self._num_granted = 0
        self._rest_steps = self._backoff_steps = 0

    def acceptance(self, kind: str, assumed: Callable[[int], float]) -> Acceptance:
        """A record for one choice. It starts from what this kind of drafter has done for others."""
        return Acceptance(self._records.setdefault(kind, Acceptance(assumed)))

    def begin_step(self, is_ahead: bool) -> None:
        """`is_ahead` says that the last step's tokens are still on the device."""
        self._began_at, self._began_ahead, self._num_granted = self._clock(), is_ahead, 0

    def grant(self, bids: list[Bid]) -> list[int]:
        """How many guesses each may add. Everything else that the step computes is known by now."""
        counts = [0] * len(bids)
        self._num_plain, room = self._measure_room()
        if room <= 0 or not self._prices.has_baseline(self._num_plain):
            return counts
        # A bid's chances never rise, so any number of the best offers holds the start of each bid.
        offers = sorted(
            (-chance, depth, index)
            for index, bid in enumerate(bids)
            for depth, chance in enumerate(bid.chances)
        )
        sized = [(-negated, bids[index].width) for negated, _, index in offers]
        for _, _, index in offers[: self._best_count(sized, room)]:
            counts[index] += 1
            self._num_granted += bids[index].width
        return counts

    def end_step(self, step: ScheduledStep, is_ahead: bool) -> None:
        num_tokens = sum(chunk.end - chunk.start for chunk in step.chunks)
        only_decodes = 0 < num_tokens == sum(chunk.num_scored for chunk in step.chunks)
        num_plain = self._num_plain if self._num_granted else num_tokens
        if not only_decodes:
            self._prices.forget_baseline()
        elif self._num_granted or self._shows_plain_time(is_ahead):
            # A drafter may have given fewer than it was granted.
            num_drafted = max(0, num_tokens - num_plain)
            self._prices.observe(num_plain, num_drafted, self._clock() - self._began_at)
        self._was_plain = only_decodes and not self._num_granted
        self._rest_steps = self._next_rest(num_plain)
        self.takes_bids = (
            not self._rest_steps
            and not self._scheduler.waiting
            and self._prices.has_baseline(num_plain)
        )

    def _shows_plain_time(self, is_ahead: bool) -> bool:
        """A step that is planned ahead waits for the one before it, and not for itself."""
        return self._was_plain and is_ahead if self._began_ahead else not is_ahead

    def _next_rest(self, num_plain: int) -> int:
        """Bids that win nothing still cost their lookups, and on a GPU the overlap of steps."""
        if self._num_granted:
            self._backoff_steps = 0
            return 0
        if not self.takes_bids:
            return max(0, self._rest_steps - 1)
        if self.asynchronous and not self._began_ahead:
            self._backoff_steps = min(2 * self._backoff_steps + 1, _LONGEST_REST_STEPS)
            return self._backoff_steps
        return 0 if self.asynchronous else num_plain // _TOKENS_PER_REST_STEP

    def _measure_room(self) -> tuple[int, int]:
        """The tokens that the next step has without drafts, and how many nobody else could use."""
        scheduler, capacity = self._scheduler, self._scheduler.capacity
        wanting = [sequence for sequence in scheduler.running if sequence.wants_step]
        if scheduler.waiting or any(sequence.is_prefilling for sequence in wanting):
            return 0, 0
        num_plain = sum(sequence.num_uncomputed for sequence in wanting)
        # A rejected draft keeps its blocks, so every sequence must be able to grow as far as one.
        growth = (MOST_GUESSES // capacity.block_size + 2) * len(capacity.groups)
        needed = growth * len(scheduler.running) + num_plain // capacity.block_size
        if scheduler.cache.pool.num_free < needed:
            return num_plain, 0
        return num_plain, min(capacity.max_batch_tokens, capacity.max_scored_rows) - num_plain

    def _best_count(self, offers: list[tuple[float, int]], room: int) -> int:
        """`offers` are the chance and the tokens of each guess, likeliest first."""
        num_plain = self._num_plain
        is_shared = len({sequence.ticket.account for sequence in self._scheduler.running}) > 1
        best_count, best_gain = 0, _LEAST_GAIN
        num_drafted, num_expected = 0, float(num_plain)
        for count, (chance, width) in enumerate(offers, 1):
            num_drafted += width
            num_expected += chance * width
            if num_drafted > room:
                break
            slowdown = self._prices.slowdown(num_plain, num_drafted)
            if is_shared and slowdown > _MOST_SLOWDOWN_AMONG_TENANTS:
                continue
            if (gain := num_expected / num_plain / slowdown) > best_gain:
                best_count, best_gain = count, gain
        return best_count
