"""gRPC's messages that embed and rerank."""

from typing import Any

from shoal.cluster.api.pooling.serving import PooledAnswer
from shoal.engine.errors import InvalidRequest
from shoal.engine.pooling.call import TextCall
from shoal.protos import generation_pb2 as pb


def text_call(message: pb.EmbedRequest | pb.RerankRequest) -> TextCall:
    def optional(*names: str) -> dict[str, Any]:
        return {name: getattr(message, name) for name in names if message.HasField(name)}  # type: ignore[arg-type]

    shared: dict[str, Any] = optional("prompt_name", "prompt") | {
        "model": message.model,
        "truncate": message.truncate,
    }
    if isinstance(message, pb.RerankRequest):
        documents = list(message.documents)
        return TextCall(documents, message.query, "documents", **shared, **optional("top_n"))
    if message.texts and message.tokenized:
        raise InvalidRequest("texts: set it or tokenized, not both")
    texts: list[str | list[int]] = [*message.texts, *(list(t.token_ids) for t in message.tokenized)]
    field = "tokenized" if message.tokenized else "texts"
    return TextCall(texts, None, field, **shared, **optional("dimensions"))


def embed_response(answer: PooledAnswer) -> pb.EmbedResponse:
    reply = pb.EmbedResponse(**_envelope(answer))
    for row in answer.vectors:
        reply.embeddings.add().values.extend(row.tolist())
    return reply


def rerank_response(answer: PooledAnswer) -> pb.RerankResponse:
    reply = pb.RerankResponse(**_envelope(answer))
    for index, score in answer.call.ranking(answer.vectors):
        reply.results.add(index=index, relevance_score=score)
    return reply


def _envelope(answer: PooledAnswer) -> dict[str, Any]:
    usage = {name: getattr(answer.usage, name) for name in pb.Usage.DESCRIPTOR.fields_by_name}
    return {
        "usage": usage,
        "request_id": answer.request_id,
        "model": answer.model,
        "system_fingerprint": answer.fingerprint or "",
    }
