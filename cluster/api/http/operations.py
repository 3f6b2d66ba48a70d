"""The routes by which a server is watched and run. They belong to no dialect."""

from importlib.metadata import version

from shoal.cluster.api.http.exchange import Exchange
from shoal.cluster.api.http.route import Route
from shoal.cluster.api.service import Service
from shoal.cluster.api.telemetry import metrics
from shoal.engine.errors import Unavailable

_VERSION = version("shoal-serve")


async def health(service: Service, exchange: Exchange) -> None:
    """Say whether the server takes requests. With ?queued=true, it need only queue them."""
    if service.is_leaving or not (service.healthy or exchange.asks_for("queued")):
        raise Unavailable("the server is starting or draining")
    await exchange.reply_json({"status": "ok"})


async def live(service: Service, exchange: Exchange) -> None:
    """Say that the process answers."""
    await exchange.reply_json({"status": "ok"})


async def get_version(service: Service, exchange: Exchange) -> None:
    """Give Shoal's version."""
    await exchange.reply_json({"version": _VERSION})


async def status(service: Service, exchange: Exchange) -> None:
    """Describe the router and every replica."""
    await exchange.reply((await service.status()).model_dump_json().encode())


async def get_metrics(service: Service, exchange: Exchange) -> None:
    """Give the cluster's metrics, for Prometheus. With ?part=true, give this gateway's part."""
    text = await service.render_metrics(exchange.record.caller, own_part=exchange.asks_for("part"))
    await exchange.reply(text, headers={"content-type": metrics.CONTENT_TYPE})


async def drain(service: Service, exchange: Exchange) -> None:
    """Move one replica's streams away and replace it."""
    await service.drain_replica(exchange.argument)
    await exchange.reply_json({"draining": exchange.argument})


ROUTES = (
    Route("GET", "/health", health, access="open", is_probe=True),
    Route("GET", "/live", live, access="open", is_probe=True),
    Route("GET", "/version", get_version, is_probe=True),
    Route("GET", "/status", status, is_probe=True),
    Route("GET", "/metrics", get_metrics, access="metrics", is_probe=True),
    Route("POST", "/replicas/{id}/drain", drain, access="admin"),
)
