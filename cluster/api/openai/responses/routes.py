"""The route of the Responses dialect."""

from collections.abc import Awaitable, Callable
from functools import partial

from shoal.cluster.api.agents.serving import send_reply, take_agent_body
from shoal.cluster.api.http.exchange import Exchange
from shoal.cluster.api.http.route import Route, offload
from shoal.cluster.api.limits import PromptTooLong
from shoal.cluster.api.openai.responses.bodies import ResponsesBody
from shoal.cluster.api.openai.responses.dialect import RESPONSES
from shoal.cluster.api.openai.responses.replies import ResponseReply, refusal_as_event
from shoal.cluster.api.prepare import Prepared
from shoal.cluster.api.service import Service


async def create_response(service: Service, exchange: Exchange) -> None:
    """Answer a conversation, in OpenAI's Responses dialect."""
    record, tolerance = exchange.record, service.ignored.tolerance

    def read() -> Callable[[], Awaitable[tuple[Prepared, ResponseReply]]]:
        body = take_agent_body(service, exchange, ResponsesBody)
        toolbox = body.toolbox(tolerance)
        call = body.to_call(toolbox, service.settings.limits, tolerance)

        def work() -> tuple[Prepared, ResponseReply]:
            prepared = service.prepare(call, record.caller)
            return prepared, ResponseReply(body, toolbox, prepared, record)

        return service.after_images(call, record, work)

    try:
        prepare = await offload(service, exchange, read)
        prepared, reply = await prepare()
    except PromptTooLong:
        # Codex always streams, and shortens its history only if it hears this as an event.
        if exchange.headers.get("originator", "").lower().startswith("codex"):
            await exchange.start_events(partial(refusal_as_event, record=record))
        raise
    await send_reply(service, exchange, prepared, reply)


ROUTES = (
    Route("POST", "/v1/responses", create_response, ResponsesBody, dialect=RESPONSES, streams=True),
)
