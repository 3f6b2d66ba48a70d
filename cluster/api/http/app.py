"""The ASGI application: checks the key, runs the route, and turns errors into replies."""

from dataclasses import dataclass

from starlette import routing
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from shoal.cluster.api.http import openapi
from shoal.cluster.api.http.dialect import HttpDialect
from shoal.cluster.api.http.exchange import Exchange
from shoal.cluster.api.http.route import Route
from shoal.cluster.api.http.routes import ROUTES
from shoal.cluster.api.openai.dialect import OPENAI
from shoal.cluster.api.service import Service
from shoal.cluster.api.telemetry.record import Record
from shoal.engine.errors import InvalidRequest, NotFound, Overloaded, ShoalError

_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    503: {"retry-after": "1"},
}


class WrongMethod(InvalidRequest):
    http_status = 405


async def _describe(service: Service, exchange: Exchange) -> None:
    await exchange.reply_json(openapi.document())


_ROUTES = (*ROUTES, Route("GET", "/openapi.json", _describe))


def create_app(service: Service) -> ASGIApp:
    by_path: dict[str, list[Route]] = {}
    for route in _ROUTES:
        by_path.setdefault(route.path, []).append(route)
    mounted = [
        # A model's name may have slashes.
        routing.Route(path.replace("}", ":path}") + slash, _Endpoint(service, routes))
        for path, routes in by_path.items()
        for slash in ("", "/")
    ]
    router = routing.Router(mounted, redirect_slashes=False, default=_Endpoint(service, []))

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await router(scope, receive, send)

    if not service.settings.cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=service.settings.cors_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=[*sorted({route.dialect.id_header for route in _ROUTES}), "retry-after"],
    )


@dataclass(frozen=True, slots=True)
class _Endpoint:
    """It takes any method, and a missing route too, so that the key is checked before those."""

    service: Service
    routes: list[Route]  # of one path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        names = {name.decode("latin-1") for name, _ in scope["headers"]}
        own = [route for route in self.routes if route.dialect.client_header in names]
        route = next(iter(own or self.routes), None)
        dialect = route.dialect if route else _likely_dialect(scope["path"], names)
        await _serve(self.service, route, dialect, scope, receive, send)


def _likely_dialect(path: str, header_names: set[str]) -> HttpDialect:
    """For a path that has no route."""
    for route in _ROUTES:
        if route.dialect.client_header in header_names:
            return route.dialect
    return next((r.dialect for r in _ROUTES if path.startswith(f"{r.path}/")), OPENAI)


async def _serve(
    service: Service,
    route: Route | None,
    dialect: HttpDialect,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    record = Record("http", route.path if route else "other")
    record.is_probe = route is not None and route.is_probe
    exchange = Exchange(scope, receive, send, record)
    exchange.argument = "".join(scope.get("path_params", {}).values())
    exchange.id_headers.add(dialect.id_header)
    record.suggest_id(exchange.headers.get("x-request-id"))
    try:
        with service.track(record):
            access = route.access if route else "inference"
            service.identify(record, exchange.headers, access, (scope.get("client") or [""])[0])
            if route is None:
                raise NotFound(f"there is no route {scope['path'][:128]!r}")
            if scope["method"].replace("HEAD", "GET") != route.method:
                raise WrongMethod(f"{route.path} takes {route.method}")
            if route.body is None:
                await route.handler(service, exchange)
            else:
                await exchange.read_body(service.settings.limits)
                await exchange.while_connected(route.handler(service, exchange))
    except ShoalError as error:
        if exchange.failure_events:
            await exchange.end(exchange.failure_events(error))
        elif route and isinstance(error, WrongMethod):
            await exchange.reply_json(dialect.error_body(error), 405, {"allow": route.method})
        else:
            headers = _ERROR_HEADERS.get(error.http_status, {})
            if isinstance(error, Overloaded):
                headers = {"retry-after": str(error.retry_after_s)}
            await exchange.reply_json(dialect.error_body(error), error.http_status, headers)
