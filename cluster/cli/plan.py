"""`shoal plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.cluster.cli.flags import setting
from shoal.cluster.terminal import console, one_line, to_json

if TYPE_CHECKING:
    from shoal.worker.forecast import Forecast

_CAPACITY_KEYS = ("num_blocks", "block_size", "max_batch_tokens", "max_model_len", "state_blocks")
_SIZE_KEYS = ("weights", "kv", "working", "adapters", "images", "total")


def plan(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(help="A Hub name, or a folder with a config.json.")
    ] = None,
    config: Annotated[
        Path | None, setting("FILE", "A server's config, of one model or more.")
    ] = None,
    tensor_parallel: Annotated[str | None, setting("N", "Ranks per stage. Default 1.")] = None,
    pipeline_parallel: Annotated[str | None, setting("N", "Stages of layers. Default 1.")] = None,
    pipeline_layers: Annotated[str | None, setting("N,N", "The layers of each stage.")] = None,
    device_memory: Annotated[
        str | None, setting("SIZE", "Of each GPU, such as 80GiB. Default: this machine.")
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="That several models share. Default: this machine's."
        ),
    ] = None,
    device: Annotated[
        str | None, setting("DEVICE", "With cpu, --device-memory is the host's.")
    ] = None,
    dtype: Annotated[str | None, setting("TYPE", "auto, float32, bfloat16 or float16.")] = None,
    quantization: Annotated[str | None, setting("TYPE", "Round to int8, int4 or fp8.")] = None,
    kv_cache_dtype: Annotated[str | None, setting("TYPE", "auto, fp8 or int8.")] = None,
    revision: Annotated[str | None, setting("REF", "A branch, tag or commit on the Hub.")] = None,
    hf_overrides: Annotated[str | None, setting("JSON", "Merged into config.json.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own code.")
    ] = False,
    block_size: Annotated[str | None, setting("N", "Tokens per KV block. Default 16.")] = None,
    num_blocks: Annotated[str | None, setting("N", "KV blocks.")] = None,
    max_batch_tokens: Annotated[str | None, setting("N", "Tokens computed per step.")] = None,
    max_model_len: Annotated[str | None, setting("N", "The longest prompt plus output.")] = None,
    max_running: Annotated[str | None, setting("N", "Requests that run at once.")] = None,
    memory_fraction: Annotated[str | None, setting("F", "The share of memory to use.")] = None,
    memory_limit: Annotated[str | None, setting("SIZE", "The most memory to use.")] = None,
    kv_memory: Annotated[str | None, setting("SIZE", "Each rank's KV pool.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> int:
    """Show how a model divides among ranks and what fits, from its config.json alone.

    With a --config that has `models`, show how they share the host and the GPUs.
    """
    from shoal.cluster.config.choice import choose_entry
    from shoal.cluster.config.model import Config
    from shoal.cluster.config.sources import merge_settings, validate_settings
    from shoal.engine.settings import Size

    class PlanSettings(Config):
        device_memory: Size | None = None

    own = ("json", "config", "gpus")
    flags = {name: value or None for name, value in context.params.items() if name not in own}
    merged = merge_settings(PlanSettings, config, flags)
    if model is not None:
        choose_entry(merged, PlanSettings)
    settings = validate_settings(PlanSettings, merged)
    if settings.models:
        from shoal.cluster.cli.plan_models import show_models

        return show_models(settings, settings.device_memory, gpus, as_json=json)

    from shoal.cluster.config.adapted import with_own_adapter
    from shoal.worker.forecast import forecast  # it imports torch, so a bad flag is told first

    result = forecast(with_own_adapter(settings).engine_settings(), settings.device_memory)
    if json:
        print(to_json(_summary(result), indent=2))
    else:
        _show(result)
    return 0


def _summary(result: "Forecast") -> dict[str, Any]:
    blueprint, memory = result.blueprint, result.memory_plan
    return {
        "device": blueprint.settings.device,
        "dtype": blueprint.settings.dtype,
        "kv_cache_dtype": blueprint.settings.kv_cache_dtype,
        **{name: getattr(memory.capacity, name) for name in _CAPACITY_KEYS},
        "full_length_requests": memory.full_length_requests,
        "ranks": [
            {"query_heads": len(heads.queries), "kv_heads": len(heads.kv), "budget": budget}
            | {name: getattr(usage, name) for name in _SIZE_KEYS}
            | _stage_of(result, rank)
            for rank, (heads, usage, budget) in enumerate(
                zip(blueprint.heads, memory.usage, memory.budgets, strict=True)
            )
        ],
        "notes": [*blueprint.notes, *memory.notes],
    }


def _stage_of(result: "Forecast", rank: int) -> dict[str, int]:
    layers = result.blueprint.layers_of(rank)
    return {"stage": rank // result.blueprint.size, "layers": len(layers)} if layers else {}


def _show(result: "Forecast") -> None:
    from rich.table import Table

    from shoal.engine.cache.memory_plan import format_size

    summary, screen = _summary(result), console()
    table = Table(box=None, pad_edge=False)
    sizes = ("weights", "KV", "working", "total")
    stage = [*_stage_of(result, 0)]
    for name in ("rank", *stage, "query heads", "KV heads", "blocks", *sizes):
        table.add_column(name, justify="right", overflow="fold")
    for index, rank in enumerate(summary["ranks"]):
        own = (rank[name] for name in (*stage, "query_heads", "kv_heads"))
        counts = (index, *own, summary["num_blocks"])
        table.add_row(*map(str, counts), *(format_size(rank[name.lower()]) for name in sizes))
    settings, budget = result.blueprint.settings, format_size(summary["ranks"][0]["budget"])
    state = summary["state_blocks"]
    rounded = "" if settings.kv_cache_dtype == "auto" else f", in {settings.kv_cache_dtype}"
    holder = "each GPU" if settings.device == "cuda" else "the host"
    screen.print(one_line(f"{settings.model} in {settings.dtype}: {result.blueprint.name}"))
    screen.print("", table, "", sep="\n")
    lines = [
        f"Pool: {summary['num_blocks']} blocks of {summary['block_size']} tokens{rounded}",
        *[f"Recurrent state: {state} blocks for each sequence, and for each that is cached"]
        * bool(state),
        f"Step: {summary['max_batch_tokens']} tokens",
        f"Full-length requests that fit: {summary['full_length_requests']}, "
        f"of {summary['max_model_len']} tokens each",
    ]
    if result.memory_plan.capacity.text_tokens:
        lines = [
            f"Step: {summary['max_batch_tokens']} tokens, whose scratch space is all its KV",
            f"Longest text: {summary['max_model_len']} tokens",
        ]
    notes = [f"Note: {note}" for note in summary["notes"]]
    for line in (f"Memory budget: {budget} on {holder}", *lines, *notes):
        screen.print(one_line(line), soft_wrap=True)
