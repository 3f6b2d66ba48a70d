"""Checks a call against the stated limits, before any costly work is done for it."""

from collections.abc import Mapping

import msgspec

from shoal.cluster.api.call import Call
from shoal.cluster.api.settings import Limits
from shoal.engine.chat.conversation import Chat
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import Options, having
from shoal.engine.options.traits import Limit, WireName

_WIRE_NAMES = {name: wire.name for name, wire in having(WireName)}


class BodyTooLarge(InvalidRequest):
    http_status = 413


class PromptTooLong(InvalidRequest):
    """Clients tell this refusal from others, to shorten the conversation and try again."""


def check_body_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_size:
        raise BodyTooLarge(
            f"the request is over the limit of {limits.max_body_size} bytes (limits.max_body_size)"
        )


def check_chat_size(fields: Mapping[str, object], limits: Limits) -> None:
    """Takes a request's plain fields, before each message and tool is validated."""
    for name in ("messages", "tools"):
        if isinstance(items := fields.get(name), list):
            at_most(len(items), name, name, limits, f"max_{name}")
    messages = fields.get("messages")
    lists = (
        [m.get("tool_calls") for m in messages if isinstance(m, dict)]
        if isinstance(messages, list)
        else []
    )
    calls = sum(len(each) for each in lists if isinstance(each, list))
    at_most(calls, "tool calls", "messages", limits, "max_messages")


def check_input(call: Call, limits: Limits) -> None:
    at_most(len(call.prompts), "prompts", "prompt", limits, "max_prompts")
    for text in [*call.prompts, call.negative_prompt]:
        if isinstance(text, str):
            at_most(len(text), "characters", "prompt", limits, "max_prompt_chars")
    at_most(len(call.bad_words), "strings", "bad_words", limits, "max_bad_words")
    longest = max(map(len, call.bad_words), default=0)
    at_most(longest, "characters", "bad_words", limits, "max_stop_length")
    if call.chat is not None:
        _check_chat(call.chat, limits)


def check_options(options: Options, num_prompts: int, limits: Limits) -> None:
    for name, value, limit in options.in_use(Limit):
        at_most(limit.count(value), limit.unit, _WIRE_NAMES.get(name, name), limits, limit.key)
    sequences = num_prompts * options.num_sequences
    at_most(sequences, "sequences", "prompt", limits, "max_sequences")
    if options.watermarking_config:  # some schemes cost every step tens of ms per sequence
        at_most(sequences, "sequences", "watermarking_config", limits, "max_watermarked")


def check_scoring(options: Options, num_prompt_tokens: int, limits: Limits) -> None:
    """These arrive all at once, so a small request could otherwise fill a gateway's memory."""
    if options.prompt_logprobs is not None:
        count = num_prompt_tokens * options.num_choices * (1 + options.prompt_logprobs)
        at_most(count, "log-probabilities", "prompt_logprobs", limits, "max_prompt_logprobs")


def check_copies(
    options: Options, derived: Mapping[str, object], num_prompts: int, limits: Limits
) -> None:
    """Each prompt takes its own copy of the options to its replica."""
    if num_prompts > 1:
        size = len(options.model_copy(update=derived).to_json())
        unit = f"bytes of options for {num_prompts} prompts"
        at_most(size * num_prompts, unit, "prompt", limits, "max_body_size")


def _check_chat(chat: Chat, limits: Limits) -> None:
    calls = [call for message in chat.messages for call in message.tool_calls]
    arguments = [_as_text(call.function.arguments) for call in calls]
    written = [chat.reasoning_effort, *arguments]
    for call in calls:
        written += [call.id, call.function.name]
    for each in chat.messages:
        written += [each.content, each.refusal, each.name, each.tool_call_id]
        written.append(each.reasoning_content or each.reasoning)
    characters = sum(len(text or "") for text in written)
    at_most(characters, "characters", "messages", limits, "max_prompt_chars")
    containers = sum(text.count("[") + text.count("{") for text in arguments)
    at_most(containers, "brackets in tool calls", "messages", limits, "max_option_items")
    check_document([tool.as_sent for tool in chat.tools], "tools", limits)
    check_document(chat.template_kwargs, "chat_template_kwargs", limits)


def _as_text(arguments: object) -> str:
    """An object counts by the bytes of its JSON, one character for each."""
    if isinstance(arguments, str):
        return arguments
    return msgspec.json.encode(arguments).decode("latin-1")


def check_document(document: object, name: str, limits: Limits) -> None:
    """Takes plain data, so that it can run before anything recurses into a schema."""
    level, depth = [document], 0
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        at_most(depth, "levels of nesting", name, limits, "max_schema_depth")
        level = [
            child for item in level for child in (item.values() if isinstance(item, dict) else item)
        ]
    at_most(len(msgspec.json.encode(document)), "bytes", name, limits, "max_schema_size")


def check_option_size(value: object, name: str, limits: Limits) -> None:
    """Takes plain data, and stops counting at the limit."""
    level, count = [value], 0
    while level := [item for item in level if isinstance(item, dict | list | tuple)]:
        count += sum(map(len, level))
        at_most(count, "items", name, limits, "max_option_items")
        level = [child for item in level for child in item]


def at_most(count: int, unit: str, name: str, limits: Limits, limit: str) -> None:
    most = getattr(limits, limit)
    if count > most:
        raise InvalidRequest(
            f"{name}: {count} {unit} are over the limit of {most} (limits.{limit})"
        )
