"""The client for threads."""

import os
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Self

import grpc
from google.protobuf.message import Message

from shoal.cluster.client import requests
from shoal.cluster.client.connection import DEFAULT_ADDRESS, Attempts, Gateways, cluster_status
from shoal.cluster.client.relay import relay
from shoal.cluster.client.requests import PromptLike, TextsLike
from shoal.cluster.client.transcript import Transcript
from shoal.cluster.status import ClusterStatus
from shoal.protos import generation_pb2 as pb
from shoal.protos.generation_pb2_grpc import GenerationServiceStub


class Client:
    """Safe to share between threads, and to interrupt.

    `address` is one gateway's HOST:PORT, or a list to fall back through. `tls` is True to trust
    the usual authorities, or the path of one's certificate. A generation that loses its gateway
    carries on where it was, if any gateway answers within `reconnect_s`.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        reconnect_s: float = 60.0,
    ) -> None:
        self._gateways = Gateways(address, api_key, tls, reconnect_s)
        self._channels = self._gateways.open_channels(grpc)
        self._stubs = [GenerationServiceStub(channel) for channel in self._channels]

    def generate(
        self, prompt: PromptLike = None, *, timeout: float | None = None, **arguments: Any
    ) -> pb.GenerateResponse:
        """The whole answer to text, token ids or `messages=`.

        Other arguments are options, or fields of `GenerateRequest` and its `ChatOptions`.
        """
        transcript = Transcript(requests.generate_request(prompt, arguments))
        for _ in self._follow(transcript, timeout):
            pass
        return transcript.whole()

    def stream(
        self, prompt: PromptLike = None, *, timeout: float | None = None, **arguments: Any
    ) -> Generator[pb.GenerateResponse, None, None]:
        """As `generate`, in deltas. The last has the usage. Closing it cancels the request."""
        return self._follow(Transcript(requests.generate_request(prompt, arguments)), timeout)

    def embed(
        self, texts: TextsLike, *, timeout: float | None = None, **arguments: Any
    ) -> pb.EmbedResponse:
        """A vector for each text, or each list of token ids. Arguments are `EmbedRequest`'s."""
        request = requests.embed_request(texts, {"timeout_s": timeout, **arguments})
        reply: pb.EmbedResponse = self._call("Embed", request, timeout, may_be_long=True)
        return reply

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        timeout: float | None = None,
        **arguments: Any,
    ) -> pb.RerankResponse:
        """The documents' indices and scores, best first. Arguments are `RerankRequest`'s."""
        request = requests.rerank_request(query, documents, {"timeout_s": timeout, **arguments})
        reply: pb.RerankResponse = self._call("Rerank", request, timeout, may_be_long=True)
        return reply

    def tokenize(
        self, prompt: str | None = None, *, timeout: float | None = None, **arguments: Any
    ) -> list[int]:
        """The ids that `generate` would use for text or `messages=`."""
        request = requests.tokenize_request(prompt, arguments)
        return list(self._call("Tokenize", request, timeout).token_ids)

    def detokenize(
        self,
        token_ids: Iterable[int],
        *,
        skip_special_tokens: bool = False,
        timeout: float | None = None,
    ) -> str:
        request = requests.detokenize_request(token_ids, skip_special_tokens)
        return str(self._call("Detokenize", request, timeout).text)

    def status(self, *, timeout: float | None = None) -> ClusterStatus:
        return cluster_status(self._call("GetStatus", pb.GetStatusRequest(), timeout))

    def drain_replica(self, replica_id: str, *, timeout: float | None = None) -> None:
        """Move one replica's streams away and replace it."""
        self._call("DrainReplica", pb.DrainReplicaRequest(replica_id=replica_id), timeout)

    def load_adapter(
        self, name: str, source: str, *, model: str | None = None, timeout: float | None = None
    ) -> str:
        """Serve the adapter in a folder of the server's, or on the Hub. Returns its digest."""
        request = pb.LoadAdapterRequest(name=name, source=source, model=model or "")
        return str(self._call("LoadAdapter", request, timeout).digest)

    def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        self._call("UnloadAdapter", pb.UnloadAdapterRequest(name=name), timeout)

    def update_weights(
        self, source: str, *, model: str | None = None, timeout: float | None = None
    ) -> str:
        """Returns the new weights' digest, once every replica has them."""
        request = pb.UpdateWeightsRequest(source=source, model=model or "")
        return str(self._call("UpdateWeights", request, timeout, may_be_long=True).digest)

    def close(self) -> None:
        """Cancels every call in progress."""
        self._gateways.closed = True
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self, method: str, request: Message, timeout: float | None, *, may_be_long: bool = False
    ) -> Any:
        attempts = Attempts(self._gateways, timeout)
        while True:
            send = getattr(self._stubs[attempts.channel(quiet=may_be_long)], method).future
            start = partial(send, request, **attempts.call_settings())
            try:
                with closing(relay(start, lambda call: [call.result()])) as replies:
                    return next(replies)
            except grpc.RpcError as failure:
                time.sleep(attempts.failed(failure))

    def _follow(
        self, transcript: Transcript, timeout: float | None
    ) -> Generator[pb.GenerateResponse, None, None]:
        attempts = Attempts(self._gateways, timeout)
        while not transcript.complete:
            settings = attempts.call_settings()
            request = transcript.next_request(settings["timeout"])
            start = partial(self._stubs[attempts.gateway].GenerateStream, request, **settings)
            try:
                with closing(relay(start)) as replies:
                    for reply in replies:
                        if not reply.request_id:  # a heartbeat
                            continue
                        attempts.heard()
                        transcript.add(reply)
                        yield reply
                transcript.check_complete()
            except grpc.RpcError as failure:
                if not transcript.complete:
                    time.sleep(attempts.failed(failure))
