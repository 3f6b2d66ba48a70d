"""Which waiting requests go next: resumed ones at their pace, then each tenant's in turn."""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterator

from shoal.cluster.gateway.stream import Attempt, TrackedRequest
from shoal.engine.scheduling.share import FairShare

_BATCH = 64
# Resuming recomputes a whole context, so each replica starts only a few at a time.
RESUMING_PER_REPLICA = 8
_RESUMING_FOR_S = 1.0


class QueueOrder:
    def __init__(self) -> None:
        self._resuming: list[Attempt] = []

    def note_sent(self, tracked: TrackedRequest, attempt: Attempt) -> None:
        if tracked.attempts > 1 and tracked.request.num_places:
            self._resuming.append(attempt)

    def next_batch(
        self, waiting: Collection[TrackedRequest], num_replicas: int
    ) -> list[TrackedRequest]:
        """It leaves suspects out, since they wait for their trials."""
        recent = time.monotonic() - _RESUMING_FOR_S
        self._resuming = [
            attempt
            for attempt in self._resuming
            if attempt.ending is None and not attempt.has_output and attempt.sent_at > recent
        ]
        allowance = max(RESUMING_PER_REPLICA * num_replicas - len(self._resuming), 0)
        resumed = [each for each in waiting if each.attempts and not each.is_suspect]
        if len(resumed) > allowance:
            return resumed[: min(allowance, _BATCH)]
        turns: dict[FairShare, Iterator[int]] = defaultdict(itertools.count)
        new = [each for each in waiting if not each.attempts]
        new.sort(key=lambda each: next(turns[each.request.share]))
        return [*resumed, *new][:_BATCH]
