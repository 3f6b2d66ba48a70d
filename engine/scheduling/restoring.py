"""What the scheduler asks of the tiers under the pool. This one has none."""

from shoal.engine.cache.paged_cache import PrefixHit
from shoal.engine.messages import EngineStats
from shoal.engine.scheduling.sequence import Sequence


class Restorer:
    @property
    def is_busy(self) -> bool:
        """Whether a sequence that waits will soon be able to start."""
        return False

    def is_loading(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether it is to wait for more of its prefix, while others pass."""
        return False

    def is_restoring(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether it is to wait one step for more, and keep its room in the pool."""
        return False

    def leave_queue(self, sequence: Sequence) -> None: ...

    def begin_step(self) -> None: ...

    def end_step(self, *, is_idle: bool) -> None: ...

    def stats(self) -> dict[str, int]:
        """Its fields of `EngineStats`."""
        return {}

    def count_on_from(self, earlier: EngineStats) -> None: ...


NO_TIERS = Restorer()
