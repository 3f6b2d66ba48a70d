"""What a benchmark sends, and when."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True, slots=True)
class BenchRequest:
    prompt_ids: list[int]
    output_tokens: int
    start_s: float = 0.0  # after the run begins
    text: str | None = None  # in place of `prompt_ids`
    # Makes the next turn of a conversation, given the tokens that this prompt turned out to have.
    follow: "Callable[[int], BenchRequest] | None" = None
    later_turns: int = 0


@dataclass(frozen=True, slots=True)
class Workload:
    requests: int
    prompt_tokens: tuple[int, int]  # least and most, after the shared prefix
    output_tokens: tuple[int, int]
    shared_prefix: int = 0
    concurrency: int | None = None  # None sends each request on time, however many are open
    rate: float | None = None  # Poisson arrivals per second; None has all ready at once

    @property
    def calls(self) -> int:
        return self.requests

    def jobs(self, token_ids: range) -> list[BenchRequest]:
        """Lengths and times are the same on every run. Tokens never are, so no cache has them."""
        shape, timing, content = random.Random(0), random.Random(0), random.Random()
        gaps = (timing.expovariate(self.rate) if self.rate else 0 for _ in range(self.requests - 1))
        prefix = content.choices(token_ids, k=self.shared_prefix)
        jobs = []
        for start_s in accumulate(gaps, initial=0.0):
            own = content.choices(token_ids, k=shape.randint(*self.prompt_tokens))
            jobs.append(BenchRequest(prefix + own, shape.randint(*self.output_tokens), start_s))
        return jobs


PRESETS = {
    "single": Workload(3, (128, 128), (128, 128), concurrency=1),
    "chat": Workload(64, (32, 256), (32, 160), concurrency=32),
    "prefix": Workload(48, (16, 48), (32, 32), shared_prefix=1024, concurrency=16),
}

WARM_UP = Workload(8, (16, 96), (8, 8), concurrency=8)
