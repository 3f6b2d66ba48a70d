"""What both clients share: the gateways' addresses, and when to try the next one."""

import os
import re
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import grpc
from google.protobuf.message import Message

from shoal.cluster.status import ClusterStatus
from shoal.cluster.transport.pem_files import read_certificates
from shoal.engine.errors import (
    Cancelled,
    DeadlineExceeded,
    Overloaded,
    SetupError,
    ShoalError,
    Unavailable,
    error_for,
)

DEFAULT_ADDRESS = "127.0.0.1:9000"

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # prompt log-probabilities can pass the usual 4 MiB
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
)
_PING_MS = 10_000  # a gateway that freezes or vanishes sends no reset
# Serve's proxy hangs up on a call that is pinged more often while it is silent. Streams have
# heartbeats; a long call with one reply goes by a quiet channel.
_QUIET_PING_MS = 310_000
_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|\[::1\])(:\d+)?")
_PORT = re.compile(r":(\d+)$")
_NOISE = re.compile(r"^([A-Z_]+: )?(ipv[46]:\S+ )?|: OK$")  # around the cause of a failure
_NEVER_CONNECTED = re.compile(r"failed to connect|resolv|connections to all backends failing", re.I)
_BROKEN = re.compile(r"RST_STREAM|stream removed|actor (died|is )", re.I)  # the last, Serve's proxy
_PAUSE_S = 0.2


class Gateways:
    """The settings of a client, and which gateway it uses now."""

    def __init__(
        self,
        address: str | Sequence[str],
        api_key: str | None,
        tls: bool | str | os.PathLike[str],
        reconnect_s: float,
    ) -> None:
        self.addresses = [address] if isinstance(address, str) else list(address)
        if not self.addresses or not all(self.addresses):
            raise SetupError("give the address of at least one gateway, as HOST:PORT")
        for given in self.addresses:
            if (port := _PORT.search(given)) and int(port[1]) >= 2**16:  # gRPC would wrap it round
                raise SetupError(f"{given!r} has no valid port; the highest is 65535")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise SetupError("an API key is printable ASCII")
        key = [("authorization", f"Bearer {api_key}")] if api_key else []
        self.metadata = (*key, ("x-heartbeats", "1"))  # or Serve's proxy tires of our pings
        self._credentials = _credentials(tls)
        self.reconnect_s = reconnect_s
        self.current = 0
        self.closed = False

    def open_channels(self, flavour: ModuleType) -> list[Any]:
        """From `grpc` or `grpc.aio`: one for each address, and then a quiet one for each."""
        channels = []
        for ping_ms, address in product((_PING_MS, _QUIET_PING_MS), self.addresses):
            proxied = not _LOOPBACK.fullmatch(address)
            options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(proxied))]
            options.append(("grpc.keepalive_time_ms", ping_ms))
            if self._credentials is None:
                channels.append(flavour.insecure_channel(address, options))
            else:
                channels.append(flavour.secure_channel(address, self._credentials, options))
        return channels


def _credentials(tls: bool | str | os.PathLike[str]) -> grpc.ChannelCredentials | None:
    if isinstance(tls, bool):
        return grpc.ssl_channel_credentials() if tls else None
    return grpc.ssl_channel_credentials(read_certificates(Path(tls)))


class Attempts:
    """The tries of one call.

    Each gateway gets one. A call that lost its gateway part-way keeps going round for
    `reconnect_s`, since a replacement may be on its way.
    """

    def __init__(self, gateways: Gateways, timeout: float | None) -> None:
        self._gateways = gateways
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._failures = 0  # since the last reply
        self._was_under_way = False
        self._give_up_at = 0.0
        self.gateway = gateways.current

    def call_settings(self) -> dict[str, Any]:
        """The timeout and the metadata of the next try."""
        if self._gateways.closed:
            raise Cancelled("the client is closed")
        remaining = None if self._deadline is None else self._deadline - time.monotonic()
        if remaining is not None and remaining <= 0:
            raise DeadlineExceeded("the deadline passed")
        return {"timeout": remaining, "metadata": self._gateways.metadata}

    def channel(self, *, quiet: bool) -> int:
        """Of the next try, among those that `open_channels` gave."""
        return self.gateway + quiet * len(self._gateways.addresses)

    def heard(self) -> None:
        self._failures, self._was_under_way = 0, True

    def failed(self, failure: grpc.RpcError) -> float:
        """Move on and return how long to pause, or raise the error that ends the call."""
        gateways, call = self._gateways, cast(Any, failure)
        code, details = call.code(), call.details() or ""
        trailers = dict(iter(call.trailing_metadata() or ()))
        answered = "x-request-id" in trailers
        lost = not answered and (
            code.name in ("UNAVAILABLE", "CANCELLED")
            or (code.name in ("INTERNAL", "UNKNOWN") and _BROKEN.search(details) is not None)
        )
        if not lost and code.name != "UNAVAILABLE":
            error = error_for(code.name, details)
            if (
                isinstance(error, Overloaded)
                and (wait_s := trailers.get("retry-after", "")).isdecimal()
            ):
                error.retry_after_s = int(wait_s)
            raise error from None
        self._was_under_way |= lost and not _NEVER_CONNECTED.search(details)
        if self._failures == 0:
            self._give_up_at = time.monotonic() + gateways.reconnect_s
        self._failures += 1
        gateways.current = self.gateway = (self.gateway + 1) % len(gateways.addresses)
        if self._failures % len(gateways.addresses):
            return 0.0
        if not self._was_under_way or time.monotonic() >= self._give_up_at:
            raise self._gave_up(details, lost) from None
        return _PAUSE_S

    def _gave_up(self, details: str, lost: bool) -> ShoalError:
        if not lost:
            return Unavailable(details)
        cause = _NOISE.sub("", details.rpartition("last error: ")[2])
        return Unavailable(f"cannot reach {', '.join(self._gateways.addresses)}: {cause}")


def cluster_status(reply: Message) -> ClusterStatus:
    return ClusterStatus.model_validate(_plain(reply))


def _plain(value: Any) -> Any:
    if not isinstance(value, Message):
        return value
    fields: dict[str, Any] = {}
    for field in value.DESCRIPTOR.fields:
        item = getattr(value, field.name)
        if field.is_repeated:
            fields[field.name] = [_plain(entry) for entry in item]
        else:
            unset = field.has_presence and not value.HasField(field.name)
            fields[field.name] = None if unset else _plain(item)
    return fields
