"""Decides, once a step and for all requests together, how many tokens each may draft."""

import time
from collections import Counter
from collections.abc import Callable

from shoal.engine.decoding.drafting.acceptance import Acceptance
from shoal.engine.decoding.drafting.beside_prompts import BesidePrompts
from shoal.engine.decoding.drafting.prices import DraftPrices
from shoal.engine.decoding.tasks import Bid
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import Sequence
from shoal.engine.scheduling.smoothing import is_stream
from shoal.engine.scheduling.step import ScheduledStep

MOST_GUESSES = 31  # with the token before them, they fill one of a GPU's buckets
_LEAST_GAIN = 1.05  # in tokens a second; a smaller one may be an error of measurement
_LEAST_TENANT_SPEED = 0.9  # that others' drafts leave a tenant, of its speed with none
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
        self._num_plain = self._num_granted = self._last_granted = 0
        self._rest_steps = self._backoff_steps = 0

    def acceptance(self, kind: str, assumed: Callable[[int], float]) -> Acceptance:
        """A record for one choice. It starts from what this kind of drafter has done for others."""
        return Acceptance(self._records.setdefault(kind, Acceptance(assumed)))

    def begin_step(self, is_ahead: bool) -> None:
        """`is_ahead` says that the last step's tokens are still on the device."""
        self._began_at, self._began_ahead = self._clock(), is_ahead
        self._last_granted, self._num_granted = self._num_granted, 0

    def grant(self, bids: list[Bid]) -> list[int]:
        """How many guesses each may add. Everything else that the step computes is known by now."""
        wanting = (sequence for sequence in self._scheduler.running if sequence.wants_step)
        num_unscored = sum(sequence.score_from - sequence.num_computed for sequence in wanting)
        if self._has_prompts(num_unscored):
            counts = self._grant_beside_prompts(bids)
        else:
            counts = self._grant_alone(bids, num_unscored)
        self._num_granted += sum(
            count * len(bid.sequences) for count, bid in zip(counts, bids, strict=True)
        )
        return counts

    def _grant_beside_prompts(self, bids: list[Bid]) -> list[int]:
        self._prices.forget_baseline()  # this step's time will say nothing about them
        if (beside := self._beside_prompts()) is None:
            return [0] * len(bids)
        self._num_plain, room = self._measure_room(kept_blocks=self._scheduler.backlog())
        share = room // 2  # prompts keep the other half
        return beside.grant(bids, share, self._scheduler.smoothing.longest_decoding_s)

    def _grant_alone(self, bids: list[Bid], num_unscored: int) -> list[int]:
        counts = [0] * len(bids)
        self._num_plain, room = self._measure_room(kept_tokens=num_unscored)
        if room <= 0 or not self._prices.has_baseline(self._num_plain):
            return counts
        # A bid's chances never rise, so any number of the best offers holds the start of each bid.
        offers = sorted(
            (-chance, depth, index)
            for index, bid in enumerate(bids)
            for depth, chance in enumerate(bid.chances)
        )
        guesses = [(-negated, bids[index].sequences) for negated, _, index in offers]
        for _, _, index in offers[: self._best_count(guesses, room)]:
            counts[index] += 1
        return counts

    def end_step(self, step: ScheduledStep, is_ahead: bool) -> None:
        num_scored = sum(chunk.num_scored for chunk in step.chunks)
        num_unscored = sum(chunk.end - chunk.start for chunk in step.chunks) - num_scored
        num_plain = self._num_plain if self._num_granted else num_scored
        is_plain = num_scored > 0 and not num_unscored and not self._num_granted
        if not num_scored or self._is_prompt(num_unscored):
            self._prices.forget_baseline()
        elif self._num_granted or (is_plain and self._shows_plain_time(is_ahead)):
            num_drafted = max(0, num_scored - num_plain)  # a drafter may give fewer than it won
            self._prices.observe(num_plain, num_drafted, self._clock() - self._began_at)
        self._was_plain = is_plain
        self._rest_steps = self._next_rest(num_plain)
        if self._has_prompts(num_unscored):
            self.takes_bids = self._beside_prompts() is not None
        else:
            self.takes_bids = not self._rest_steps and self._prices.has_baseline(num_plain)

    def _has_prompts(self, num_unscored: int) -> bool:
        return bool(self._scheduler.waiting) or self._is_prompt(num_unscored)

    def _beside_prompts(self) -> BesidePrompts | None:
        """None where a guess would cost more than its own time in the step."""
        scheduler = self._scheduler
        if (
            self.asynchronous  # steps would no longer overlap
            or scheduler.pacing.depth > 1  # nor would stages be even
            or scheduler.accounts.are_several  # the prompt may be another tenant's
            or scheduler.capacity.state_blocks  # a roll-back computes kept tokens again
            or scheduler.images.sequences  # an image may need a whole step
        ):
            return None
        streams = [sequence for sequence in scheduler.running if is_stream(sequence)]
        if not streams or streams[0].attached_len:  # an encoder's input may need one too
            return None
        if (costs := scheduler.smoothing.costs()) is None:
            return None
        beside = BesidePrompts(costs, [sequence.num_computed for sequence in streams])
        return beside if beside.may_pay else None

    def _is_prompt(self, num_unscored: int) -> bool:
        """A recurrent model computes a few of the last draft's tokens again, after a roll-back."""
        return num_unscored > self._last_granted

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

    def _measure_room(self, *, kept_tokens: int = 0, kept_blocks: int = 0) -> tuple[int, int]:
        """The tokens that the next step scores anyway, and how many more the decodes leave."""
        scheduler, capacity = self._scheduler, self._scheduler.capacity
        wanting = [sequence for sequence in scheduler.running if sequence.wants_step]
        num_plain = sum(len(sequence.token_ids) - sequence.score_from for sequence in wanting)
        num_tokens = num_plain + kept_tokens
        # A rejected draft keeps its blocks, so every sequence must be able to grow as far as one.
        blocks_each = MOST_GUESSES // capacity.block_size + 2
        growth = blocks_each * len(capacity.groups) + 2 * capacity.state_blocks
        if scheduler.cache.pool.num_free - kept_blocks < growth * len(scheduler.running):
            return num_plain, 0
        spare = capacity.max_batch_tokens - num_tokens, capacity.max_scored_rows - num_plain
        return num_plain, min(spare)

    def _best_count(self, guesses: list[tuple[float, list[Sequence]]], room: int) -> int:
        """Each guess is its chance and the sequences that would take it, likeliest first."""
        num_plain = self._num_plain
        widths = Counter(sequence.ticket.share.tenant for sequence in self._scheduler.running)
        speedups = dict.fromkeys(widths, 1.0)  # in tokens a step
        best_count, best_gain = 0, _LEAST_GAIN
        num_drafted, num_expected = 0, float(num_plain)
        for count, (chance, sequences) in enumerate(guesses, 1):
            width, tenant = len(sequences), sequences[0].ticket.share.tenant
            if (num_drafted := num_drafted + width) > room:
                break
            num_expected += chance * width
            speedups[tenant] += chance * width / widths[tenant]
            slowdown = self._prices.slowdown(num_plain, num_drafted)
            gain = num_expected / num_plain / slowdown
            if gain > best_gain and min(speedups.values()) >= _LEAST_TENANT_SPEED * slowdown:
                best_count, best_gain = count, gain
        return best_count
