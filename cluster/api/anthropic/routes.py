"""The routes of Anthropic's dialect."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

from shoal.cluster.api.agents.serving import send_reply, take_agent_body
from shoal.cluster.api.anthropic.bodies import CountTokensBody, MessagesBody
from shoal.cluster.api.anthropic.dialect import ANTHROPIC
from shoal.cluster.api.anthropic.replies import MessageReply
from shoal.cluster.api.call import Call
from shoal.cluster.api.http.exchange import Exchange
from shoal.cluster.api.http.route import Route, offload
from shoal.cluster.api.model_table import TableRow
from shoal.cluster.api.prepare import Prepared
from shoal.cluster.api.service import Service
from shoal.engine.parsing import Json

_STARTED = datetime.now(UTC).isoformat(timespec="seconds")


async def create_message(service: Service, exchange: Exchange) -> None:
    """Answer a conversation, in Anthropic's Messages dialect."""

    def read() -> tuple[MessagesBody, Callable[[], Awaitable[Prepared]]]:
        body, record = take_agent_body(service, exchange, MessagesBody), exchange.record
        call = body.to_call(service.settings.limits, service.ignored.tolerance)
        return body, service.after_images(
            call, record, partial(service.prepare, call, record.caller)
        )

    body, prepare = await offload(service, exchange, read)
    prepared = await prepare()
    await send_reply(service, exchange, prepared, MessageReply(body, prepared, exchange.record))


async def count_tokens(service: Service, exchange: Exchange) -> None:
    """Count the tokens of the prompt that a Messages request becomes."""

    def read() -> Callable[[], Awaitable[list[int]]]:
        body = take_agent_body(service, exchange, CountTokensBody)
        chat = body.to_chat(service.settings.limits, service.ignored.tolerance)
        call = Call(chat=chat, model=body.model)
        return service.after_images(call, exchange.record, partial(service.tokenize, call))

    tokenize = await offload(service, exchange, read)
    await exchange.reply_json({"input_tokens": len(await tokenize())})


async def list_model_infos(service: Service, exchange: Exchange) -> None:
    """List the served names, on one page."""
    infos = [_model_info(name, row) for name, row in service.models.by_name.items()]
    ends = {"first_id": infos[0]["id"], "last_id": infos[-1]["id"]}
    await exchange.reply_json({"data": infos, "has_more": False, **ends})


async def get_model_info(service: Service, exchange: Exchange) -> None:
    """Describe the model."""
    name = exchange.argument or service.models.rows[0].name
    await exchange.reply_json(_model_info(name, service.models.row(name)))


def _model_info(name: str, row: TableRow) -> Json:
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": _STARTED,
        "lifecycle": "active",
        "max_input_tokens": row.backend.max_model_len,
    }


ROUTES = (
    Route("POST", "/v1/messages", create_message, MessagesBody, dialect=ANTHROPIC, streams=True),
    Route("POST", "/v1/messages/count_tokens", count_tokens, CountTokensBody, dialect=ANTHROPIC),
    Route("GET", "/v1/models", list_model_infos, dialect=ANTHROPIC),
    Route("GET", "/v1/models/{model}", get_model_info, dialect=ANTHROPIC),
)
