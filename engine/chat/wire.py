"""Messages and tools, as OpenAI's chat clients write them."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from shoal.engine.images.sources import (
    IMAGE_KEYS,
    ContentPiece,
    GivenImage,
    TextWithImages,
    joined_content,
)
from shoal.engine.parsing import Json, WireModel

ToolName = Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,256}$")]


def _content(content: object, as_text: ValidatorFunctionWrapHandler) -> object:
    if isinstance(content, list):
        return joined_content(map(_piece, content))
    return content if isinstance(content, TextWithImages) else as_text(content)


def _piece(part: object) -> ContentPiece:
    kind = part.get("type") if isinstance(part, dict) else "text"
    if kind not in ("text", "refusal", *IMAGE_KEYS):
        raise ValueError(f"only text and image_url parts are supported, not {str(kind)[:32]!r}")
    if isinstance(part, dict) and kind in IMAGE_KEYS:
        return GivenImage.from_part(part)
    text = part.get(kind) if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError(f"a {kind} part needs a string as its {kind!r}")
    return text


class _Noted(WireModel):
    """Clients keep notes on these, which mean nothing to a model. A misspelt field is refused."""

    NOTES = frozenset(
        {"id", "type", "index", "status", "phase", "agent", "sender", "tool_name"}
        | {"metadata", "meta", "_meta", "timestamp", "created", "created_at", "createdAt"}
        | {"cache_control", "cachePoint", "prompt_cache_breakpoint"}
        | {"annotations", "parsed", "parsed_arguments", "additional_kwargs", "response_metadata"}
        | {"provider_specific_fields", "provider_options", "providerOptions", "extra_content"}
        | {"reasoning_details", "thinking_blocks", "thought_signature"}
        | {"defer_loading", "eager_input_streaming"}
    )


class CalledFunction(_Noted):
    name: str
    arguments: str | Json = "{}"


class PastToolCall(_Noted):
    function: CalledFunction
    id: str = ""
    type: Literal["function"] = "function"
    index: int | None = None


class Message(_Noted):
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        "function_call": "use tool_calls",
        "tools": "give them beside the messages",
        "prefix": "use continue_final_message",
        "audio": "the model reads text",
        "images": "give each as an image_url part of the content",
    }

    role: Annotated[str, Field(min_length=1, max_length=64)]
    content: Annotated[
        str | None, WrapValidator(_content, json_schema_input_type=str | list[Json] | None)
    ] = None
    name: str | None = None
    tool_calls: list[PastToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None


class Function(_Noted):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(_Noted):
    type: Literal["function"] = "function"
    function: Function
    _as_sent: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        tool = handler(values)
        if isinstance(values, dict):
            tool._as_sent = _without_notes(values, cls)
            if isinstance(function := values["function"], dict):
                tool._as_sent["function"] = _without_notes(function, Function)
        return tool

    @property
    def as_sent(self) -> Json:
        """Templates print tools as JSON, so even the order of keys decides the prompt."""
        return self._as_sent


def _without_notes(values: Json, kind: type[WireModel]) -> Json:
    """A note that moves from turn to turn would change the prompt, and so miss the cache."""
    return {name: value for name, value in values.items() if name in kind.model_fields}
