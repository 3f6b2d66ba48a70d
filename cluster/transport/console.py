"""The line from gateways and replicas to the terminal of the `shoal serve` that deployed them.

Ray's own log forwarding polls files, prefixes every line and folds similar ones together.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from shoal.cluster.transport.channel import Channel
from shoal.cluster.transport.connections import Endpoint
from shoal.cluster.transport.explanations import encodable, is_ours

_MAX_BACKLOG_BYTES = 2**22


class RequestLine(msgspec.Struct, tag=True):
    text: str


class Notice(msgspec.Struct, tag=True):
    text: str


class StartFailed(msgspec.Struct, tag=True):
    reason: str


class GatewayUp(msgspec.Struct, tag=True):
    """The sender takes requests, and will answer a `Drain`."""


class GatewayHealthy(msgspec.Struct, tag=True):
    model_name: str
    tasks: list[str]
    tool_format: str = ""
    reasoning_format: str | None = None


class ModelLine(msgspec.Struct):
    name: str
    tasks: list[str]
    is_settled: bool
    fault: str | None


class ModelsSettled(msgspec.Struct, tag=True):
    """Each of several models has loaded or failed, unless it is much slower than the first."""

    models: list[ModelLine]


class Drain(msgspec.Struct, tag=True):
    timeout_s: float


class Drained(msgspec.Struct, tag=True):
    pass


ToConsole = (
    RequestLine | Notice | StartFailed | GatewayUp | GatewayHealthy | ModelsSettled | Drained
)


class Console(logging.Handler):
    """A deployment's end. With no terminal to reach, lines go to the process's own output.

    Its methods are safe from any thread, and never block.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._channel: Channel | None = None

    @classmethod
    async def open(
        cls, endpoint: Endpoint | None, on_drain: Callable[[Drain], None] = lambda _: None
    ) -> "Console":
        console = cls()
        logging.getLogger("shoal").addHandler(console)
        if endpoint is not None:
            with suppress(OSError):  # the application can outlive the command
                console._channel = await Channel.connect(endpoint)
                console._channel.receive(Drain, on_drain, lambda: None)
        return console

    def request_line(self, text: str) -> None:
        if not self.tell(RequestLine(encodable(text))):
            print(text, flush=True)

    def notice(self, text: str) -> None:
        if not self.tell(Notice(encodable(text))):
            print(text, file=sys.stderr, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        if error and is_ours(error):
            self.notice(f"{record.getMessage()}: {error}")
        else:
            self.notice(self.format(record))

    def tell(self, message: ToConsole) -> bool:
        """Return whether there is a terminal. One that has stopped reading loses messages."""
        channel = self._channel
        if channel is None or channel.closed.is_set():
            return False
        if channel.backlog_bytes < _MAX_BACKLOG_BYTES:
            channel.send(message)
        return True
