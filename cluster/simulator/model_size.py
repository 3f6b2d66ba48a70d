"""What a model's config says of the work in a step, and of the room for KV."""

from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from shoal.engine.cache.kinds import FULL
from shoal.engine.cache.memory_plan import Memory, plan_memory
from shoal.engine.errors import SetupError
from shoal.engine.plan import Capacity
from shoal.engine.settings import EngineSettings

if TYPE_CHECKING:
    from shoal.worker.forecast import Forecast
    from shoal.worker.models.interface import Blueprint
    from shoal.worker.models.sublayers.interface import Architecture

_BOUNDLESS = 1 << 60
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


@dataclass(frozen=True)
class ModelSize:
    """A whole replica's, with whatever its ranks hold twice counted twice."""

    dtype: str
    parameters: float
    weight_bytes: float
    kv_bytes: float  # of one token
    attention_width: float  # query heads times their size, over all layers
    expert_parameters: float = 0
    expert_share: float = 1  # that one token uses
    context: int | None = None
    capacity: Capacity | None = None  # as a replica would plan it, if the model fits
    notes: tuple[str, ...] = ()

    @property
    def active_parameters(self) -> float:
        return self.parameters - self.expert_parameters * (1 - self.expert_share)


LLAMA_8B = ModelSize("bfloat16", 8.03e9, 2 * 8.03e9, 32 * 2 * 1024 * 2, 32 * 4096)


def measure_model(settings: EngineSettings, device_memory: int) -> ModelSize:
    """Raises `SetupError` if the config is out of reach, or is of a model that cannot be served."""
    from shoal.worker.forecast import forecast  # it imports torch

    # A model that does not fit has a size all the same.
    open_ended = dict.fromkeys(("num_blocks", "kv_memory", "max_model_len"))
    roomy = forecast(settings.model_copy(update=open_ended), _BOUNDLESS)
    blueprint, ranks = roomy.blueprint, range(settings.num_ranks)
    footprints = [blueprint.footprint(rank) for rank in ranks]
    weight_bytes = sum(footprint.weights for footprint in footprints)
    head_dim = blueprint.kv_width(0) / len(blueprint.heads[0].kv)
    query_heads = sum(len(heads.queries) for heads in blueprint.heads[: blueprint.size])
    groups, capacity = blueprint.layout.groups, None
    notes = [f"Note: {note}." for note in blueprint.notes]
    if set(groups) != {FULL}:
        notes.append("Every layer is simulated as full attention over the prompt and the output.")
    if settings.pipeline_parallel > 1:
        notes.append("Stages are simulated as more ranks of one, so real steps take longer.")
    if groups != blueprint.context.groups:
        notes.append("Recurrent state is not simulated, so fewer requests fit a real pool.")
    try:
        capacity = replace(_plan(settings, roomy, device_memory), groups=groups)
    except SetupError as error:
        notes.append(f"A real replica would not start: {error}.")
    return ModelSize(
        settings.quantization or ("quantized" if blueprint.scheme else blueprint.settings.dtype),
        _bytes_as_floats(blueprint) / blueprint.dtype.itemsize,
        weight_bytes,
        sum(footprint.per_slot for footprint in footprints) * len(groups),
        query_heads * head_dim * len(blueprint.layout.places),
        *_experts(blueprint),
        context=blueprint.context.max_len,
        capacity=capacity,
        notes=tuple(notes),
    )


def _bytes_as_floats(blueprint: "Blueprint") -> int:
    from shoal.worker.formats import format_for

    plain = copy(blueprint)
    plain.scheme, plain.format = None, format_for(None, blueprint.dtype)
    return sum(plain.footprint(rank).weights for rank in range(plain.settings.num_ranks))


def _plan(settings: EngineSettings, roomy: "Forecast", device_memory: int) -> Capacity:
    footprints, memories = [], []
    for rank, usage in enumerate(roomy.memory_plan.usage):
        footprints.append(replace(roomy.blueprint.footprint(rank), runtime=usage.runtime))
        name = f"rank {rank}'s GPU" if settings.device == "cuda" else "the host"
        memories.append(Memory(device_memory, device_memory, name=name))
    # The rotary scaling that a longer context needs was not asked of this blueprint.
    context = replace(roomy.blueprint.context, extensible=True)
    return plan_memory(settings, context, footprints, memories).capacity


def _experts(blueprint: "Blueprint") -> tuple[float, float]:
    """The parameters that are in routed experts, and the share of those that a token uses."""
    if architecture := getattr(blueprint, "architecture", None):
        return _fused_experts(architecture)
    config = getattr(blueprint, "config", None)
    text_config = config and config.get_text_config(decoder=True)
    chosen = [count for key in _EXPERTS_PER_TOKEN if (count := getattr(text_config, key, None))]
    if config is None or not chosen or not isinstance(chosen[0], int):
        return 0, 1

    from shoal.worker.models.stock import internals
    from shoal.worker.models.stock.assembly import build_empty

    model = build_empty(config, blueprint.dtype, blueprint.settings.trust_remote_code)
    mixtures = [module for module in model.modules() if internals.is_experts(module)]
    weights = [weight for module in mixtures for weight in module.parameters()]
    if not weights:
        return 0, 1
    return sum(weight.numel() for weight in weights), min(chosen[0] / len(weights[0]), 1)


def _fused_experts(architecture: "Architecture") -> tuple[float, float]:
    from shoal.worker.models.sublayers.fork import ForkPlan
    from shoal.worker.models.sublayers.mixture import MixturePlan

    bodies = [part.body for part in architecture.sublayers]
    bodies += [body.second.body for body in bodies if isinstance(body, ForkPlan)]
    mixtures = [body for body in bodies if isinstance(body, MixturePlan)]
    columns = sum(each.width * each.router.rule.routed for each in mixtures)
    used = sum(each.width * each.router.rule.chosen for each in mixtures)
    return 3 * architecture.config.hidden_size * columns, used / columns if columns else 1
