"""Flags that several commands share, and what is made of them."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.cluster.transport.pem_files import read_certificates
from shoal.engine.errors import SetupError

DEFAULT_SERVER = "127.0.0.1:9000"
STATUS_TIMEOUT_S = 15.0


def _certificate(path: Path | None) -> Path | None:
    try:
        return path if path and read_certificates(path) else None
    except SetupError as error:
        raise typer.BadParameter(str(error)) from None


Server = Annotated[
    str,
    typer.Option(envvar="SHOAL_SERVER", metavar="HOST:PORT", help="The server's gRPC address."),
]
ApiKey = Annotated[
    str | None, typer.Option(envvar="SHOAL_API_KEY", metavar="KEY", help="The server's API key.")
]
Tls = Annotated[bool, typer.Option("--tls", help="Use TLS on gRPC.")]
TlsCa = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        callback=_certificate,
        help="Use TLS, and trust this PEM certificate.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Plot = Annotated[
    Path | None, typer.Option(dir_okay=False, help="Save a plot, as .png, .svg or .pdf.")
]

Model = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A served model. Unset, the first that can answer."),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
MaxNewTokens = Annotated[
    int | None,
    typer.Option("--max-new-tokens", "--max-tokens", min=0, help="The longest answer, in tokens."),
]
Temperature = Annotated[float | None, typer.Option(min=0, help="Above 0, sample.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeat.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="NAME=VALUE", help="Any other option, such as top_p=0.9. Repeatable."
    ),
]


def setting(metavar: str, text: str) -> Any:
    """A config key. Its value stays text: the config model checks it, as it does a file's."""
    return typer.Option(metavar=metavar, help=text, show_default=False)


def numeric(value: float | list[float] | None) -> float | list[float] | None:
    """A callback for flags with a range, which NaN would pass."""
    if any(number != number for number in (value if isinstance(value, list) else [value])):
        raise typer.BadParameter("nan is not a number")
    return value


def connection(server: str, api_key: str | None, tls: bool, tls_ca: Path | None) -> dict[str, Any]:
    """The arguments of `Client` and `AsyncClient`."""
    if server.startswith(("http://", "https://")):
        raise SetupError(f"--server takes the gRPC address, such as {DEFAULT_SERVER}, not a URL")
    address = server.removeprefix("grpc://").rstrip("/")
    if address.removeprefix(":").isdigit():
        address = f"127.0.0.1:{address.removeprefix(':')}"
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or gRPC prints each failed handshake itself
    trust = str(tls_ca) if tls_ca else tls
    return {"address": address, "api_key": first_key(api_key), "tls": trust}


def first_key(api_key: str | None) -> str | None:
    """A server's SHOAL_API_KEY may list several keys, and any one of them will do."""
    keys = (api_key or "").split(",")
    if keys[0].lstrip().startswith("["):
        with suppress(ValueError):  # a key may begin that way too
            keys = json.loads(api_key or "") or [""]
    key = str(keys[0]).strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError("an API key is printable ASCII")
    return key or None


def generation_options(assignments: list[str] | None, **named: object) -> dict[str, Any]:
    """`--set`'s values are JSON where they can be, and otherwise text."""
    options: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
    for assignment in assignments or []:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise typer.BadParameter(f"write {assignment!r} as NAME=VALUE", param_hint="--set")
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = text
        options[name.strip().replace("-", "_")] = value
    return options


def require_writable(path: Path) -> None:
    """Fail before a long run, not after it."""
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"cannot write {path}: its folder is missing or it is read-only")
