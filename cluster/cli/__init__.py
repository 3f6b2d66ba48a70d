"""The `shoal` command.

Each subcommand is the function of its name in the module of its name, which may bring its own
`Command` class. They import what is slow inside the function, so that `--help` answers at once.
"""

import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from shoal.cluster.terminal import complain
from shoal.engine.errors import ShoalError

_COMMANDS = (
    "serve",
    "generate",
    "batch",
    "chat",
    "status",
    "update-weights",
    "plan",
    "bench",
    "simulate",
    "doctor",
)
_INTERRUPTED = 130  # what shells report for Ctrl-C, and what typer turns it into


def main(args: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes any script, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.exit(run(sys.argv[1:] if args is None else args))


def run(args: Sequence[str]) -> int:
    """Run one command line and return its exit status. Expected faults print one line."""
    try:
        app = _build_app(args[:1] if args and args[0] in _COMMANDS else _COMMANDS)
        status = app(list(args) or ["--help"], prog_name="shoal", standalone_mode=False)
    except typer.TyperException as error:
        complain(error.format_message())
        return error.exit_code
    except (ShoalError, OSError) as error:
        complain(str(error))
        return 1
    except (KeyboardInterrupt, typer.Abort):
        status = _INTERRUPTED
    if status == _INTERRUPTED:
        complain("interrupted")
    return status if isinstance(status, int) else 0


def _build_app(commands: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_shoal)
    for name in commands:
        function = name.replace("-", "_")
        module = import_module(f"{__name__}.{function}")
        app.command(name, cls=getattr(module, "Command", None))(getattr(module, function))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"shoal {version('shoal-serve')}")
        raise typer.Exit


def _shoal(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Serve Hugging Face language models on Ray, and talk to, watch and measure a server."""
