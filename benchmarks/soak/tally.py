"""What a soak has seen, and whether that is a pass."""

import time
from collections import Counter, defaultdict
from contextlib import suppress
from statistics import median

import psutil

# Counters of a replica in /status. One that stays at 0 shows a feature that never ran.
COUNTERS = (
    *("cached_tokens", "preemptions", "host_tokens", "disk_tokens", "damaged_pages"),
    *("fetched_tokens", "failed_fetches", "handovers", "warmed_bytes"),
)
MOST_GROWTH = 0.1


class Tally:
    def __init__(self):
        self.fault = "no fault"
        self.outcomes = Counter()
        self.refusals = 0
        self._moves = {}  # by router
        self._started_at = time.monotonic()
        self._faults = Counter()
        self._pauses = defaultdict(float)
        self._replicas = {}
        self._seen = Counter()
        self._memory = defaultdict(list)

    def note_answer(self, outcome, *, is_adapted):
        self.outcomes[outcome] += 1
        self._seen["answers with the adapter"] += is_adapted and outcome == "same"

    def note_pause(self, seconds):
        self._pauses[self.fault] = max(self._pauses[self.fault], seconds)

    def note_status(self, status):
        self._replicas |= {each.id: each for each in status.replicas if each.state != "starting"}
        self._moves[status.router.pid] = status.router.moves
        ranks = {len(each.ranks) for each in status.replicas if each.running}
        self._seen["looks at mixed rank counts"] += len(ranks) > 1

    def note_recovery(self, layout, processes, seconds):
        self._faults[self.fault] += 1
        self._memory[layout].append(mebibytes := _memory_mib(processes))
        print(
            f"{self._faults.total():4} {self.fault:28}{layout:10}{seconds:6.1f} s"
            f"{mebibytes:6.0f} MiB{self.outcomes.total():7} requests",
            flush=True,
        )

    def features(self):
        replicas = list(self._replicas.values())
        counts = {name: sum(getattr(each, name) for each in replicas) for name in COUNTERS}
        counts["bytes from prefill replicas"] = sum(
            each.sent_bytes for each in replicas if each.role == "prefill"
        )
        return counts | {"rebalanced requests": sum(self._moves.values())} | self._seen

    def growth(self):
        """Of the median from the earlier half of a layout's faults to the later, at its worst."""
        halves = [(m[: len(m) // 2], m[len(m) // 2 :]) for m in self._memory.values() if len(m) > 9]
        return max((median(later) / median(earlier) - 1 for earlier, later in halves), default=0)

    def report(self, may_not_run):
        """Print the summary, and return the reasons to fail."""
        minutes = (time.monotonic() - self._started_at) / 60
        outcomes = (f"{self.outcomes[o]} {o}" for o in ("same", "cancelled", "changed", "lost"))
        print(f"\n{self._faults.total()} faults in {minutes:.1f} min: {', '.join(outcomes)}")
        print(f"{self.refusals} calls were sent again while the only gateway was replaced")
        print(f"{'fault':30}times  longest pause in a stream")
        for fault, pause_s in sorted(self._pauses.items(), key=lambda item: item[1]):
            print(f"  {fault:28}{self._faults[fault]:5}{pause_s:8.2f} s")
        features = self.features()
        print("what ran:", *(f"  {name:28}{n:12,}" for name, n in features.items()), sep="\n")
        print(f"memory, from the earlier faults to the later: {self.growth():+.1%}")
        return [
            *(f"answers were {o}" for o in ("changed", "lost") if self.outcomes[o]),
            *(f"no {name}" for name, n in features.items() if not n and not may_not_run(name)),
            *["memory grew"] * (self.growth() > MOST_GROWTH),
        ]


def _memory_mib(processes):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20
