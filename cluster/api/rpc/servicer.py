"""The methods of `shoal.v1.GenerationService` and `grpc.health.v1.Health`.

They run on our own listener and behind Ray Serve's proxy, whose context can neither abort nor
tell the deadline. So a method that fails sets the status, and then raises its `ShoalError`.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol, TypeVar
from urllib.parse import unquote

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from shoal.cluster.api import changes
from shoal.cluster.api.answer import Answer
from shoal.cluster.api.auth import Access
from shoal.cluster.api.call import Call
from shoal.cluster.api.limits import check_body_size
from shoal.cluster.api.pooling.messages import embed_response, rerank_response, text_call
from shoal.cluster.api.pooling.serving import PooledAnswer, PreparedTexts, pool_texts, prepare_texts
from shoal.cluster.api.prepare import Prepared
from shoal.cluster.api.rpc.replies import ReplyWriter
from shoal.cluster.api.rpc.requests import (
    count_parts,
    decoded,
    generate_call,
    parsed,
    tokenize_call,
)
from shoal.cluster.api.service import Service
from shoal.cluster.api.telemetry.record import Record
from shoal.engine.errors import InvalidRequest, NotFound, Overloaded, ShoalError
from shoal.protos import generation_pb2 as pb

M = TypeVar("M", bound=Message)
P = TypeVar("P", pb.EmbedRequest, pb.RerankRequest)
T = TypeVar("T")

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["GenerationService"].full_name
_MAX_DETAILS = 600  # characters: a status travels in metadata, which clients cap at 8 KiB
_WATCH_PERIOD_S = 0.25
_NO_DEADLINE_S = 1e8


class Context(Protocol):
    def invocation_metadata(self) -> Iterable[Any] | None: ...
    def peer(self) -> str: ...
    def set_code(self, code: grpc.StatusCode, /) -> None: ...
    def set_details(self, details: str, /) -> None: ...
    def set_trailing_metadata(self, metadata: Any, /) -> None: ...


def text_metadata(context: Context) -> dict[str, str]:
    return {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}


def _peer_address(context: Context) -> str:
    """gRPC spells it like ipv4:127.0.0.1:5000."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0]


def _timeout_s(message: pb.GenerateRequest | pb.EmbedRequest | pb.RerankRequest) -> float:
    timeout_s = message.timeout_s if message.HasField("timeout_s") else math.inf
    if not timeout_s > 0:
        raise InvalidRequest("timeout_s: it must be more than 0")
    return timeout_s


def _deadline(record: Record, timeout_s: float, context: Context) -> float | None:
    deadline, now = record.started + timeout_s, time.monotonic()
    if (remaining_s := getattr(context, "time_remaining", lambda: None)()) is not None:
        deadline = min(deadline, now + remaining_s)
    return deadline if deadline - now < _NO_DEADLINE_S else None


class Servicer:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(
        self, request: pb.GenerateRequest | bytes, context: Context
    ) -> pb.GenerateResponse:
        with (
            self._call("Generate", context) as record,
            await self._start(request, context, record) as answer,
        ):
            writer = ReplyWriter(answer, record.request_id, streams=False)
            return await answer.write(writer, await answer.collect())

    async def GenerateStream(
        self, request: pb.GenerateRequest | bytes, context: Context
    ) -> AsyncGenerator[pb.GenerateResponse]:
        with (
            self._call("GenerateStream", context) as record,
            await self._start(request, context, record) as answer,
        ):
            writer = ReplyWriter(answer, record.request_id, streams=True)
            if answer.finished:  # resumed after its last token
                yield writer([])
            pace = self._service.pace()
            async for chunks in answer:
                yield (reply := await answer.write(writer, chunks))
                if not answer.finished:
                    await pace.after(reply.ByteSize())

    async def Embed(self, request: pb.EmbedRequest | bytes, context: Context) -> pb.EmbedResponse:
        with self._call("Embed", context) as record:
            answer = await self._pool(pb.EmbedRequest, request, context, record)
            return await answer.written(embed_response)

    async def Rerank(
        self, request: pb.RerankRequest | bytes, context: Context
    ) -> pb.RerankResponse:
        with self._call("Rerank", context) as record:
            return rerank_response(await self._pool(pb.RerankRequest, request, context, record))

    async def Tokenize(
        self, request: pb.TokenizeRequest | bytes, context: Context
    ) -> pb.TokenizeResponse:
        def read(message: pb.TokenizeRequest) -> Callable[[], Awaitable[pb.TokenizeResponse]]:
            call = tokenize_call(message, self._service.settings.limits)
            return self._service.after_images(call, record, partial(work, call))

        def work(call: Call) -> pb.TokenizeResponse:
            ids = self._service.tokenize(call)
            room = self._service.tokenizing(call).backend.max_model_len or 0
            return pb.TokenizeResponse(token_ids=ids, count=len(ids), max_model_len=room)

        with self._call("Tokenize", context) as record:
            finish = await self._read(record, pb.TokenizeRequest, request, read)
            return await finish()

    async def Detokenize(
        self, request: pb.DetokenizeRequest | bytes, context: Context
    ) -> pb.DetokenizeResponse:
        def work(message: pb.DetokenizeRequest) -> str:
            ids = list(message.token_ids)
            return self._service.detokenize(message.model, ids, message.skip_special_tokens)

        with self._call("Detokenize", context) as record:
            return pb.DetokenizeResponse(
                text=await self._read(record, pb.DetokenizeRequest, request, work)
            )

    async def GetStatus(
        self, request: pb.GetStatusRequest | bytes, context: Context
    ) -> pb.GetStatusResponse:
        with self._call("GetStatus", context, is_probe=True):
            self._parsed(pb.GetStatusRequest, request)
            status = await self._service.status()
            return ParseDict(
                status.model_dump(), pb.GetStatusResponse(), ignore_unknown_fields=True
            )

    async def DrainReplica(
        self, request: pb.DrainReplicaRequest | bytes, context: Context
    ) -> pb.DrainReplicaResponse:
        with self._call("DrainReplica", context, "admin"):
            replica_id = self._parsed(pb.DrainReplicaRequest, request).replica_id
            await self._service.drain_replica(replica_id)
            return pb.DrainReplicaResponse()

    async def LoadAdapter(
        self, request: pb.LoadAdapterRequest | bytes, context: Context
    ) -> pb.LoadAdapterResponse:
        with self._call("LoadAdapter", context, "admin"):
            asked, models = self._parsed(pb.LoadAdapterRequest, request), self._service.models
            loaded = await changes.load_adapter(models, asked.name, asked.source, asked.model)
            return pb.LoadAdapterResponse(digest=loaded.digest)

    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest | bytes, context: Context
    ) -> pb.UnloadAdapterResponse:
        with self._call("UnloadAdapter", context, "admin"):
            name = self._parsed(pb.UnloadAdapterRequest, request).name
            await changes.unload_adapter(self._service.models, name)
            return pb.UnloadAdapterResponse()

    async def UpdateWeights(
        self, request: pb.UpdateWeightsRequest | bytes, context: Context
    ) -> pb.UpdateWeightsResponse:
        with self._call("UpdateWeights", context, "admin"):
            asked, models = self._parsed(pb.UpdateWeightsRequest, request), self._service.models
            model, edition = await changes.update_weights(models, asked.source, asked.model)
            return pb.UpdateWeightsResponse(model=model, digest=edition.digest)

    async def Check(
        self, request: HealthCheckRequest | bytes, context: Context
    ) -> HealthCheckResponse:
        with self._call("Check", context, "open", is_probe=True):
            health = self._health(self._parsed(HealthCheckRequest, request).service)
            if health.status == HealthCheckResponse.SERVICE_UNKNOWN:
                raise NotFound(f"the only service here is {SERVICE_NAME}")
            return health

    async def Watch(
        self, request: HealthCheckRequest | bytes, context: Context
    ) -> AsyncGenerator[HealthCheckResponse]:
        with self._call("Watch", context, "open", is_probe=True):
            name = self._parsed(HealthCheckRequest, request).service
        told = None
        while True:
            if (health := self._health(name)) != told:
                yield (told := health)
            await asyncio.sleep(_WATCH_PERIOD_S)

    def _parsed(self, kind: type[M], request: M | bytes) -> M:
        return parsed(kind, request, self._service.ignored.tolerance)

    def _health(self, name: str) -> HealthCheckResponse:
        if name not in ("", SERVICE_NAME):
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._service.healthy else "NOT_SERVING")

    @contextmanager
    def _call(
        self, method: str, context: Context, access: Access = "inference", *, is_probe: bool = False
    ) -> Iterator[Record]:
        metadata = text_metadata(context)
        peer = _peer_address(context) if access == "admin" else ""
        record = Record("grpc", method, is_probe=is_probe)
        record.suggest_id(metadata.get("x-request-id"))
        try:
            with self._service.track(record):
                self._service.identify(record, metadata, access, peer)
                yield record
        except ShoalError as error:
            trailers = [("x-request-id", record.request_id)]
            if isinstance(error, Overloaded):
                trailers.append(("retry-after", str(error.retry_after_s)))
            context.set_trailing_metadata(trailers)
            context.set_code(grpc.StatusCode[error.code])
            context.set_details(str(error)[:_MAX_DETAILS])
            raise
        context.set_trailing_metadata([("x-request-id", record.request_id)])

    async def _read(
        self, record: Record, kind: type[M], request: M | bytes, work: Callable[[M], T]
    ) -> T:
        size = len(request) if isinstance(request, bytes) else request.ByteSize()
        check_body_size(size, self._service.settings.limits)
        message = cache(lambda: decoded(kind, request))
        return await self._service.offload(
            record.caller,
            size,
            lambda: count_parts(message()),
            lambda: work(self._parsed(kind, message())),
        )

    async def _start(
        self, request: pb.GenerateRequest | bytes, context: Context, record: Record
    ) -> Answer:
        def work(message: pb.GenerateRequest) -> tuple[Callable[[], Awaitable[Prepared]], float]:
            record.require_id(message.request_id)
            timeout_s = _timeout_s(message)
            call = generate_call(message, self._service.settings.limits)
            prepare = partial(self._service.prepare, call, record.caller)
            return self._service.after_images(call, record, prepare), timeout_s

        prepare, timeout_s = await self._read(record, pb.GenerateRequest, request, work)
        prepared = await prepare()
        return await self._service.start(prepared, record, _deadline(record, timeout_s, context))

    async def _pool(
        self, kind: type[P], request: P | bytes, context: Context, record: Record
    ) -> PooledAnswer:
        def work(message: P) -> tuple[float, PreparedTexts]:
            record.require_id(message.request_id)
            return _timeout_s(message), prepare_texts(
                self._service, text_call(message), record.caller
            )

        timeout_s, texts = await self._read(record, kind, request, work)
        return await pool_texts(self._service, texts, record, _deadline(record, timeout_s, context))
