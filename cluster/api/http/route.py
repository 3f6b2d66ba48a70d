"""One HTTP route: who may call it, what it takes, and what it does."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from shoal.cluster.api.auth import Access
from shoal.cluster.api.http.dialect import HttpDialect
from shoal.cluster.api.http.exchange import Exchange
from shoal.cluster.api.limits import check_chat_size
from shoal.cluster.api.openai.dialect import OPENAI
from shoal.cluster.api.service import Service
from shoal.engine.parsing import WireModel, json_object, validated

T = TypeVar("T")
W = TypeVar("W", bound=WireModel)


@dataclass(frozen=True)
class Route:
    method: str
    path: str  # may have one {variable}
    handler: Callable[[Service, Exchange], Coroutine[Any, Any, None]]
    body: type[WireModel] | None = None
    access: Access = "inference"
    is_probe: bool = False
    dialect: HttpDialect = OPENAI
    streams: bool = False  # if the body asks for it


async def offload(service: Service, exchange: Exchange, work: Callable[[], T]) -> T:
    return await service.offload(
        exchange.record.caller, len(exchange.body), lambda: exchange.body.count(b'"') // 2, work
    )


def take_body(service: Service, exchange: Exchange, kind: type[W]) -> W:
    fields, exchange.body = json_object(exchange.body, "the body"), b""
    check_chat_size(fields, service.settings.limits)
    return validated(kind, fields, tolerance=service.ignored.tolerance)
