"""Costs and sizes for a simulation, worked out from a model and a device, and said in words."""

from dataclasses import dataclass

from shoal.cluster.simulator.cost import CostModel
from shoal.cluster.simulator.model_size import LLAMA_8B, ModelSize, measure_model
from shoal.engine.cache.memory_plan import GIB, format_size
from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings

DEFAULT_CACHE_TOKENS = 10**6
DEFAULT_BATCH_TOKENS = 8192
_DISK_BYTES_PER_S = 5e9


@dataclass(frozen=True)
class AssumedDevice:
    """One GPU, or one replica's share of a host. The rates are sustained ones, not peaks."""

    kind: str
    memory: int
    bytes_per_s: float
    tflops: float
    host_bytes_per_s: float  # copied in from host memory
    network_bytes_per_s: float  # of a whole replica


DEVICES = {
    "cuda": AssumedDevice("cuda", 80 * GIB, 2.3e12, 500, 25e9, 10e9),
    "cpu": AssumedDevice("cpu", 16 * GIB, 50e9, 0.5, 10e9, 1e9),
}


@dataclass(frozen=True)
class Assumptions:
    model: str | None  # whose config was read
    context: int | None  # of that model
    device: AssumedDevice
    cost: CostModel
    cache_tokens: int
    host_tokens: int
    disk_tokens: int
    max_batch_tokens: int
    notes: list[str]


def assume(
    settings: EngineSettings,
    model: str | None,
    device: AssumedDevice,
    given: CostModel,
    cache_tokens: int | None,
    host_tokens: int | None = None,
) -> Assumptions:
    """The keys that `given` sets, and the counts of tokens, beat what the model implies."""
    settings = settings.model_copy(update={"device": device.kind})
    size, model_note = _size(settings, model, device)
    count = settings.num_ranks if device.kind == "cuda" else 1  # CPU ranks share a host
    derived = _derive_cost(size, device, count)
    overrides = given.model_dump(exclude_unset=True)
    if "step_s" in overrides:  # a measured step has read its experts
        derived["experts_s"] = 0
    cost = CostModel(**derived | overrides)
    tokens, source = _cache_tokens(settings, size, cache_tokens)
    if host_tokens is None:
        host_tokens = _host_tokens(settings, size, tokens)
    disk_tokens = int((settings.kv_offload.disk or 0) / size.kv_bytes)
    planned_step = size.capacity.max_batch_tokens if size.capacity else DEFAULT_BATCH_TOKENS
    step_tokens = settings.max_batch_tokens or planned_step
    notes = [
        model_note,
        _describe_device(device, count),
        _describe_cost(cost, [key for key in derived if key in overrides]),
        f"KV pool: {tokens:,} tokens a replica, {source}. Step: {step_tokens:,} tokens.",
        f"Tiers: {host_tokens:,} tokens a replica in host memory, and {disk_tokens:,} on disk.",
        *size.notes,
    ]
    read = None if size is LLAMA_8B else model
    return Assumptions(
        read, size.context, device, cost, tokens, host_tokens, disk_tokens, step_tokens, notes
    )


def _size(
    settings: EngineSettings, model: str | None, device: AssumedDevice
) -> tuple[ModelSize, str]:
    stand_in = "Model: a stand-in of 8B parameters in bfloat16"
    if model is None:
        return LLAMA_8B, f"{stand_in}. Name your own with --model or --config."
    try:
        size = measure_model(settings, device.memory)
    except SetupError as error:
        return LLAMA_8B, (
            f"{stand_in}, NOT {model}, whose size is unknown: {error}. "
            "Give --model a folder with its config.json, or give --cost."
        )
    active = f" ({_count(size.active_parameters)} for each token)" * bool(size.expert_parameters)
    held = ", whose ranks hold" if settings.num_ranks > 1 else ", with"
    return size, (
        f"Model: {model}{held} {_count(size.parameters)} parameters{active} in {size.dtype} and "
        f"{format_size(size.kv_bytes)} of KV a token."
    )


def _derive_cost(size: ModelSize, device: AssumedDevice, count: int) -> dict[str, float]:
    bytes_per_s, flops = count * device.bytes_per_s, count * device.tflops * 1e12
    weights_s, in_experts = (
        size.weight_bytes / bytes_per_s,
        size.expert_parameters / size.parameters,
    )
    seconds = {
        "step_s": weights_s * (1 - in_experts),
        "experts_s": weights_s * in_experts,
        "token_s": 2 * size.active_parameters / flops,
        "context_token_s": size.kv_bytes / bytes_per_s,
        "token_pair_s": 4 * size.attention_width / flops,
        "host_token_s": size.kv_bytes / (count * device.host_bytes_per_s),
        "disk_token_s": size.kv_bytes / _DISK_BYTES_PER_S,
        "peer_token_s": size.kv_bytes / device.network_bytes_per_s,
    }
    # More digits would claim a precision that this arithmetic lacks.
    rounded = {key: float(f"{value:.2g}") for key, value in seconds.items()}
    return rounded | {"expert_share": size.expert_share}


def _cache_tokens(settings: EngineSettings, size: ModelSize, given: int | None) -> tuple[int, str]:
    groups = len(size.capacity.groups) if size.capacity else 1  # each takes blocks of its own
    if given:
        return given, "from --cache-tokens"
    if settings.num_blocks:
        return settings.num_blocks * settings.block_size // groups, "from num_blocks"
    if size.capacity:
        return size.capacity.num_blocks * settings.block_size // groups, "as shoal plan sizes it"
    if settings.kv_memory:
        return int(settings.kv_memory * settings.num_ranks / size.kv_bytes), "from kv_memory"
    return DEFAULT_CACHE_TOKENS, "the default of --cache-tokens"


def _host_tokens(settings: EngineSettings, size: ModelSize, cache_tokens: int) -> int:
    """As a server would size the tier, on a host with memory to spare."""
    if (memory := settings.kv_offload.memory) is not None:
        return int(memory * settings.num_ranks / size.kv_bytes)
    return 2 * cache_tokens if settings.device == "cuda" and settings.prefix_caching else 0


def _describe_device(device: AssumedDevice, count: int) -> str:
    name = "a CPU" if device.kind == "cpu" else "a GPU" if count == 1 else f"{count} GPUs, each"
    return (
        f"Device: {name} with {format_size(device.memory)}, {device.bytes_per_s / 1e9:,.4g} GB/s "
        f"and {device.tflops:g} TFLOP/s{', and no time lost between them' * (count > 1)}."
    )


def _describe_cost(cost: CostModel, given: list[str]) -> str:
    values = cost.model_dump(exclude=None if cost.experts_s else {"experts_s", "expert_share"})
    source = "by arithmetic, not measured"
    if given:
        source = f"with {', '.join(given)} from --cost"
    return f"Costs, {source}: {', '.join(f'{key}={value:.3g}' for key, value in values.items())}."


def _count(parameters: float) -> str:
    return f"{parameters / 1e9:,.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
