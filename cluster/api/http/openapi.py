"""The OpenAPI document, made from the route table and the body models."""

import re
from functools import cache
from importlib.metadata import version

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from shoal.cluster.api.http.route import Route
from shoal.cluster.api.http.routes import ROUTES
from shoal.cluster.api.openai.bodies import ChatBody, CompletionBody, GeneratingBody
from shoal.cluster.status import ClusterStatus
from shoal.engine.options.model import Options
from shoal.engine.parsing import Json

_REFERENCE = "#/components/schemas/{model}"


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Error(BaseModel):
    error: ErrorDetail


@cache
def document() -> Json:
    models: list[type[BaseModel]] = [Options, ClusterStatus, Error]
    models += [route.body for route in ROUTES if route.body]
    _, top = models_json_schema([(m, "validation") for m in models], ref_template=_REFERENCE)
    schemas = top["$defs"]
    options = schemas.pop("Options")["properties"]
    for body in (ChatBody, CompletionBody):
        schema = schemas[body.__name__]
        schema["properties"] = options | schema["properties"]
        schema["additionalProperties"] = False
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shoal", "version": version("shoal-serve")},
        "paths": {route.path: {route.method.lower(): _operation(route)} for route in ROUTES},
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
    elif route.body and issubclass(route.body, GeneratingBody):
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
            "default": {"description": "A refusal or a failure", "content": _json_of(Error)},
        },
        "security": [] if route.access == "open" else [{"key": []}, {}],
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": _json_of(route.body)}
    return operation


def _json_of(model: type[BaseModel]) -> Json:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
