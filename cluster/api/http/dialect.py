"""What all the routes of one vendor's API share."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import BaseModel

from shoal.engine.errors import ShoalError
from shoal.engine.parsing import Json


@dataclass(frozen=True, slots=True)
class HttpDialect:
    error_body: Callable[[ShoalError], Json]
    error_model: type[BaseModel]  # describes that body in the OpenAPI document
    client_header: str | None = None  # only its clients send it, so it decides a shared path
    id_header: str = "x-request-id"  # where they look for the request's id
