"""`shoal update-weights`: new weights for a running server, one replica at a time."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from shoal.cluster.cli import flags
from shoal.cluster.terminal import one_line


def update_weights(
    folder: Annotated[
        str,
        typer.Argument(help="A folder that every node can read, or HUB_NAME[@REVISION]."),
    ],
    model: Annotated[
        str | None, typer.Option(help="Whose weights they are, if several models are served.")
    ] = None,
    server: flags.Server = flags.DEFAULT_SERVER,
    api_key: Annotated[
        str | None,
        typer.Option(
            "--admin-key",
            "--api-key",
            envvar=["SHOAL_ADMIN_KEY", "SHOAL_API_KEY"],
            help="The server's admin key.",
        ),
    ] = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Roll new weights through a server, with no failed request."""
    from shoal.cluster.client import Client

    if (path := Path(folder).expanduser()).is_dir():  # the server has its own working folder
        folder = str(path.absolute())
    with Client(**flags.connection(server, api_key, tls, tls_ca)) as client:
        client.status(timeout=flags.STATUS_TIMEOUT_S)
        print(f"Updating to {one_line(folder)}; this goes on after Ctrl-C", file=sys.stderr)
        digest = client.update_weights(folder, model=model)
    print(f"Every replica has the weights {one_line(digest)}")
