"""The two listeners of a gateway, on the running event loop."""

import asyncio
import os
import socket
import ssl
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import grpc
import uvicorn

from shoal.cluster.api.http.app import create_app
from shoal.cluster.api.http.protocol import HttpProtocol
from shoal.cluster.api.rpc.server import create_server
from shoal.cluster.api.service import Service
from shoal.cluster.api.settings import ApiSettings
from shoal.cluster.transport.pem_files import read_certificates, read_private_key, server_context
from shoal.engine.errors import SetupError

_BACKLOG = 2048
_UNREAD_S = 600  # after which a client that takes no bytes is dropped
_KEEP_ALIVE_S = 75  # longer than clients and balancers keep an idle connection, so they close first


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._stopping: asyncio.Future[None] = asyncio.Future()

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # signals belong to whoever owns the process

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second. One tick a second keeps the date header right."""
        while not await self.on_tick(0):
            await asyncio.wait([self._stopping], timeout=1)

    def stop_listening(self) -> None:
        self.should_exit = True
        if not self._stopping.done():
            self._stopping.set_result(None)


@dataclass(frozen=True)
class Servers:
    http_port: int
    grpc_port: int
    _http: _Uvicorn
    _http_task: asyncio.Task[None]
    _grpc: grpc.aio.Server

    @classmethod
    async def start(cls, service: Service, *, reuse_port: bool = False) -> "Servers":
        """Raises `SetupError` if a port is taken or the TLS files are unusable."""
        settings = service.settings
        tls = check_tls(settings)
        listener = _listen(settings.host, settings.port, "HTTP", reuse_port)
        try:
            rpc = create_server(service, reuse_port=reuse_port)
            grpc_port = _add_grpc_port(rpc, settings, reuse_port)
        except SetupError:
            listener.close()
            raise

        class Bounded(HttpProtocol):
            max_connections = settings.limits.max_connections

        http = _Uvicorn(
            uvicorn.Config(
                create_app(service),
                http=Bounded,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="error",
                access_log=False,
                server_header=False,
                proxy_headers=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_S,
                ssl_context_factory=None if tls is None else lambda *_: tls,
            )
        )
        http_port = listener.getsockname()[1]
        task = asyncio.create_task(http.serve([listener]))
        await rpc.start()
        return cls(http_port, grpc_port, http, task, rpc)

    async def stop(self, grace_s: float = 0) -> None:
        """Take no new connections, and cut the requests still open after `grace_s`."""
        self._http.stop_listening()
        await asyncio.gather(
            self._grpc.stop(grace_s), asyncio.wait([self._http_task], timeout=grace_s)
        )
        for connection in list(self._http.server_state.connections):
            connection.transport.abort()
        self._http.force_exit = True
        await self._http_task


def check_tls(settings: ApiSettings) -> ssl.SSLContext | None:
    """The context for HTTPS, if TLS is on. Raises `SetupError` if its files are unusable."""
    if settings.tls_cert is None or settings.tls_key is None:
        return None
    return server_context(settings.tls_cert, settings.tls_key)


def _listen(host: str, port: int, protocol: str, reuse_port: bool) -> socket.socket:
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, port),
            family=family,
            backlog=_BACKLOG,
            reuse_port=reuse_port,
            dualstack_ipv6=host == "::",
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SetupError(f"cannot listen for {protocol} on {host}:{port}: {cause}") from None
    # Connections inherit these. asyncio would not set the first on a socket made this way.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREAD_S)
    return listener


def _add_grpc_port(server: grpc.aio.Server, settings: ApiSettings, reuse_port: bool) -> int:
    # grpc does not say why it cannot bind, and prints a page about it, so try the port first.
    with _listen(settings.host, settings.grpc_port, "gRPC", reuse_port) as trial:
        host = trial.getsockname()[0]
    address = f"[{host}]:{settings.grpc_port}" if ":" in host else f"{host}:{settings.grpc_port}"
    try:
        if settings.tls_cert is None or settings.tls_key is None:
            return server.add_insecure_port(address)
        pair = (read_private_key(settings.tls_key), read_certificates(settings.tls_cert))
        return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise SetupError(f"cannot listen for gRPC on {address}") from None
