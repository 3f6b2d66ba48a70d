"""The two protocols that a benchmark can speak."""

import errno
import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import aiohttp
from aiohttp.http import HttpProcessingError

from shoal.cluster.bench.workloads import BenchRequest
from shoal.cluster.transport.pem_files import client_context
from shoal.engine.errors import InvalidRequest, ShoalError, Unavailable

if TYPE_CHECKING:
    from shoal.cluster.client import AsyncClient

# Most tokenizers make one token of each of these, with its space.
_WORDS = (  # noqa: SIM905
    "time year day man world life hand part child eye place work week case point home water room "
    "area money story fact month book job word side kind head house friend hour game line end law "
    "car city name team idea body back face level door health art war party result change reason"
).split()


@dataclass(frozen=True, slots=True)
class Dialect:
    """A way to phrase a job. Not every server takes token ids, `ignore_eos` or completions."""

    prompts: Literal["ids", "text", "chat"] = "ids"
    token_ids: range = range(1000, 30000)
    ignore_eos: bool = True
    caveat: str | None = None


_TEXT = Dialect("text", caveat="it takes no token ids, so prompt lengths are approximate")
_CHAT = Dialect("chat", caveat="it takes only chat messages, so prompt lengths are approximate")
_IDS = [Dialect(), Dialect(token_ids=range(10, 100))]  # the second suits a tiny vocabulary


@dataclass(frozen=True, slots=True)
class TimedReply:
    chunk_times: list[float]  # on `time.perf_counter`'s clock
    output_tokens: int
    prompt_tokens: int
    cached_tokens: int


class Target(Protocol):
    @property
    def dialects(self) -> Sequence[Dialect]:
        """What to try, the most exact first."""

    async def send(self, job: BenchRequest, dialect: Dialect) -> TimedReply:
        """Stream one greedy answer. Raises a `ShoalError`."""


class GrpcTarget:
    dialects = _IDS

    def __init__(self, client: "AsyncClient", model: str | None, timeout_s: float) -> None:
        self._client = client
        self._model = model
        self._timeout_s = timeout_s

    async def send(self, job: BenchRequest, dialect: Dialect) -> TimedReply:
        times = []
        stream = self._client.stream(
            job.text or job.prompt_ids,
            model=self._model,
            timeout=self._timeout_s,
            max_new_tokens=job.output_tokens,
            do_sample=False,
            ignore_eos=True,
        )
        async for response in stream:
            if response.choices:
                times.append(time.perf_counter())
        usage = response.usage
        return TimedReply(times, usage.completion_tokens, usage.prompt_tokens, usage.cached_tokens)


class OpenAiTarget:
    dialects = (
        *_IDS,
        _TEXT,
        _CHAT,
        *(
            replace(d, ignore_eos=False, caveat=f"{d.caveat}, and answers may end early")
            for d in (_TEXT, _CHAT)
        ),
    )

    def __init__(self, http: aiohttp.ClientSession, base_url: str, model: str | None) -> None:
        self._http = http
        self._base_url = base_url
        self.model = model

    async def find_model(self) -> None:
        async with self._call("GET", "models") as response:
            cards = (await response.json(content_type=None))["data"]
            able = [card for card in cards if "complete" in card.get("tasks", ["complete"])]
            self.model = ([card for card in able if not card.get("error")] or cards)[0]["id"]

    async def send(self, job: BenchRequest, dialect: Dialect) -> TimedReply:
        path = "chat/completions" if dialect.prompts == "chat" else "completions"
        times: list[float] = []
        usage: Mapping[str, Any] = {}
        finished = False
        async with self._call("POST", path, self._body(job, dialect)) as response:
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                if line[5:].strip() == b"[DONE]":
                    finished = True
                    continue
                chunk = json.loads(line[5:])
                if chunk.get("error"):
                    raise ShoalError(_message(chunk))
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    finished |= bool(choice.get("finish_reason"))
                    if _has_output(choice):
                        times.append(time.perf_counter())
            if not (finished and times):
                raise ShoalError("the reply was not a whole stream of server-sent events")
            details = usage.get("prompt_tokens_details") or {}
            return TimedReply(
                chunk_times=times,
                output_tokens=int(usage.get("completion_tokens") or len(times)),
                prompt_tokens=int(usage.get("prompt_tokens") or len(job.prompt_ids)),
                cached_tokens=int(details.get("cached_tokens") or 0),
            )

    def _body(self, job: BenchRequest, dialect: Dialect) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": job.output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if dialect.ignore_eos:
            body["ignore_eos"] = True
        if dialect.prompts == "ids":
            return body | {"prompt": job.text or job.prompt_ids}
        text = job.text or " ".join(_WORDS[token_id % len(_WORDS)] for token_id in job.prompt_ids)
        if dialect.prompts == "text":
            return body | {"prompt": text}
        return body | {"messages": [{"role": "user", "content": text}]}

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._base_url}/{path}"
        try:
            async with self._http.request(method, url, json=body) as response:
                if response.status != 200:
                    raise await _refusal(response)
                yield response
        except ShoalError:
            raise
        except TimeoutError:
            raise Unavailable(f"{url} did not answer in time") from None
        except aiohttp.ClientSSLError as error:
            raise Unavailable(f"TLS failed: {error}") from None
        except aiohttp.ClientConnectorError as error:
            cause = "Connection refused" if error.errno == errno.ECONNREFUSED else error.os_error
            raise Unavailable(f"cannot reach {self._base_url}: {cause}") from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise Unavailable(f"the call to {url} broke off: {str(error)[:200]}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ShoalError(f"{url} does not answer as OpenAI's API does") from None


@asynccontextmanager
async def grpc_target(
    connection: Mapping[str, Any], model: str | None, timeout_s: float
) -> AsyncIterator[Target]:
    from shoal.cluster.client import AsyncClient

    async with AsyncClient(**connection) as client:
        yield GrpcTarget(client, model, timeout_s)


@asynccontextmanager
async def open_ai_target(
    url: str, model: str | None, api_key: str | None, timeout_s: float, ca_file: Path | None = None
) -> AsyncIterator[Target]:
    """`url` is the server's root, its /v1, or one of the completion routes."""
    base_url = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    if base_url.count("/") == 2:
        base_url += "/v1"
    trust = client_context(ca_file) if ca_file else True
    async with aiohttp.ClientSession(
        # A connection per request, as from separate users. Reuse would race with idle time-outs.
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=trust),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=10),
    ) as http:
        target = OpenAiTarget(http, base_url, model)
        if model is None:
            await target.find_model()
        yield target


def _has_output(choice: Mapping[str, Any]) -> bool:
    """A chat stream may open with the role alone, and may close with the finish reason alone."""
    delta = choice.get("delta")
    if delta is None:
        return True
    is_frame = "role" in delta or not delta
    return not is_frame or any(value for name, value in delta.items() if name != "role")


async def _refusal(response: aiohttp.ClientResponse) -> ShoalError:
    text = (await response.content.read(4096)).decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        text = _message(json.loads(text))
    kind = InvalidRequest if response.status in (400, 404, 405, 422, 500) else ShoalError
    return kind(f"HTTP {response.status} from {response.url.path}: {text[:300]}")


def _message(body: Mapping[str, Any]) -> str:
    error = body["error"]
    return str(error["message"] if isinstance(error, dict) else error)
