"""The ASGI application: finds the route, checks the key, and turns errors into replies."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from shoal.cluster.api.http import openapi
from shoal.cluster.api.http.exchange import Exchange
from shoal.cluster.api.http.replies import DONE, error_body, event
from shoal.cluster.api.http.routes import ROUTES, Route
from shoal.cluster.api.record import Record
from shoal.cluster.api.service import Service
from shoal.engine.errors import InvalidRequest, NotFound, ShoalError

_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class WrongMethod(InvalidRequest):
    http_status = 405


async def _describe(service: Service, exchange: Exchange) -> None:
    await exchange.reply_json(openapi.document())


_ROUTES = (*ROUTES, Route("GET", "/openapi.json", _describe))


def create_app(service: Service) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await _serve(service, scope, receive, send)

    if not service.settings.cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=service.settings.cors_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "retry-after"],
    )


async def _serve(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
    route, argument = _find(path)
    record = Record("http", route.path if route else "other")
    record.is_probe = route is not None and route.is_probe
    exchange = Exchange(scope, receive, send, record)
    exchange.argument = argument
    record.suggest_id(exchange.headers.get("x-request-id"))
    try:
        with service.track(record):
            service.keys.check(exchange.headers, route.access if route else "inference")
            if route is None:
                raise NotFound(f"there is no route {path[:128]!r}")
            if scope["method"].replace("HEAD", "GET") != route.method:
                raise WrongMethod(f"{route.path} takes {route.method}")
            if route.body is None:
                await route.handler(service, exchange)
            else:
                await exchange.read_body(service.settings.limits)
                await exchange.while_connected(route.handler(service, exchange))
    except ShoalError as error:
        if exchange.streaming:
            await exchange.end(event(error_body(error)) + DONE)
        elif route and isinstance(error, WrongMethod):
            await exchange.reply_json(error_body(error), 405, {"allow": route.method})
        else:
            headers = _ERROR_HEADERS.get(error.http_status, {})
            await exchange.reply_json(error_body(error), error.http_status, headers)


def _find(path: str) -> tuple[Route | None, str]:
    for route in _ROUTES:
        if match := route.pattern.fullmatch(path):
            return route, "".join(match.groups())
    return None, ""
