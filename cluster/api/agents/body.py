"""The base of both dialects' bodies, and the means to declare their typed blocks."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from shoal.cluster.api.call import Call
from shoal.cluster.api.openai.shapes import ShapeFields
from shoal.cluster.api.options import is_option, read_options
from shoal.cluster.api.settings import Limits
from shoal.engine.chat.conversation import Chat
from shoal.engine.chat.wire import Tool
from shoal.engine.errors import InvalidRequest
from shoal.engine.images.sources import GivenImage
from shoal.engine.options.model import Options, having
from shoal.engine.options.traits import WireName
from shoal.engine.parsing import Json, OpenModel, validated

_DEFAULTS = Options(do_sample=True)
# A chat's names for options. `stop` is left, since it adds to `stop_strings`.
_CHAT_NAMES = {wire.name: name for name, wire in having(WireName) if wire.name != "stop"}


class AgentBody(OpenModel, ShapeFields):
    """Fields that are not declared are options if `Options` knows them, and else ignored, since
    coding agents add some with each release."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    chat_template_kwargs: Json = Field({})
    bad_words: list[str] = Field([])

    @classmethod
    def takes_extra(cls, name: str) -> bool:
        return is_option(name) or name in _CHAT_NAMES

    @classmethod
    def check_size(cls, fields: Json, limits: Limits) -> None:
        """Takes the plain fields, before each block is validated."""
        raise NotImplementedError

    def _call(self, chat: Chat, limits: Limits, **own: object) -> Call:
        """`own` are the options that the dialect has other names for."""
        extras = [(_CHAT_NAMES.get(k, k), v) for k, v in (self.model_extra or {}).items()]
        values: Json = {}
        for name, value in [*own.items(), ("structured_output", self._shape()), *extras]:
            if value is not None and values.setdefault(name, value) != value:
                raise InvalidRequest(f"{name}: it is given twice, with different values")
        options = read_options(values, limits)
        if options.num_choices > 1:
            raise InvalidRequest("num_return_sequences: not supported; a reply here is one turn")
        for name in values.keys() & {"logprobs", "prompt_logprobs"}:
            raise InvalidRequest(f"{name}: not supported; use /v1/chat/completions")
        return Call(
            chat=chat,
            model=self.model,
            options=options,
            protocol_defaults=_DEFAULTS,
            bad_words=self.bad_words,
        )


def _refuse_other_types(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    try:
        return handler(value)
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
        if fault["type"] != "union_tag_invalid" or fault["loc"]:
            raise
        kind, known = fault["ctx"]["tag"][:64], fault["ctx"]["expected_tags"]
        raise ValueError(f"the type {kind!a} is not supported here, only {known}") from None


# Annotate a union of blocks with both.
BY_TYPE = Field(discriminator="type")
NAMES_OTHERS = WrapValidator(_refuse_other_types)
FIRST_FAULT = Field(fail_fast=True)  # for long lists, since only one fault is told


def or_text(element: Any, as_element: Callable[[str], Json]) -> BeforeValidator:
    """For a list that may be given as a string."""

    def as_list(value: object) -> object:
        if not isinstance(value, str | list):
            raise ValueError("Input should be a string or a list")
        return [as_element(value)] if isinstance(value, str) else value

    return BeforeValidator(as_list, json_schema_input_type=str | list[element])


def image_from(read: Callable[[str], GivenImage]) -> PlainValidator:
    """For a string that holds an image, so that a fault in it names its field."""

    def checked(value: object) -> GivenImage:
        if not isinstance(value, str):
            raise ValueError("Input should be a valid string")
        return read(value)

    return PlainValidator(checked, json_schema_input_type=str)


ImageUrl = Annotated[GivenImage, image_from(GivenImage.from_url)]


def members(holders: Iterable[object], *keys: str) -> list[object]:
    """What the lists under these keys hold, in plain data that is not yet validated."""
    lists = (each.get(key) for each in holders if isinstance(each, dict) for key in keys)
    return [member for each in lists if isinstance(each, list) for member in each]


def function_tool(**fields: object) -> Tool:
    """As a chat client would send it, since templates print tools as they are given."""
    function = {name: value for name, value in fields.items() if value is not None}
    return validated(Tool, {"type": "function", "function": function}, "tools")


def no_built_in_tool(kind: str) -> InvalidRequest:
    return InvalidRequest(
        f"tools: the request needs {kind[:64]!a}, and Shoal has no built-in tools"
    )
