"""How much memory a model needs and how much it could use, from its config alone."""

from bisect import bisect_left
from collections.abc import Callable

from shoal.engine.cache.memory_plan import MemoryPlan
from shoal.engine.cache.memory_shares import MemoryNeed
from shoal.engine.errors import SetupError, ShoalError
from shoal.engine.settings import EngineSettings
from shoal.worker.forecast import Forecast, forecast
from shoal.worker.loading.commits import assistant_settings
from shoal.worker.startup import ASSISTANT_POOL

ENDLESS = 1 << 50
_GRAIN = 4 << 20
_LEAST_CONTEXT = 1024
# What no plan counts: Python, torch and Ray's worker, or on a GPU its context.
_PROCESS_BYTES = {"cpu": 450 << 20, "cuda": 500 << 20}
# A replica on a GPU measures its steps and its graphs, and its plan must hold what it finds.
_ABOVE_FORECAST = {"cpu": 0, "cuda": 500 << 20}


def sizing_of(settings: EngineSettings) -> MemoryNeed | str:
    """Its need, or why that cannot be known."""
    try:
        return need_of(settings)
    except Exception as error:  # a config can make transformers raise anything
        text = str(error) if isinstance(error, ShoalError) else f"{type(error).__name__}: {error}"
        return " ".join(text.split())[:1000].encode(errors="backslashreplace").decode()


def need_of(settings: EngineSettings) -> MemoryNeed:
    """Of one replica on a host, or of its largest rank on a GPU. `settings` name the device."""
    unbounded = forecast(settings.model_copy(update={"memory_limit": None}), ENDLESS)
    best, wanted = unbounded.memory_plan.capacity, _bytes_of(unbounded)

    def smallest(is_good: Callable[[MemoryPlan], bool]) -> int:
        def suffices(grains: int) -> bool:
            try:
                return is_good(unbounded.plan_within(grains * _GRAIN))
            except SetupError:
                return False

        return min(_GRAIN * bisect_left(range(wanted // _GRAIN + 1), True, key=suffices), wanted)

    context = min(settings.max_model_len or _LEAST_CONTEXT, best.max_model_len)
    least = smallest(lambda plan: plan.capacity.max_model_len >= context)
    enough = smallest(
        lambda plan: (
            plan.capacity.max_model_len == best.max_model_len
            and plan.capacity.max_batch_tokens == best.max_batch_tokens
        )
    )
    if not unbounded.blueprint.generates and not (settings.num_blocks or settings.kv_memory):
        wanted = max(least, enough)  # its sequences end with their prompts
    processes = settings.num_ranks if settings.device == "cpu" else 1
    beside = processes * _PROCESS_BYTES[settings.device]
    for source in settings.assistant_models.values():
        assistant = assistant_settings(settings, source).model_copy(update=ASSISTANT_POOL)
        beside += _bytes_of(forecast(assistant, ENDLESS))
    extra = beside + _ABOVE_FORECAST[settings.device]
    return MemoryNeed(least + extra, max(least, enough) + extra, wanted + extra, beside)


def _bytes_of(result: Forecast) -> int:
    totals = [usage.total for usage in result.memory_plan.usage]
    return sum(totals) if result.blueprint.settings.device == "cpu" else max(totals)
