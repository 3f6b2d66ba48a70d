"""A batch's target in this process: a server's HTTP application, called with no socket."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import Message

from shoal.cluster.api.http.app import create_app
from shoal.cluster.api.model import ServedModel
from shoal.cluster.api.model_table import ModelTable
from shoal.cluster.api.service import Service
from shoal.cluster.batch.direct_backend import DirectBackend
from shoal.cluster.batch.results import HttpReply
from shoal.cluster.config.adapted import with_own_adapter
from shoal.cluster.config.model import Config

# A server's file or variables may be in use. Here there is one caller, who needs no key.
_NO_SERVER = {"api_key": [], "tenants": {}, "admin_key": [], "log_requests": False}


class LocalTarget:
    def __init__(self, config: Config) -> None:
        """Loads the model."""
        self.model = config.model
        config = with_own_adapter(config.model_copy(update=_NO_SERVER))
        if "target_gap_s" not in config.model_fields_set:  # nobody watches these streams
            config = config.model_copy(update={"target_gap_s": "off"})
        served = ServedModel.load(config)
        self._backend = DirectBackend(config.engine_settings())
        self._app = create_app(Service(config, ModelTable([(served, self._backend)])))

    async def post(self, url: str, body: bytes) -> HttpReply:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": url, "headers": headers}
        await self._app(scope, inbox.get, send)
        start, *parts = sent
        if start["status"] != 200:
            await self.check()
        data = b"".join(part["body"] for part in parts)
        return HttpReply.of(start["status"], Headers(raw=start["headers"]), data)

    async def check(self) -> None:
        self._backend.check()

    def close(self) -> None:
        self._backend.close()
