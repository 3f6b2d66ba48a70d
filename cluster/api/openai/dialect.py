"""OpenAI's shape of an error, which the routes of no dialect use too."""

from pydantic import BaseModel

from shoal.cluster.api.http.dialect import HttpDialect
from shoal.cluster.api.openai.replies import error_body


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Error(BaseModel):
    error: ErrorDetail


OPENAI = HttpDialect(error_body, Error)
