"""The errors of Responses: OpenAI's, with this route's name for the conversation."""

from shoal.cluster.api.http.dialect import HttpDialect
from shoal.cluster.api.openai.dialect import OPENAI
from shoal.engine.errors import ShoalError
from shoal.engine.parsing import Json


def _error_body(error: ShoalError) -> Json:
    body = OPENAI.error_body(error)
    if (detail := body["error"])["param"] == "messages":
        detail |= {"param": "input", "message": "input" + str(error).removeprefix("messages")}
    return body


RESPONSES = HttpDialect(_error_body, OPENAI.error_model)
