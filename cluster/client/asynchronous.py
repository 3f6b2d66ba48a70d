"""The client for asyncio."""

# ruff: noqa: ASYNC109 (a timeout here is a deadline that travels to the server)

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import grpc
from google.protobuf.message import Message

from shoal.cluster.client import requests
from shoal.cluster.client.connection import DEFAULT_ADDRESS, Attempts, Gateways, cluster_status
from shoal.cluster.client.requests import PromptLike, TextsLike
from shoal.cluster.client.transcript import Transcript
from shoal.cluster.status import ClusterStatus
from shoal.protos import generation_pb2 as pb
from shoal.protos.generation_pb2_grpc import GenerationServiceStub


class AsyncClient:
    """`Client`, with `await` and `async for`. It belongs to the event loop that first uses it."""

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        reconnect_s: float = 60.0,
    ) -> None:
        self._gateways = Gateways(address, api_key, tls, reconnect_s)
        self._channels: list[grpc.aio.Channel] = []

    async def generate(
        self, prompt: PromptLike = None, *, timeout: float | None = None, **arguments: Any
    ) -> pb.GenerateResponse:
        transcript = Transcript(requests.generate_request(prompt, arguments))
        async for _ in self._follow(transcript, timeout):
            pass
        return transcript.whole()

    def stream(
        self, prompt: PromptLike = None, *, timeout: float | None = None, **arguments: Any
    ) -> AsyncGenerator[pb.GenerateResponse]:
        return self._follow(Transcript(requests.generate_request(prompt, arguments)), timeout)

    async def embed(
        self, texts: TextsLike, *, timeout: float | None = None, **arguments: Any
    ) -> pb.EmbedResponse:
        request = requests.embed_request(texts, {"timeout_s": timeout, **arguments})
        reply: pb.EmbedResponse = await self._call("Embed", request, timeout, may_be_long=True)
        return reply

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        timeout: float | None = None,
        **arguments: Any,
    ) -> pb.RerankResponse:
        request = requests.rerank_request(query, documents, {"timeout_s": timeout, **arguments})
        reply: pb.RerankResponse = await self._call("Rerank", request, timeout, may_be_long=True)
        return reply

    async def tokenize(
        self, prompt: str | None = None, *, timeout: float | None = None, **arguments: Any
    ) -> list[int]:
        reply = await self._call("Tokenize", requests.tokenize_request(prompt, arguments), timeout)
        return list(reply.token_ids)

    async def detokenize(
        self,
        token_ids: Iterable[int],
        *,
        skip_special_tokens: bool = False,
        timeout: float | None = None,
    ) -> str:
        request = requests.detokenize_request(token_ids, skip_special_tokens)
        return str((await self._call("Detokenize", request, timeout)).text)

    async def status(self, *, timeout: float | None = None) -> ClusterStatus:
        return cluster_status(await self._call("GetStatus", pb.GetStatusRequest(), timeout))

    async def drain_replica(self, replica_id: str, *, timeout: float | None = None) -> None:
        await self._call("DrainReplica", pb.DrainReplicaRequest(replica_id=replica_id), timeout)

    async def load_adapter(
        self, name: str, source: str, *, model: str | None = None, timeout: float | None = None
    ) -> str:
        """Serve the adapter in a folder of the server's, or on the Hub. Returns its digest."""
        request = pb.LoadAdapterRequest(name=name, source=source, model=model or "")
        return str((await self._call("LoadAdapter", request, timeout)).digest)

    async def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        await self._call("UnloadAdapter", pb.UnloadAdapterRequest(name=name), timeout)

    async def update_weights(
        self, source: str, *, model: str | None = None, timeout: float | None = None
    ) -> str:
        """Returns the new weights' digest, once every replica has them."""
        request = pb.UpdateWeightsRequest(source=source, model=model or "")
        return str((await self._call("UpdateWeights", request, timeout, may_be_long=True)).digest)

    async def close(self) -> None:
        self._gateways.closed = True
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _stubs(self) -> list[Any]:
        self._channels = self._gateways.open_channels(grpc.aio)
        return [GenerationServiceStub(channel) for channel in self._channels]

    async def _call(
        self, method: str, request: Message, timeout: float | None, *, may_be_long: bool = False
    ) -> Any:
        attempts = Attempts(self._gateways, timeout)
        while True:
            settings = attempts.call_settings()
            try:
                return await getattr(self._stubs[attempts.channel(quiet=may_be_long)], method)(
                    request, **settings
                )
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.failed(failure))

    async def _follow(
        self, transcript: Transcript, timeout: float | None
    ) -> AsyncGenerator[pb.GenerateResponse]:
        attempts = Attempts(self._gateways, timeout)
        while not transcript.complete:
            settings = attempts.call_settings()
            request = transcript.next_request(settings["timeout"])
            call = self._stubs[attempts.gateway].GenerateStream(request, **settings)
            try:
                async for reply in call:
                    if not reply.request_id:  # a heartbeat
                        continue
                    attempts.heard()
                    transcript.add(reply)
                    yield reply
                transcript.check_complete()
            except grpc.RpcError as failure:
                if not transcript.complete:
                    await asyncio.sleep(attempts.failed(failure))
            finally:
                call.cancel()
