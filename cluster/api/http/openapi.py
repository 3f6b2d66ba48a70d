"""The OpenAPI document, made from the route table and the body models."""

import re
from functools import cache
from importlib.metadata import version

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from shoal.cluster.api.http.route import Route
from shoal.cluster.api.http.routes import ROUTES
from shoal.cluster.status import ClusterStatus
from shoal.engine.options.model import Options
from shoal.engine.parsing import Json

_REFERENCE = "#/components/schemas/{model}"


@cache
def document() -> Json:
    routes: dict[str, Route] = {}
    for route in ROUTES:
        routes.setdefault(route.path, route)
    bodies = [route.body for route in ROUTES if route.body]
    errors = dict.fromkeys(route.dialect.error_model for route in ROUTES)
    models: list[type[BaseModel]] = [Options, ClusterStatus, *errors, *bodies]
    _, top = models_json_schema([(m, "validation") for m in models], ref_template=_REFERENCE)
    schemas = top["$defs"]
    options = schemas.pop("Options")["properties"]
    for body in bodies:
        schema = schemas[body.__name__]
        own = {name: option for name, option in options.items() if body.takes_extra(name)}
        schema["properties"] = own | schema["properties"]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shoal", "version": version("shoal-serve")},
        "paths": {path: {r.method.lower(): _operation(r)} for path, r in routes.items()},
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route) -> Json:
    answer: Json = {"application/json": {"schema": {"type": "object"}}}
    if route.path == "/status":
        answer = _json_of(ClusterStatus)
    elif route.path == "/metrics":
        answer = {"text/plain": {}}
    elif route.streams:
        answer["text/event-stream"] = {}
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"\{(\w+)\}", route.path)
        ],
        "responses": {
            "200": {"description": "Success", "content": answer},
            "default": {
                "description": "A refusal or a failure",
                "content": _json_of(route.dialect.error_model),
            },
        },
        "security": [] if route.access == "open" else [{"key": []}, {}],
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": _json_of(route.body)}
    return operation


def _json_of(model: type[BaseModel]) -> Json:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
