"""The memory plan that a replica would make, from the model's config alone."""

from dataclasses import dataclass, replace

from shoal.engine.cache.memory_plan import Footprint, Memory, MemoryPlan, plan_memory
from shoal.engine.settings import EngineSettings
from shoal.worker.devices.choice import open_device
from shoal.worker.devices.cuda import DRIVER_BYTES, nccl_bytes
from shoal.worker.loading.config import read_config
from shoal.worker.loading.head_files import HeadFiles
from shoal.worker.loading.text_files import fetch_model
from shoal.worker.loading.weights import weights_at_hand
from shoal.worker.models import as_blueprint_reads, decide, draw_blueprint
from shoal.worker.models.heads.choice import with_head
from shoal.worker.models.interface import Blueprint
from shoal.worker.vision.choice import with_tower


@dataclass(frozen=True, slots=True)
class Forecast:
    blueprint: Blueprint
    footprints: list[Footprint]
    memories: list[Memory]
    memory_plan: MemoryPlan

    def plan_within(self, limit: int) -> MemoryPlan:
        """The plan under a `memory_limit`. Raises `SetupError` if there is none."""
        settings = self.blueprint.settings.model_copy(update={"memory_limit": limit})
        return plan_memory(settings, self.blueprint.context, self.footprints, self.memories)


def forecast(settings: EngineSettings, device_memory: int | None = None) -> Forecast:
    """For this machine, or for devices (GPUs, unless the settings say not) of a given size."""
    trust, size = settings.trust_remote_code, settings.num_ranks
    folder = fetch_model(settings, weights=False, tokenizer=False)
    config = read_config(folder, trust, settings.hf_overrides)
    if device_memory is not None and settings.device == "auto":
        settings = settings.model_copy(update={"device": "cuda"})
    settings = decide(settings, config)
    stored = weights_at_hand(folder)
    own = stored and as_blueprint_reads(stored, config, settings)
    head = HeadFiles.open(settings, weights=False)
    blueprint = with_head(draw_blueprint(config, settings), own, head)
    blueprint = with_tower(blueprint, config, folder, stored)
    if device_memory is None:
        memory = open_device(settings.device, 0).memory()
    else:
        memory = Memory(device_memory, device_memory)
    footprints = [blueprint.footprint(rank) for rank in range(size)]
    memories = [replace(memory, name="the host")] * size
    if settings.device == "cuda":
        runtime = DRIVER_BYTES + nccl_bytes(settings)
        footprints = [replace(footprint, runtime=runtime) for footprint in footprints]
        memories = [replace(memory, name=f"rank {rank}'s GPU") for rank in range(size)]
    plan = plan_memory(settings, blueprint.context, footprints, memories)
    return Forecast(blueprint, footprints, memories, plan)
