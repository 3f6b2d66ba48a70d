"""A batch's target at the other end of HTTP."""

import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from shoal.cluster.batch.results import HttpReply
from shoal.cluster.transport.pem_files import client_context
from shoal.engine.errors import SetupError, Unauthenticated, Unavailable

_CHECK_S = 15
_JSON = {"content-type": "application/json"}


class RemoteTarget:
    model = ""

    def __init__(self, http: aiohttp.ClientSession, root: str) -> None:
        self._http, self._root = http, root

    async def post(self, url: str, body: bytes) -> HttpReply:
        return await self._call("POST", url, body, None)

    async def check(self) -> None:
        reply = await self._call("GET", "/v1/models", None, _CHECK_S)
        if reply.status == 429 and self.model:
            return
        if reply.status == 429 or reply.status >= 500:
            raise Unavailable(f"{self._root} is not ready: {reply.error['message']}")
        try:
            card = reply.body["data"][0]
            self.model = self.model or str(card.get("root") or card["id"])
        except (LookupError, TypeError, AttributeError):
            cause = f"HTTP {reply.status} from /v1/models"
            raise SetupError(
                f"{self._root} does not answer as OpenAI's API does: {cause}"
            ) from None

    async def _call(
        self, method: str, url: str, body: bytes | None, timeout_s: float | None
    ) -> HttpReply:
        try:
            async with self._http.request(
                method,
                self._root + url,
                data=body,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=_CHECK_S),
            ) as response:
                reply = HttpReply.of(response.status, response.headers, await response.read())
        except aiohttp.InvalidURL:
            raise SetupError(f"--url: {self._root!r} is not a URL") from None
        except aiohttp.ClientSSLError as error:
            raise SetupError(f"TLS failed: {error}") from None
        except aiohttp.ClientConnectorError as error:
            cause = "Connection refused" if error.errno == errno.ECONNREFUSED else error.os_error
            raise Unavailable(f"cannot reach {self._root}: {cause}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            what = str(error)[:200] or "it timed out"
            raise Unavailable(f"the call to {self._root} broke off: {what}") from None
        if reply.status in (401, 403):  # every line would get it
            raise Unauthenticated(reply.error["message"])
        return reply


@asynccontextmanager
async def remote_target(
    url: str, api_key: str | None, ca_file: Path | None
) -> AsyncIterator[RemoteTarget]:
    """`url` is the server's root, or its /v1."""
    trust = client_context(ca_file) if ca_file else True
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=trust),
        headers=_JSON | ({"authorization": f"Bearer {api_key}"} if api_key else {}),
    ) as http:
        target = RemoteTarget(http, url.rstrip("/").removesuffix("/v1"))
        await target.check()
        yield target
