"""`shoal status`: each replica's blocks and queue, once or live."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.cluster.cli import flags
from shoal.cluster.terminal import complain, console, one_line, to_json
from shoal.engine.errors import DeadlineExceeded, NotFound, ShoalError, Unavailable

if TYPE_CHECKING:
    from shoal.cluster.client import Client
    from shoal.cluster.status import ClusterStatus


def status(
    server: flags.Server = flags.DEFAULT_SERVER,
    as_json: flags.Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh until Ctrl-C.")] = False,
    interval: Annotated[
        float,
        typer.Option(min=0.1, max=3600, callback=flags.numeric, help="Seconds between refreshes."),
    ] = 1.0,
    drain: Annotated[
        str | None,
        typer.Option(metavar="REPLICA", help="Move this replica's streams away and replace it."),
    ] = None,
    api_key: flags.ApiKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Show each replica's blocks and queue, or drain one."""
    from shoal.cluster.cli.status_view import render
    from shoal.cluster.client import Client

    with Client(**flags.connection(server, api_key, tls, tls_ca)) as client:
        if drain is not None:
            replica_id = _complete(drain, client.status(timeout=flags.STATUS_TIMEOUT_S))
            client.drain_replica(replica_id)
            print(f"Draining {one_line(replica_id)}", file=sys.stderr)
        current = client.status(timeout=flags.STATUS_TIMEOUT_S)
        if watch:
            _watch(current, _refreshes(client, interval), as_json)
        elif as_json:
            print(to_json(current.model_dump(), indent=2))
        else:
            console().print(render(current))


def _complete(start: str, current: "ClusterStatus") -> str:
    """The one replica whose id begins this way."""
    ids = [replica.id for replica in current.replicas]
    matches = [start] if start in ids else [id_ for id_ in ids if start and id_.startswith(start)]
    if len(matches) != 1:
        cause = "more than one replica matches" if matches else "there is no replica"
        raise NotFound(f"{cause} {start!r}; the replicas are: {', '.join(ids) or 'none'}")
    return matches[0]


def _refreshes(client: "Client", interval: float) -> Iterator["ClusterStatus | ShoalError"]:
    """Outlasts a restart of the server, which is when watching matters most."""
    while True:
        time.sleep(interval)
        try:
            yield client.status(timeout=flags.STATUS_TIMEOUT_S)
        except (Unavailable, DeadlineExceeded) as error:
            yield error


def _watch(
    first: "ClusterStatus", refreshes: Iterator["ClusterStatus | ShoalError"], as_json: bool
) -> None:
    from itertools import chain

    from rich.live import Live

    from shoal.cluster.cli.status_view import Watcher

    watcher, screen = Watcher(), console()
    updates = chain([first], refreshes)
    if screen.is_terminal and not as_json:
        with Live(console=screen, auto_refresh=False) as live:
            for update in updates:
                live.update(watcher.render(update, time.monotonic()), refresh=True)
    for update in updates:
        if isinstance(update, ShoalError):
            complain(str(update))
        elif as_json:
            print(to_json(update.model_dump()), flush=True)
        else:
            screen.print(watcher.render(update, time.monotonic()), "")
