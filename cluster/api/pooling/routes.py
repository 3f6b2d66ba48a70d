"""The routes that embed and rerank."""

import time
from base64 import b64encode
from typing import TypeVar

import msgspec

from shoal.cluster.api.http.exchange import Exchange
from shoal.cluster.api.http.route import Route, offload, take_body
from shoal.cluster.api.pooling.bodies import EmbeddingsBody, RerankBody
from shoal.cluster.api.pooling.serving import (
    PooledAnswer,
    PreparedTexts,
    pool_texts,
    prepare_texts,
)
from shoal.cluster.api.service import Service
from shoal.engine.parsing import Json

B = TypeVar("B", EmbeddingsBody, RerankBody)


async def embed(service: Service, exchange: Exchange) -> None:
    """Give a vector for a text, or for each of a list."""
    body, answer = await _answer(service, exchange, EmbeddingsBody)
    is_base64 = body.encoding_format == "base64"

    def write(answer: PooledAnswer) -> bytes:
        """Vector by vector, so that a large reply never keeps the streams' thread waiting."""
        rows = (
            b64encode(row.tobytes()).decode() if is_base64 else row.tolist()
            for row in answer.vectors
        )
        data = [
            msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": i, "embedding": row}))
            for i, row in enumerate(rows)
        ]
        reply = {"object": "list", "created": int(time.time()), "data": data}
        return msgspec.json.encode(reply | _envelope("embd", answer))

    await exchange.reply(await answer.written(write))


async def rerank(service: Service, exchange: Exchange) -> None:
    """Order documents by how well they answer a query."""
    body, answer = await _answer(service, exchange, RerankBody)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": body.documents[index]} if body.return_documents else {})
        for index, score in answer.call.ranking(answer.vectors)
    ]
    await exchange.reply_json({"results": results} | _envelope("rerank", answer))


async def _answer(service: Service, exchange: Exchange, kind: type[B]) -> tuple[B, PooledAnswer]:
    record = exchange.record

    def read() -> tuple[B, PreparedTexts]:
        body = take_body(service, exchange, kind)
        record.require_id(body.request_id)
        return body, prepare_texts(service, body.to_call(), record.caller)

    body, texts = await offload(service, exchange, read)
    return body, await pool_texts(service, texts, record)


def _envelope(kind: str, answer: PooledAnswer) -> Json:
    return {
        "id": f"{kind}-{answer.request_id}",
        "model": answer.model,
        "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), answer.usage.prompt_tokens),
        "system_fingerprint": answer.fingerprint,
    }


ROUTES = (
    Route("POST", "/v1/embeddings", embed, EmbeddingsBody),
    *(Route("POST", f"{version}/rerank", rerank, RerankBody) for version in ("/v1", "/v2", "")),
)
