"""`shoal serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shoal.cluster.cli.flags import setting

_NAMES_FLAG = "--served-model-name"
_JOINT = "\0"  # which no argument can hold


class Command(TyperCommand):
    """As in vLLM, several names may follow one flag. The parser takes one value, so join them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if joined[-2:-1] == [_NAMES_FLAG] and not word.startswith("-"):
                joined[-1] += _JOINT + word
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def serve(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A Hub name, or a folder of safetensors.")
    ] = None,
    config: Annotated[Path | None, setting("FILE", "A YAML file of settings.")] = None,
    replicas: Annotated[str | None, setting("N|MIN:MAX", "Copies of the model. Default 1.")] = None,
    tensor_parallel: Annotated[str | None, setting("N", "Ranks per replica. Default 1.")] = None,
    dtype: Annotated[str | None, setting("TYPE", "auto, float32, bfloat16 or float16.")] = None,
    quantization: Annotated[str | None, setting("int8", "Quantize weights at load.")] = None,
    device: Annotated[str | None, setting("DEVICE", "auto, cpu or cuda.")] = None,
    revision: Annotated[str | None, setting("REF", "A branch, tag or commit on the Hub.")] = None,
    trust_remote_code: Annotated[
        bool | None, typer.Option("--trust-remote-code", help="Run the checkpoint's own code.")
    ] = None,
    deterministic: Annotated[
        bool | None, typer.Option("--deterministic", help="Repeatable answers on GPUs too.")
    ] = None,
    host: Annotated[str | None, setting("ADDRESS", "Where to listen. Default 127.0.0.1.")] = None,
    port: Annotated[str | None, setting("N", "The HTTP port. Default 8000.")] = None,
    grpc_port: Annotated[str | None, setting("N", "The gRPC port. Default 9000.")] = None,
    api_key: Annotated[list[str] | None, setting("KEY", "Require this key. Repeatable.")] = None,
    tls_cert: Annotated[str | None, setting("FILE", "A PEM certificate chain.")] = None,
    tls_key: Annotated[str | None, setting("FILE", "Its private key.")] = None,
    served_model_name: Annotated[
        list[str] | None, setting("NAME ...", "Names that requests may use. Repeatable.")
    ] = None,
    chat_template: Annotated[str | None, setting("FILE", "Replaces the model's template.")] = None,
    ray_address: Annotated[
        str | None, setting("ADDRESS", "Join this Ray cluster (HOST:PORT or auto).")
    ] = None,
    block_size: Annotated[str | None, setting("N", "Tokens per KV block. Default 16.")] = None,
    num_blocks: Annotated[str | None, setting("N", "KV blocks per replica.")] = None,
    max_batch_tokens: Annotated[str | None, setting("N", "Tokens computed per step.")] = None,
    scheduler: Annotated[str | None, setting("NAME", "fifo, prefill-first or priority.")] = None,
    max_model_len: Annotated[str | None, setting("N", "The longest prompt plus output.")] = None,
    max_running: Annotated[
        str | None, setting("N", "Sequences that a replica runs at once.")
    ] = None,
    max_queued: Annotated[str | None, setting("N", "Sequences that may wait.")] = None,
    memory_fraction: Annotated[str | None, setting("F", "The share of memory to use.")] = None,
    kv_memory: Annotated[str | None, setting("SIZE", "Each rank's KV pool, such as 8GiB.")] = None,
    threads: Annotated[str | None, setting("N", "CPU threads per rank.")] = None,
) -> None:
    """Serve a model over HTTP and gRPC.

    Flags beat SHOAL_* variables, which beat the file. SIGTERM lets open requests finish; Ctrl-C
    ends them.
    """
    from shoal.cluster.config.model import Config
    from shoal.cluster.config.sources import merge_settings, validate_settings
    from shoal.cluster.server.supervisor import run_server

    flags = {name: value for name, value in context.params.items() if name in Config.model_fields}
    groups = [value.split(_JOINT) for value in served_model_name or ()]
    flags["served_model_name"] = [name for group in groups for name in group]
    settings = merge_settings(Config, config, flags)
    long_groups = [group for group in groups if len(group) > 1]
    if "model" not in settings.values and len(long_groups) == 1:  # so MODEL follows the names
        settings.values["model"] = long_groups[0].pop()
        settings.values["served_model_name"] = [name for group in groups for name in group]
    run_server(validate_settings(Config, settings))
