"""`shoal chat`: a conversation in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress

import typer

from shoal.cluster.cli import flags
from shoal.cluster.cli.answers import print_answer
from shoal.cluster.terminal import complain, one_line
from shoal.engine.errors import ShoalError


def chat(
    server: flags.Server = flags.DEFAULT_SERVER,
    model: flags.Model = None,
    system: flags.System = None,
    max_new_tokens: flags.MaxNewTokens = None,
    temperature: flags.Temperature = None,
    seed: flags.Seed = None,
    assignments: flags.Assignments = None,
    api_key: flags.ApiKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Talk with the served model.

    /reset forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves. End a line
    with a backslash to carry on below. From a pipe, each line is one turn.
    """
    from shoal.cluster.cli.defaults import Additions
    from shoal.cluster.client import Client

    options = flags.generation_options(
        assignments, model=model, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed
    )
    defaults, interactive = Additions(options, as_chat=True, system=system), sys.stdin.isatty()
    messages: list[dict[str, str]] = []
    with Client(**flags.connection(server, api_key, tls, tls_ca)) as client:
        status = client.status(timeout=flags.STATUS_TIMEOUT_S)
        able = [each.model for each in status.models if "chat" in each.tasks and not each.error]
        if able:  # so that the conversation stays with one
            options.setdefault("model", able[0])
        model = str(options.get("model", status.model))
        if interactive:
            print(f"{one_line(model)}\n/reset starts again; /exit or Ctrl-D leaves.")
        for turn in _turns(interactive):
            if turn == "/reset":
                messages = []
                continue
            asked = [*messages, {"role": "user", "content": turn}]
            try:
                answer = print_answer(client.stream(**defaults.arguments({"messages": asked})))
                messages = [*asked, {"role": "assistant", "content": answer}]
            except (ShoalError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                complain(f"{str(error) or 'stopped'} (this turn is forgotten)")


def _turns(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 - importing it gives `input` history and line editing
    while True:
        try:
            turn = input("\n> " if interactive else "")
            while interactive and turn.endswith("\\"):
                turn = f"{turn[:-1]}\n{input('  ')}"
        except EOFError:
            print(end="\n" * interactive)
            return
        except UnicodeDecodeError:
            raise typer.BadParameter("the input is not UTF-8") from None
        if turn.strip() in ("/exit", "/quit"):
            return
        if turn.strip():
            yield turn.strip()
