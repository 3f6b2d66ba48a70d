"""A server's models, with what each needs. Every process of the server has the same one."""

import secrets
from dataclasses import dataclass, field

from shoal.cluster.config.model import Config
from shoal.engine.cache.memory_plan import USUAL_FRACTION, Memory, usable_bytes
from shoal.engine.cache.memory_shares import MemoryNeed


@dataclass(frozen=True)
class ListedModel:
    config: Config  # with its device decided
    need: MemoryNeed | None = None
    unsized: str | None = None  # why its need is unknown
    refusal: str | None = None  # why it gets no replica at all

    @property
    def name(self) -> str:
        return self.config.names[0]


@dataclass(frozen=True)
class Lineup:
    models: list[ListedModel]
    # Of each host or GPU, for all the models together:
    memory_fraction: float | None = None
    memory_limit: int | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    def budget(self, memory: Memory, device: str) -> int:
        fraction = self.memory_fraction or USUAL_FRACTION[device]
        usable = usable_bytes(memory, fraction, device)
        return min(usable, self.memory_limit or usable)

    def alone(self, config: Config) -> Config:
        """For a model that has its host or its GPUs to itself."""
        bounds = {
            "memory_fraction": config.memory_fraction or self.memory_fraction,
            "memory_limit": config.memory_limit or self.memory_limit,
        }
        return config.model_copy(update=bounds)
