"""Reads gRPC requests into calls."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from shoal.cluster.api.call import Call, Prompt
from shoal.cluster.api.limits import check_chat_size
from shoal.cluster.api.options import read_options
from shoal.cluster.api.rpc.options import options_from_proto, set_fields
from shoal.cluster.api.settings import Limits
from shoal.engine.chat import wire
from shoal.engine.chat.conversation import Chat
from shoal.engine.chat.tool_choice import MODES
from shoal.engine.errors import InvalidRequest
from shoal.engine.messages import ChoiceProgress
from shoal.engine.parsing import Json, Tolerance, json_object, validated
from shoal.protos import generation_pb2 as pb
from shoal.worker.loading.fingerprint import Fingerprint

M = TypeVar("M", bound=Message)

_NOTED_FIELDS = 64  # of one message; each value of a repeated field is one


def parsed(kind: type[M], request: M | bytes, tolerance: Tolerance) -> M:
    message = decoded(kind, request)
    _check_unknown_fields(message, tolerance)
    return message


def decoded(kind: type[M], request: M | bytes) -> M:
    """Our own listener passes bytes, so that a broken message gets a proper refusal."""
    try:
        return kind.FromString(request) if isinstance(request, bytes) else request
    except DecodeError:
        raise InvalidRequest(f"the message is not a valid {kind.__name__}") from None


def count_parts(message: Message) -> int:
    """The messages within it, at any depth."""
    return sum(1 + count_parts(child) for child in _children(message))


def _children(message: Message) -> Iterator[Message]:
    for field, value in message.ListFields():
        if field.message_type is not None and not isinstance(value, Mapping):
            yield from value if field.is_repeated else [value]


def _check_unknown_fields(message: Message, tolerance: Tolerance) -> None:
    name, unknown = message.DESCRIPTOR.name, UnknownFieldSet(message)
    for field in (unknown[i] for i in range(min(len(unknown), _NOTED_FIELDS))):
        if not tolerance.ignores_unknown:
            raise InvalidRequest(
                f"{name} has an unknown field, number {field.field_number};"
                " the client's contract may be newer than the server's"
            )
        tolerance.note("field", f"{name}.{field.field_number}")
    for child in _children(message):
        _check_unknown_fields(child, tolerance)


def generate_call(request: pb.GenerateRequest, limits: Limits) -> Call:
    prompts: list[Prompt] = [request.prompt] if request.HasField("prompt") else []
    if request.token_ids:
        prompts.append(list(request.token_ids))
    if len(prompts) + bool(request.messages) != 1:
        raise InvalidRequest("set exactly one of prompt, token_ids and messages")
    values = options_from_proto(request.options)
    negative_prompt = values.pop("negative_prompt", None)
    resume = [
        ChoiceProgress(list(choice.token_ids), choice.text_offset, choice.finished)
        for choice in request.resume.choices
    ]
    return Call(
        prompts=prompts,
        chat=_chat(request, limits),
        model=request.model,
        options=read_options(values, limits),
        add_special_tokens=set_fields(request).get("add_special_tokens"),
        negative_prompt=negative_prompt,
        resume=resume if request.HasField("resume") else None,
        begun_by=_fingerprint(request.resume.system_fingerprint),
        elapsed_s=request.resume.elapsed_s,
    )


def _fingerprint(text: str) -> Fingerprint | None:
    if (parsed := Fingerprint.parse(text)) is None and text:
        raise InvalidRequest("resume.system_fingerprint: it is not one that a reply gave")
    return parsed


def tokenize_call(request: pb.TokenizeRequest, limits: Limits) -> Call:
    if request.HasField("prompt") == bool(request.messages):
        raise InvalidRequest("set exactly one of prompt and messages")
    return Call(
        prompts=[] if request.messages else [request.prompt],
        chat=_chat(request, limits),
        model=request.model,
        add_special_tokens=set_fields(request).get("add_special_tokens"),
    )


def _chat(request: pb.GenerateRequest | pb.TokenizeRequest, limits: Limits) -> Chat | None:
    fields = set_fields(request)
    check_chat_size(fields, limits)
    if not request.messages:
        for name in fields.keys() & {"tools", "tool_choice", "parallel_tool_calls", "chat"}:
            raise InvalidRequest(f"{name}: it needs messages")
        return None
    choice, settings = fields.get("tool_choice", "auto"), request.chat
    is_mode = choice in MODES
    return Chat(
        [_message(message, f"messages.{i}") for i, message in enumerate(request.messages)],
        [_tool(tool, f"tools.{i}") for i, tool in enumerate(request.tools)],
        tool_choice=choice if is_mode else "required",
        named_tool=None if is_mode else choice,
        parallel_tool_calls=fields.get("parallel_tool_calls"),
        add_generation_prompt=set_fields(settings).get("add_generation_prompt"),
        continue_final_message=settings.continue_final_message,
        reasoning_effort=set_fields(settings).get("reasoning_effort"),
        template_kwargs=json_object(settings.chat_template_kwargs or "{}", "chat_template_kwargs"),
    )


def _message(message: pb.ChatMessage, path: str) -> wire.Message:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    fields = set_fields(message) | {"content": message.content, "tool_calls": calls}
    if fields.pop("parts", None):
        if message.content:
            raise InvalidRequest(f"{path}: set content or parts, not both")
        fields["content"] = [_part(part) for part in message.parts]
    return validated(wire.Message, fields, path)


def _part(part: pb.ContentPart) -> Json:
    kind = part.WhichOneof("kind") or "text"
    return {"type": kind, kind: getattr(part, kind)}


def _tool(tool: pb.Tool, path: str) -> wire.Tool:
    function = set_fields(tool)
    if tool.parameters:
        function["parameters"] = json_object(tool.parameters, f"{path}.parameters")
    return validated(wire.Tool, {"type": "function", "function": function}, path)
