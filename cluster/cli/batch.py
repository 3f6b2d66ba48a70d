"""`shoal batch`."""

import os
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption
from typer.main import get_command

from shoal.cluster.cli import flags
from shoal.engine.errors import SetupError

if TYPE_CHECKING:
    from shoal.cluster.config.model import Config

_DEFAULT_URL = "http://127.0.0.1:8000"
_SERVER_CONCURRENCY = 64
_HOUR_S, _DAY_S = 3600, 86400


class BatchCommand(TyperCommand):
    """Takes its own flags, and leaves any others for `shoal serve`'s reader."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        takes_value = {name: not option.is_flag for option in options for name in option.opts}
        own: list[str] = []
        ctx.obj = others = list[str]()
        words, side = iter(args), own
        for word in words:
            name, equals, value = word.partition("=")
            if (name := name.replace("_", "-")) in takes_value:
                side = own
                own += [name + equals + value, *islice(words, takes_value[name] and not equals)]
                continue
            if word.startswith("-") and word != "-":
                side = others
            side.append(word)
        rest = super().parse_args(ctx, own)
        if not (ctx.params["file"] or ctx.params["source"]):  # so FILE follows one of the others
            ctx.params["file"] = _take_file(others)
        return rest


def _take_file(words: list[str]) -> str | None:
    """Removes the last word that names a file, and is not the value of the flag before it."""
    from shoal.cluster.config.vllm.names import bare, find_flag

    for place in range(len(words) - 1, 0, -1):
        before, flag = words[place - 1], find_flag(words[place - 1])
        is_switch = bare(before) == "deterministic" or (flag is not None and not flag.takes)
        is_value = before.startswith("-") and "=" not in before and not is_switch
        if not is_value and (words[place] == "-" or os.path.isfile(words[place])):
            return words.pop(place)
    return None


Command = BatchCommand


def batch(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="The requests, or - for a pipe.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--input-file", "--input", "-i", help="The same as FILE.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "--output-file",
            "-o",
            dir_okay=False,
            help="Write the results here, after those of an earlier run. Unset, print them.",
        ),
    ] = None,
    model: Annotated[
        str | None, flags.setting("MODEL", "Load this Hub name or folder, and use no server.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option("--url", "--server", metavar="URL", help=f"A server. Unset, {_DEFAULT_URL}."),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=4096,
            help=f"Lines open at once. Unset, max_running, or {_SERVER_CONCURRENCY} on a server.",
        ),
    ] = None,
    retry_for: Annotated[
        float,
        typer.Option(
            min=0, max=1e6, callback=flags.numeric, help="Seconds to retry a busy or lost server."
        ),
    ] = 60,
    timeout: Annotated[
        float | None,
        typer.Option(
            min=0.1,
            max=1e6,
            callback=flags.numeric,
            help="Seconds that a line may take. Unset, a day, or an hour on a server.",
        ),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run the lines that have failed once more.")
    ] = False,
    api_key: flags.ApiKey = None,
    tls: Annotated[bool, typer.Option("--tls", help="Use HTTPS.")] = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Run a file in OpenAI's batch format, in this process or on a server.

    With --model or --config it takes the flags of `shoal serve`, and runs the model itself. Run
    the same command again to go on after any interruption.
    """
    source, output = _files(file, source, output)
    config = _config(model, context.obj)

    # Only now, since the Hub's client reads the variable of --download-dir as it is imported.
    from shoal.cluster.batch.job import BatchJob
    from shoal.cluster.batch.remote import remote_target
    from shoal.cluster.batch.run import SendingLimits

    if config is not None and url is not None:
        raise typer.BadParameter("give --model to run it here, or --url for a server, not both")
    concurrency = concurrency or (config.max_running if config else _SERVER_CONCURRENCY)
    timeout = timeout or (_DAY_S if config else _HOUR_S)
    job = BatchJob(source, output, retry_failed, SendingLimits(concurrency, retry_for, timeout))
    if config is not None:
        raise typer.Exit(job.run_in_process(config))
    root, key = _url(url, tls or bool(tls_ca)), flags.first_key(api_key)
    raise typer.Exit(job.run_against(lambda: remote_target(root, key, tls_ca)))


def _config(model: str | None, words: list[str]) -> "Config | None":
    """None if the batch is for a server."""
    from shoal.cluster.cli import serve

    if model is None and not any(word.partition("=")[0] == "--config" for word in words):
        if words:
            flag = words[0].partition("=")[0][:64]
            raise typer.BadParameter(f"{flag} is unknown; the engine's flags need --model")
        return None
    app = typer.Typer(add_completion=False)
    app.command(cls=serve.Command)(serve.serve)
    named = [] if model is None else [f"--model={model}"]
    context: Any = get_command(app).make_context("serve", [*named, *words])
    return serve.read_config(context, of_one_model=True)


def _files(file: Path | None, source: Path | None, output: Path | None) -> tuple[Path, Path | None]:
    if (file is None) == (source is None):
        raise typer.BadParameter("give one file of requests")
    source = Path(file or source or "").expanduser()
    if output is None or str(output) == "-":
        return source, None
    flags.require_writable(output := output.expanduser())
    if output.exists() and source.exists() and output.samefile(source):
        raise SetupError("--output would overwrite the input")
    return source, output


def _url(given: str | None, tls: bool) -> str:
    address = given or _DEFAULT_URL.removeprefix("http://")
    url = address if "://" in address else f"{'https' if tls else 'http'}://{address}"
    if not url.startswith("https://" if tls else ("http://", "https://")):
        raise typer.BadParameter(
            f"give a URL that starts with http{'s' * tls}://", param_hint="--url"
        )
    return url
