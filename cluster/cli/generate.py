"""`shoal generate`: one prompt, or a file of them."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.cluster.cli import flags
from shoal.cluster.cli.answers import as_record, print_answer
from shoal.cluster.terminal import to_json
from shoal.engine.errors import SetupError

if TYPE_CHECKING:
    from shoal.cluster.cli.defaults import Additions


def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt. Leave it out to read standard input.")
    ] = None,
    source: Annotated[
        Path | None,
        typer.Option("--input", "-i", help="A JSON Lines file of requests, or - for a pipe."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="Write the results here, as JSON."),
    ] = None,
    as_chat: Annotated[
        bool, typer.Option("--chat", help="Send each prompt as a user's message.")
    ] = False,
    model: flags.Model = None,
    system: flags.System = None,
    max_new_tokens: flags.MaxNewTokens = None,
    temperature: flags.Temperature = None,
    seed: flags.Seed = None,
    assignments: flags.Assignments = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=4096, help="Requests of a file that are open at once.")
    ] = 64,
    as_json: flags.Json = False,
    server: flags.Server = flags.DEFAULT_SERVER,
    api_key: flags.ApiKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Complete a prompt, or every request in a JSON Lines file.

    A line holds "prompt" or "messages", and may add an "id" and any options. Results come in the
    same order, one per line. A bad line gets an "error" and the others still run.
    """
    from shoal.cluster.cli.defaults import Additions
    from shoal.cluster.client import Client

    connection = flags.connection(server, api_key, tls, tls_ca)
    options = flags.generation_options(
        assignments, model=model, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed
    )
    defaults = Additions(options, as_chat or system is not None, system)
    if output:
        flags.require_writable(output)
    if prompt is not None and source is not None:
        raise typer.BadParameter("give a prompt or --input, not both")
    if prompt is not None and prompt.endswith(".jsonl") and not any(map(str.isspace, prompt)):
        source = Path(prompt)
    if source is not None:
        _generate_file(source, output, defaults, concurrency, connection)
        return

    arguments = defaults.arguments(_read_prompt() if prompt is None else prompt)
    with Client(**connection) as client:
        if output:
            record = as_record(client.generate(**arguments))
            output.write_text(to_json(record) + "\n", encoding="utf-8")
        elif as_json:
            print(to_json(as_record(client.generate(**arguments))))
        else:
            print_answer(client.stream(**arguments))


def _read_prompt() -> str:
    from shoal.engine.text.files import read_text

    if sys.stdin.isatty():
        raise typer.BadParameter("give a prompt, or a file with --input")
    return read_text(Path("-")).removesuffix("\n")


def _generate_file(
    source: Path,
    output: Path | None,
    defaults: "Additions",
    concurrency: int,
    connection: dict[str, Any],
) -> None:
    import asyncio

    from shoal.cluster.cli.request_file import run_requests
    from shoal.cluster.json_lines import json_records
    from shoal.engine.text.files import read_data_lines

    records = list(json_records(read_data_lines(source)))
    if not records:
        raise SetupError(f"{source} holds no requests")
    if output and output.exists() and source.exists() and output.samefile(source):
        raise SetupError("--output would overwrite the input")
    asyncio.run(run_requests(records, defaults, concurrency, connection, output))
