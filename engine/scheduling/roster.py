"""The sequences that wait and those that run, and their moves between the two."""

from bisect import bisect_left, insort
from operator import attrgetter

from shoal.engine.cache.paged_cache import PagedCache, PrefixHit
from shoal.engine.plan import Capacity
from shoal.engine.scheduling.fairness import Accounts
from shoal.engine.scheduling.image_queue import ImageEncoder, ImageQueue
from shoal.engine.scheduling.restoring import NO_TIERS
from shoal.engine.scheduling.sequence import Sequence, Ticket, by_rank
from shoal.engine.scheduling.smoothing import Smoothing, StepBudget

wants_step = attrgetter("wants_step")


class Roster:
    def __init__(
        self,
        capacity: Capacity,
        cache: PagedCache,
        max_running: int,
        admission_margin: float,
        image_encoder: ImageEncoder | None,
    ) -> None:
        self.capacity, self.cache = capacity, cache
        self.running: dict[Sequence, None] = {}  # they hold blocks
        self.waiting: list[Sequence] = []  # by rank
        self.num_running_requests = self.num_steps = self.num_preemptions = 0
        self.margin = int(admission_margin * capacity.num_blocks)  # that a new request leaves free
        size = capacity.block_size
        self.accounts = Accounts(
            max_running, capacity.num_blocks * size, capacity.state_blocks * size
        )
        self.images = ImageQueue(capacity.feature_slots, image_encoder)
        self.tiers = NO_TIERS
        self.smoothing = Smoothing()
        self._max_running = max_running

    def step_budget(self) -> StepBudget:
        width = min(len(self.running) + len(self.waiting), self._max_running)
        return self.smoothing.budget(self.running, width)

    def lacks_place(self, ticket: Ticket) -> bool:
        return not ticket.num_running and self.num_running_requests >= self._max_running

    def look_up(self, sequence: Sequence) -> PrefixHit:
        hit = self.cache.lookup(sequence)
        sequence.expected_hit = hit.num_blocks * self.capacity.block_size
        return hit

    def join_queue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=by_rank)

    def leave_queue(self, sequence: Sequence) -> None:
        del self.waiting[bisect_left(self.waiting, sequence.rank, key=by_rank)]
        self.tiers.leave_queue(sequence)

    def start(self, sequence: Sequence) -> None:
        self.running[sequence] = None
        if not sequence.ticket.num_running:
            self.num_running_requests += 1
            self.accounts.note_running(sequence.ticket, 1)
        sequence.ticket.num_running += 1

    def stop(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        del self.running[sequence]
        sequence.ticket.num_running -= 1
        if not sequence.ticket.num_running:
            self.num_running_requests -= 1
            self.accounts.note_running(sequence.ticket, -1)

    def preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        self.requeue(sequence)

    def requeue(self, sequence: Sequence) -> None:
        self.stop(sequence)
        sequence.last_step = self.num_steps  # and so it is not readmitted within this step
        self.join_queue(sequence)
