"""Every HTTP route: who may call it, what it takes, and what it does."""

import re
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from shoal.cluster.api import metrics
from shoal.cluster.api.auth import Access
from shoal.cluster.api.http.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GeneratingBody,
    TokenizeBody,
)
from shoal.cluster.api.http.exchange import Exchange
from shoal.cluster.api.http.replies import ChatReply, CompletionReply, Reply
from shoal.cluster.api.limits import check_chat_size
from shoal.cluster.api.parsing import Json, WireModel, json_object, validated
from shoal.cluster.api.prepare import Prepared
from shoal.cluster.api.service import Service
from shoal.engine.errors import Unavailable

T = TypeVar("T")
W = TypeVar("W", bound=WireModel)

_STARTED = int(time.time())


@dataclass(frozen=True)
class Route:
    method: str
    path: str  # may have one {variable}
    handler: Callable[[Service, Exchange], Coroutine[Any, Any, None]]
    body: type[WireModel] | None = None
    access: Access = "inference"
    is_probe: bool = False

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(re.sub(r"\\\{\w+\\\}", "(.+)", re.escape(self.path)) + "/?")


async def complete(service: Service, exchange: Exchange) -> None:
    """Continue a prompt, or each of a list."""
    await _generate(service, exchange, CompletionBody, CompletionReply)


async def chat(service: Service, exchange: Exchange) -> None:
    """Answer a conversation."""
    await _generate(service, exchange, ChatBody, ChatReply)


async def _generate(
    service: Service, exchange: Exchange, body_kind: type[GeneratingBody], reply_kind: type[Reply]
) -> None:
    record = exchange.record

    def read() -> tuple[GeneratingBody, Prepared]:
        body = _body(service, exchange, body_kind)
        record.require_id(body.request_id)
        return body, service.prepare(body.to_call(service.settings.limits))

    body, prepared = await _offload(service, exchange, read)
    with await service.start(prepared, record) as answer:
        reply = reply_kind(body, answer, service.model.vocabulary, record.request_id)
        if isinstance(body, CompletionBody) and body.echo:
            answer.expect_echo()
        if body.stream:
            await exchange.start_events()
            async for chunks in answer:
                if events := await answer.write(reply.events, chunks):
                    await exchange.write(events)
            await exchange.end(reply.last_events())
        else:
            await exchange.reply(await answer.write(reply.whole, await answer.collect()))


async def tokenize(service: Service, exchange: Exchange) -> None:
    """Give the token ids that a prompt or a conversation becomes."""

    def work() -> Json:
        body = _body(service, exchange, TokenizeBody)
        ids = service.tokenize(body.to_call())
        tokenizer = service.model.vocabulary.tokenizer
        return {
            "count": len(ids),
            "max_model_len": service.backend.max_model_len,
            "tokens": ids,
            "token_strs": tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None,
        }

    await exchange.reply_json(await _offload(service, exchange, work))


async def detokenize(service: Service, exchange: Exchange) -> None:
    """Give the text of token ids."""

    def work() -> Json:
        body = _body(service, exchange, DetokenizeBody)
        return {"prompt": service.detokenize(body.model, body.tokens, body.skip_special_tokens)}

    await exchange.reply_json(await _offload(service, exchange, work))


async def tokenizer_info(service: Service, exchange: Exchange) -> None:
    """Give the special tokens and the chat template, for clients that have no tokenizer."""
    tokens: Json = {"bos_token": None, "eos_token": None, "pad_token": None}
    tokens |= service.model.vocabulary.tokenizer.special_tokens_map
    await exchange.reply_json({**tokens, "chat_template": service.model.template.text})


async def list_models(service: Service, exchange: Exchange) -> None:
    """List the names that the model is served under."""
    cards = [_model_card(service, name) for name in service.model.names]
    await exchange.reply_json({"object": "list", "data": cards})


async def get_model(service: Service, exchange: Exchange) -> None:
    """Describe the model."""
    await exchange.reply_json(_model_card(service, service.model.resolve(exchange.argument)))


async def health(service: Service, exchange: Exchange) -> None:
    """Say whether the server takes requests."""
    if not service.backend.healthy:
        raise Unavailable("the server is starting or draining")
    await exchange.reply_json({"status": "ok"})


async def live(service: Service, exchange: Exchange) -> None:
    """Say that the process answers."""
    await exchange.reply_json({"status": "ok"})


async def status(service: Service, exchange: Exchange) -> None:
    """Describe the router and every replica."""
    await exchange.reply((await service.backend.status()).model_dump_json().encode())


async def get_metrics(service: Service, exchange: Exchange) -> None:
    """Give the cluster's metrics, for Prometheus."""
    text = await service.render_metrics()
    await exchange.reply(text, headers={"content-type": metrics.CONTENT_TYPE})


async def drain(service: Service, exchange: Exchange) -> None:
    """Move one replica's streams away and replace it."""
    await service.backend.drain_replica(exchange.argument)
    await exchange.reply_json({"draining": exchange.argument})


async def _offload(service: Service, exchange: Exchange, work: Callable[[], T]) -> T:
    return await service.offload(len(exchange.body), lambda: exchange.body.count(b'"') // 2, work)


def _body(service: Service, exchange: Exchange, kind: type[W]) -> W:
    fields, exchange.body = json_object(exchange.body, "the body"), b""
    check_chat_size(fields, service.settings.limits)
    return validated(kind, fields)


def _model_card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "shoal",
        "root": service.model.source,  # vLLM's tools find the tokenizer by it
        "max_model_len": service.backend.max_model_len,
    }


ROUTES = (
    Route("POST", "/v1/chat/completions", chat, ChatBody),
    Route("POST", "/v1/completions", complete, CompletionBody),
    Route("GET", "/v1/models", list_models),
    Route("GET", "/v1/models/{model}", get_model),
    Route("POST", "/tokenize", tokenize, TokenizeBody),
    Route("POST", "/detokenize", detokenize, DetokenizeBody),
    Route("GET", "/tokenizer_info", tokenizer_info),
    Route("GET", "/health", health, access="open", is_probe=True),
    Route("GET", "/live", live, access="open", is_probe=True),
    Route("GET", "/status", status, is_probe=True),
    Route("GET", "/metrics", get_metrics, access="metrics", is_probe=True),
    Route("POST", "/replicas/{id}/drain", drain, access="admin"),
)
