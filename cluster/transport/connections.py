"""Opens TCP connections between the processes of one application, and proves who is calling.

With Ray's TLS on, both ends show Ray's certificate, and all that follows is encrypted.
"""

import asyncio
import hmac
import os
import socket
import ssl
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec

T = TypeVar("T")

SECRET_BYTES = 32
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_HANDSHAKE_S = 10.0


class Endpoint(msgspec.Struct, frozen=True):
    """Where to connect. Only members hear of it, so knowing the secret proves membership."""

    host: str
    port: int
    secret: bytes


def tls_context(*, is_server: bool) -> ssl.SSLContext | None:
    """From Ray's own variables. The secret says which member answers, so names are not checked."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    return context


async def dial(endpoint: Endpoint, purpose: bytes) -> socket.socket:
    """`purpose` is one byte, for the listener. Raises `OSError`, which includes a time-out."""
    tls = tls_context(is_server=False)
    connection = socket.socket(address_family(endpoint.host))
    try:
        _configure(connection)
        async with asyncio.timeout(_HANDSHAKE_S):
            address = endpoint.host, endpoint.port
            await asyncio.get_running_loop().sock_connect(connection, address)
            if tls:
                connection = tls.wrap_socket(connection, do_handshake_on_connect=False)
                await _when_ready(connection, connection.do_handshake)
            await write_all(connection, endpoint.secret + purpose)
        return connection
    except BaseException:
        connection.close()
        raise


async def pick_up(connection: socket.socket, secret: bytes) -> tuple[socket.socket, bytes]:
    """The other end of `dial`: the connection and its purpose. Raises `OSError` for a stranger."""
    try:
        _configure(connection)
        async with asyncio.timeout(_HANDSHAKE_S):
            if tls := tls_context(is_server=True):
                connection = tls.wrap_socket(
                    connection, server_side=True, do_handshake_on_connect=False
                )
                await _when_ready(connection, connection.do_handshake)
            greeting = await read_exactly(connection, SECRET_BYTES + 1)
        if not hmac.compare_digest(greeting[:SECRET_BYTES], secret):
            raise PermissionError("the caller does not know the secret")
        return connection, bytes(greeting[SECRET_BYTES:])
    except BaseException:
        connection.close()
        raise


async def write_all(connection: socket.socket, data: bytes | bytearray) -> None:
    rest = memoryview(data)
    while rest:
        sent = await _when_ready(connection, partial(connection.send, rest), is_write=True)
        rest = rest[sent:]


async def read_exactly(connection: socket.socket, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        if not (count := await _when_ready(connection, partial(connection.recv_into, rest))):
            raise ConnectionError("the other end closed the connection")
        rest = rest[count:]
    return data


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _configure(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


async def _when_ready(
    connection: socket.socket, operation: Callable[[], T], *, is_write: bool = False
) -> T:
    """The loop's own `sock_*` calls refuse a socket that has TLS."""
    loop, descriptor = asyncio.get_running_loop(), connection.fileno()
    while True:
        try:
            return operation()
        except BlockingIOError:
            awaits_room = is_write
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wanted:
            awaits_room = isinstance(wanted, ssl.SSLWantWriteError)
        ready = asyncio.Event()
        (loop.add_writer if awaits_room else loop.add_reader)(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if awaits_room else loop.remove_reader)(descriptor)
