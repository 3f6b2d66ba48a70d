"""`shoal serve`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from shoal.cluster.cli.flags import setting
from shoal.cluster.terminal import complain

if TYPE_CHECKING:
    from shoal.cluster.config.model import Config


class Command(TyperCommand):
    """Leaves the words for `read_config`. The parameters of `serve` only declare the flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        super().parse_args(ctx, [word for word in args if word in ctx.help_option_names])
        ctx.obj = args
        return []


def read_config(context: typer.Context, *, of_one_model: bool = False) -> "Config":
    """Prints a note on each flag of vLLM's that has no effect."""
    from shoal.cluster.cli.settings_line import SettingsLine
    from shoal.cluster.config.choice import choose_entry
    from shoal.cluster.config.model import Config
    from shoal.cluster.config.sources import merge_layers, read_layers, validate_settings

    def note(text: str) -> None:
        complain(f"note: {text}")

    options = [param for param in context.command.params if isinstance(param, TyperOption)]
    line = SettingsLine(context.obj, {o.opts[0]: o.is_flag for o in options}, Config.model_fields)
    layers = read_layers(Config, line.config)
    is_named = any(each.values.keys() & {"model", "models"} for each in layers)
    merged = merge_layers(Config, [*layers, line.finish(model_is_elsewhere=is_named)])
    if of_one_model:
        choose_entry(merged)
    # A server that had a key under vLLM must not come up open.
    if (key := os.environ.get("VLLM_API_KEY")) and not merged.values.keys() & {
        "api_key",
        "tenants",
    }:
        merged.add("api_key", [key], "VLLM_API_KEY", Config.model_fields)
        line.notes.append("VLLM_API_KEY: requests must give this key")
    config = validate_settings(Config, merged, note)
    for text in line.notes:
        note(text)
    return config


def serve(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A Hub name, or a folder of safetensors.")
    ] = None,
    config: Annotated[Path | None, setting("FILE", "A YAML file of settings.")] = None,
    replicas: Annotated[str | None, setting("N|MIN:MAX", "Copies of the model. Default 1.")] = None,
    tensor_parallel: Annotated[str | None, setting("N", "Ranks per stage. Default 1.")] = None,
    pipeline_parallel: Annotated[str | None, setting("N", "Stages of layers. Default 1.")] = None,
    pipeline_layers: Annotated[str | None, setting("N,N", "The layers of each stage.")] = None,
    dtype: Annotated[str | None, setting("TYPE", "auto, float32, bfloat16 or float16.")] = None,
    quantization: Annotated[str | None, setting("TYPE", "Round to int8, int4 or fp8.")] = None,
    kv_cache_dtype: Annotated[str | None, setting("TYPE", "auto, fp8 or int8.")] = None,
    device: Annotated[str | None, setting("DEVICE", "auto, cpu or cuda.")] = None,
    revision: Annotated[str | None, setting("REF", "A branch, tag or commit on the Hub.")] = None,
    hf_overrides: Annotated[str | None, setting("JSON", "Merged into config.json.")] = None,
    tokenizer: Annotated[str | None, setting("NAME", "Replaces the model's tokenizer.")] = None,
    trust_remote_code: Annotated[
        bool | None, typer.Option("--trust-remote-code", help="Run the checkpoint's own code.")
    ] = None,
    deterministic: Annotated[
        bool | None, typer.Option("--deterministic", help="Repeatable answers on GPUs too.")
    ] = None,
    host: Annotated[str | None, setting("ADDRESS", "Where to listen. Default 127.0.0.1.")] = None,
    port: Annotated[str | None, setting("N", "The HTTP port. Default 8000.")] = None,
    grpc_port: Annotated[str | None, setting("N", "The gRPC port. Default 9000.")] = None,
    api_key: Annotated[list[str] | None, setting("KEY ...", "Require one of these keys.")] = None,
    tls_cert: Annotated[str | None, setting("FILE", "A PEM certificate chain.")] = None,
    tls_key: Annotated[str | None, setting("FILE", "Its private key.")] = None,
    served_model_name: Annotated[
        list[str] | None, setting("NAME ...", "Names that requests may use. Repeatable.")
    ] = None,
    chat_template: Annotated[str | None, setting("FILE", "Replaces the model's template.")] = None,
    chat_template_kwargs: Annotated[
        str | None, setting("JSON", "The template's variables.")
    ] = None,
    tool_format: Annotated[str | None, setting("NAME", "auto, hermes or llama.")] = None,
    reasoning_format: Annotated[str | None, setting("NAME", "auto, none or think.")] = None,
    unknown_fields: Annotated[str | None, setting("RULE", "refuse or ignore.")] = None,
    ray_address: Annotated[
        str | None, setting("ADDRESS", "Join this Ray cluster (HOST:PORT or auto).")
    ] = None,
    block_size: Annotated[str | None, setting("N", "Tokens per KV block. Default 16.")] = None,
    num_blocks: Annotated[str | None, setting("N", "KV blocks per replica.")] = None,
    max_batch_tokens: Annotated[str | None, setting("N", "Tokens computed per step.")] = None,
    scheduler: Annotated[str | None, setting("NAME", "fifo, prefill-first or priority.")] = None,
    speculation: Annotated[str | None, setting("MODE", "auto or off.")] = None,
    max_model_len: Annotated[str | None, setting("N", "The longest prompt plus output.")] = None,
    max_running: Annotated[
        str | None, setting("N", "Sequences that a replica runs at once.")
    ] = None,
    max_queued: Annotated[str | None, setting("N", "Sequences that may wait.")] = None,
    memory_fraction: Annotated[str | None, setting("F", "The share of memory to use.")] = None,
    memory_limit: Annotated[str | None, setting("SIZE", "The most memory to use.")] = None,
    kv_memory: Annotated[str | None, setting("SIZE", "Each rank's KV pool, such as 8GiB.")] = None,
    threads: Annotated[str | None, setting("N", "CPU threads per rank.")] = None,
) -> None:
    """Serve a model, or a config file's several, over HTTP and gRPC.

    Flags beat SHOAL_* variables, which beat the file. SIGTERM lets open requests finish; Ctrl-C
    ends them. The flags and YAML files of `vllm serve` work too.
    """
    from shoal.cluster.server.supervisor import run_server

    run_server(read_config(context))
