"""What a chat adds to its request: a grammar for its tool calls, and how to read its reply."""

from collections import Counter

from shoal.cluster.api.chat.reply_format import ReplyFormat
from shoal.cluster.api.chat.tools.formats import HERMES, ToolFormat
from shoal.cluster.api.chat.tools.grammar import tool_call_grammar
from shoal.cluster.api.model import ServedModel
from shoal.engine.chat.conversation import Chat
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import StructuredOutput

_PROMPT_TAIL = 8  # tokens enough to hold a reasoning marker and the whitespace after it


def output_shape(
    chat: Chat, shape: StructuredOutput | None, model: ServedModel
) -> StructuredOutput | None:
    """`shape`, or a grammar of tool calls that stands in its place."""
    functions = [tool.function for tool in chat.tools]
    for name, count in Counter(function.name for function in functions).most_common(1):
        if count > 1:
            raise InvalidRequest(f"tools: {count} are named {name!r}")
    if chat.named_tool is not None:
        functions = [function for function in functions if function.name == chat.named_tool]
        if not functions:
            raise InvalidRequest(f"tool_choice: {chat.named_tool[:64]!r} is not one of the tools")
    if chat.tool_choice == "required" and not functions:
        raise InvalidRequest("tool_choice: 'required' needs tools")
    if chat.tool_choice == "none" or not functions:
        return shape
    answer_schema, may_answer = None, chat.tool_choice == "auto"
    if shape:
        answer_schema = {"type": "object"} if shape.json_object else shape.json_schema
        if answer_schema is None:
            raise InvalidRequest(
                "tools: they combine with JSON output, not a regex, choice or grammar"
            )
    elif may_answer:
        return shape
    parallel = chat.parallel_tool_calls
    if parallel is None:  # a model that never learnt tools repeats a forced call without end
        parallel = model.template.knows_tools
    grammar = tool_call_grammar(
        _tool_format(chat, model),
        functions,
        parallel=parallel and chat.named_tool is None,
        added_ids=model.vocabulary.added_ids,
        or_else=answer_schema if may_answer else None,
    )
    return StructuredOutput(grammar=grammar)


def _tool_format(chat: Chat, model: ServedModel) -> ToolFormat:
    if model.template.tool_format is not None:
        return model.template.tool_format
    if chat.tool_choice == "required":
        return HERMES  # a grammar can force it on any model
    raise InvalidRequest(
        "tool_choice: 'auto' needs a model that writes tool calls in the Hermes or Llama JSON"
        " format; require or name a tool, or have the operator set tool_format"
    )


def reply_format(
    chat: Chat, prompt_ids: list[int], shape: StructuredOutput | None, model: ServedModel
) -> ReplyFormat | None:
    # A grammar holds from the first token, which leaves the model no room to think.
    markers = None if shape else model.template.reasoning_markers
    tool_format = _tool_format(chat, model) if chat.tools and chat.tool_choice != "none" else None
    if markers is None and tool_format is None:
        return None
    thinking = False
    if markers is not None:
        tail = model.vocabulary.decode(prompt_ids[-_PROMPT_TAIL:])
        if chat.continue_final_message:
            tail = chat.messages[-1].content or ""
        thinking = tail.rfind(markers.opener) > tail.rfind(markers.closer)
        thinking &= chat.continue_final_message or tail.rstrip().endswith(markers.opener)
    names = frozenset(tool.function.name for tool in chat.tools)
    return ReplyFormat(markers, thinking, tool_format, names, chat.parallel_tool_calls is not False)
