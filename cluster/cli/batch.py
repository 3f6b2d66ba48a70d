"""`shoal batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shoal.cluster.cli import flags
from shoal.engine.errors import SetupError

_DEFAULT_URL = "http://127.0.0.1:8000"
_SERVER_CONCURRENCY = 64


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from shoal.cluster.cli import serve

        app = typer.Typer(add_completion=False)
        app.command()(serve.serve)
        own = {p.name for p in self.params}
        borrowed = [p for p in typer.main.get_command(app).params if p.name not in own]
        self.params += borrowed
        rest = super().parse_args(ctx, args)
        ctx.meta["flags"] = {p.name: ctx.params.pop(p.name) for p in borrowed}
        return rest


def _config(context: Any, model: Any) -> Any:
    from shoal.cluster.config.model import Config
    from shoal.cluster.config.sources import load_config

    given = context.meta["flags"]
    file = given.pop("config")
    return (
        load_config(Config, file and Path(file), given | {"model": model})
        if model or file
        else None
    )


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
        float,
        typer.Option(
            min=0.1, max=1e6, callback=flags.numeric, help="Seconds that a line may take."
        ),
    ] = 3600,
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
    from shoal.cluster.batch.job import BatchJob
    from shoal.cluster.batch.remote import remote_target
    from shoal.cluster.batch.run import SendingLimits

    source, output = _files(file, source, output)
    config = _config(context, model)
    if config is not None and url is not None:
        raise typer.BadParameter("give --model to run it here, or --url for a server, not both")
    concurrency = concurrency or (config.max_running if config else _SERVER_CONCURRENCY)
    job = BatchJob(source, output, retry_failed, SendingLimits(concurrency, retry_for, timeout))
    if config is not None:
        raise typer.Exit(job.run_in_process(config))
    server = remote_target(_url(url, tls or bool(tls_ca)), flags.first_key(api_key), tls_ca)
    raise typer.Exit(job.run_against(server))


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
