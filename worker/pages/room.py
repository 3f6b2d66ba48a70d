"""How much host memory each rank gives to blocks."""

from shoal.engine.cache.memory_plan import format_size
from shoal.engine.errors import SetupError
from shoal.engine.plan import Capacity
from shoal.engine.settings import PASSAGE_BYTES, EngineSettings

_HOST_SHARE = 0.25  # of a host's free memory, for all of its GPUs together


def tier_bytes(settings: EngineSettings, pool_bytes: int, host_bytes: int) -> int:
    """0 for none. `host_bytes` is a GPU's part of the memory that its host has free."""
    offload = settings.kv_offload
    if not settings.prefix_caching:
        if offload.memory or offload.disk:
            raise SetupError("kv_offload needs prefix_caching, which gives blocks their names")
        return 0
    if settings.device == "cpu":
        return offload.memory or 0
    if offload.memory is None:  # pinning takes about a second for each few GiB
        return min(2 * pool_bytes, int(_HOST_SHARE * host_bytes))
    if offload.memory > host_bytes:
        raise SetupError(
            f"kv_offload: memory is {format_size(offload.memory)} for each rank, and the host has "
            f"{format_size(host_bytes)} free for each; lower it"
        )
    return offload.memory


def num_slots(settings: EngineSettings, capacity: Capacity, size: int, block_bytes: int) -> int:
    """There is always room for two pages."""
    size = max(size, settings.kv_offload.least_memory) or PASSAGE_BYTES
    return max(size // block_bytes, 2 * max(capacity.state_blocks, len(capacity.groups)))
