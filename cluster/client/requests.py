"""Builds gRPC requests from keyword arguments. Messages and tools have OpenAI's shapes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shoal.cluster.api.rpc.options import options_to_proto
from shoal.engine.chat.tool_choice import MODES, read_tool_choice
from shoal.engine.chat.wire import Function, Message, Tool
from shoal.engine.errors import InvalidRequest
from shoal.engine.images.sources import ContentPiece, TextWithImages
from shoal.engine.options.model import Options, with_stop_merged
from shoal.engine.parsing import validated
from shoal.protos import generation_pb2 as pb

PromptLike = str | Sequence[int] | None
TextsLike = str | Iterable[str] | Iterable[Sequence[int]]

_REQUEST_FIELDS = ("model", "request_id", "parallel_tool_calls", "add_special_tokens")
_CHAT_FIELDS = (
    "add_generation_prompt",
    "continue_final_message",
    "chat_template_kwargs",
    "reasoning_effort",
)


def generate_request(prompt: PromptLike, arguments: Mapping[str, Any]) -> pb.GenerateRequest:
    rest = {name: value for name, value in arguments.items() if value is not None}
    try:
        fields = _take_input(prompt, rest)
        negative_prompt = rest.pop("negative_prompt", None)
        options = options_to_proto(Options.parse(with_stop_merged(rest)))
        if negative_prompt is not None:
            options.negative_prompt = negative_prompt
        return pb.GenerateRequest(**fields, options=options)
    except (TypeError, ValueError, KeyError) as error:
        raise InvalidRequest(str(error)) from None


def tokenize_request(prompt: str | None, arguments: Mapping[str, Any]) -> pb.TokenizeRequest:
    rest = {name: value for name, value in arguments.items() if value is not None}
    try:
        return pb.TokenizeRequest(**_take_input(prompt, rest), **rest)
    except (TypeError, ValueError, KeyError) as error:
        raise InvalidRequest(str(error)) from None


def detokenize_request(token_ids: Iterable[int], skip_special: bool) -> pb.DetokenizeRequest:
    try:
        return pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"token_ids: {error}") from None


def embed_request(texts: TextsLike, arguments: Mapping[str, Any]) -> pb.EmbedRequest:
    try:
        items: list[Any] = [texts] if isinstance(texts, str) else list(texts)
        tokenized = [pb.TokenizedText(token_ids=ids) for ids in items if not isinstance(ids, str)]
        plain = [text for text in items if isinstance(text, str)]
        return pb.EmbedRequest(texts=plain, tokenized=tokenized, **arguments)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(str(error)) from None


def rerank_request(
    query: str, documents: Iterable[str], arguments: Mapping[str, Any]
) -> pb.RerankRequest:
    if isinstance(documents, str):
        raise InvalidRequest("documents: give a list")
    try:
        return pb.RerankRequest(query=query, documents=documents, **arguments)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(str(error)) from None


def _take_input(prompt: PromptLike, rest: dict[str, Any]) -> dict[str, Any]:
    """Take out of `rest` all that is not an option."""
    fields = {name: rest.pop(name) for name in (*_REQUEST_FIELDS, "token_ids") if name in rest}
    if prompt is not None:
        fields["prompt" if isinstance(prompt, str) else "token_ids"] = prompt
    fields["messages"] = [_message(m, i) for i, m in enumerate(rest.pop("messages", ()))]
    fields |= _tool_fields(rest.pop("tools", ()), rest.pop("tool_choice", None))
    if chat := {name: rest.pop(name) for name in _CHAT_FIELDS if name in rest}:
        chat["chat_template_kwargs"] = json.dumps(chat.get("chat_template_kwargs", {}))
        fields["chat"] = chat
    return fields


def _tool_fields(given: Iterable[object], choice: object) -> dict[str, Any]:
    tools = [_tool(tool, index) for index, tool in enumerate(given)]
    if choice is None:
        return {"tools": tools}
    if isinstance(choice, str):
        return {"tools": tools, "tool_choice": choice}
    offered = [Tool(function=Function(name=tool.name)) for tool in tools]
    mode, allowed, named = read_tool_choice(choice, offered)
    if named in MODES:
        raise InvalidRequest(f"tool_choice: over gRPC, a tool named {named!r} cannot be forced")
    names = {tool.function.name for tool in allowed}
    return {"tools": [tool for tool in tools if tool.name in names], "tool_choice": named or mode}


def _message(given: object, index: int) -> pb.ChatMessage:
    if isinstance(given, pb.ChatMessage):
        return given
    message = validated(Message, given, f"messages.{index}")
    pieces = message.content.pieces if isinstance(message.content, TextWithImages) else []
    return pb.ChatMessage(
        role=message.role,
        content="" if pieces else message.content or "",
        parts=[_part(piece) for piece in pieces],
        name=message.name or "",
        tool_calls=[
            pb.ToolCall(
                id=call.id, name=call.function.name, arguments=_text(call.function.arguments)
            )
            for call in message.tool_calls
        ],
        tool_call_id=message.tool_call_id or "",
        reasoning=message.reasoning or message.reasoning_content or "",
    )


def _part(piece: ContentPiece) -> pb.ContentPart:
    if isinstance(piece, str):
        return pb.ContentPart(text=piece)
    return pb.ContentPart(image_url=piece.url) if piece.url else pb.ContentPart(image=piece.data)


def _tool(given: object, index: int) -> pb.Tool:
    if isinstance(given, pb.Tool):
        return given
    function = validated(Tool, given, f"tools.{index}").function
    return pb.Tool(
        name=function.name,
        description=function.description or "",
        parameters="" if function.parameters is None else _text(function.parameters),
        strict=function.strict,
    )


def _text(document: object) -> str:
    return document if isinstance(document, str) else json.dumps(document)
