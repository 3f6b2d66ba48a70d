"""The routes of OpenAI's dialect, and vLLM's for tokens."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from shoal.cluster.api.call import Call
from shoal.cluster.api.http.exchange import Exchange
from shoal.cluster.api.http.route import Route, offload, take_body
from shoal.cluster.api.model_table import TableRow
from shoal.cluster.api.openai.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GeneratingBody,
    TokenizeBody,
)
from shoal.cluster.api.openai.replies import (
    DONE,
    ChatReply,
    CompletionReply,
    Reply,
    error_body,
    event,
)
from shoal.cluster.api.prepare import Prepared
from shoal.cluster.api.service import Service
from shoal.engine.parsing import Json

_STARTED = int(time.time())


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

    def read() -> tuple[GeneratingBody, Callable[[], Awaitable[Prepared]]]:
        body = take_body(service, exchange, body_kind)
        record.require_id(body.request_id)
        call = body.to_call(service.settings.limits)
        return body, service.after_images(
            call, record, partial(service.prepare, call, record.caller)
        )

    body, prepare = await offload(service, exchange, read)
    with await service.start(await prepare(), record) as answer:
        reply = reply_kind(body, answer, record.request_id)
        if isinstance(body, CompletionBody) and body.echo:
            answer.expect_echo()
        if body.stream:
            await exchange.start_events(lambda error: event(error_body(error)) + DONE)
            pace = service.pace()
            async for chunks in answer:
                if events := await answer.write(reply.events, chunks):
                    await exchange.write(events)
                    await pace.after(len(events))
            await exchange.end(reply.last_events())
        else:
            await exchange.reply(await answer.write(reply.whole, await answer.collect()))


async def tokenize(service: Service, exchange: Exchange) -> None:
    """Give the token ids that a prompt or a conversation becomes."""

    def read() -> Callable[[], Awaitable[Json]]:
        body = take_body(service, exchange, TokenizeBody)
        call = body.to_call()
        return service.after_images(call, exchange.record, partial(work, body, call))

    def work(body: TokenizeBody, call: Call) -> Json:
        ids, listing = service.tokenize(call), service.tokenizing(call)
        tokenizer = listing.model.vocabulary.tokenizer
        return {
            "count": len(ids),
            "max_model_len": listing.backend.max_model_len,
            "tokens": ids,
            "token_strs": tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None,
        }

    finish = await offload(service, exchange, read)
    await exchange.reply_json(await finish())


async def detokenize(service: Service, exchange: Exchange) -> None:
    """Give the text of token ids."""

    def work() -> Json:
        body = take_body(service, exchange, DetokenizeBody)
        return {"prompt": service.detokenize(body.model, body.tokens, body.skip_special_tokens)}

    await exchange.reply_json(await offload(service, exchange, work))


async def tokenizer_info(service: Service, exchange: Exchange) -> None:
    """Give the special tokens and the chat template, for clients that have no tokenizer."""
    tokens: Json = {"bos_token": None, "eos_token": None, "pad_token": None}
    model = service.models.find_tokenizer(exchange.query("model")).model
    tokenizer = model.vocabulary.tokenizer
    tokens |= {**tokenizer.special_tokens_map, "tokenizer_class": type(tokenizer).__name__}
    await exchange.reply_json({**tokens, "chat_template": model.template.text})


async def list_models(service: Service, exchange: Exchange) -> None:
    """List the names that a call may give as its model."""
    cards = [_model_card(name, row) for name, row in service.models.by_name.items()]
    await exchange.reply_json({"object": "list", "data": cards})


async def get_model(service: Service, exchange: Exchange) -> None:
    """Describe the model."""
    name = exchange.argument or service.models.rows[0].name
    await exchange.reply_json(_model_card(name, service.models.row(name)))


def _model_card(name: str, row: TableRow) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "shoal",
        "root": row.source,  # vLLM's tools find the tokenizer by it
        "parent": None if name in row.names else row.name,  # of an adapter
        "max_model_len": row.backend.max_model_len,
        "tasks": row.tasks,
    } | ({"error": row.fault} if row.fault else {})


ROUTES = (
    Route("POST", "/v1/chat/completions", chat, ChatBody, streams=True),
    Route("POST", "/v1/completions", complete, CompletionBody, streams=True),
    Route("GET", "/v1/models", list_models),
    Route("GET", "/v1/models/{model}", get_model),
    Route("POST", "/tokenize", tokenize, TokenizeBody),
    Route("POST", "/detokenize", detokenize, DetokenizeBody),
    Route("GET", "/tokenizer_info", tokenizer_info),
)
