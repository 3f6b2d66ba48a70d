"""From a chat and its prompt, the plan by which an engine shapes and reads the reply."""

import json
from collections import Counter

from msgspec.structs import replace

from shoal.engine.chat.conversation import Chat
from shoal.engine.chat.formats.atoms import Atoms
from shoal.engine.chat.formats.description import Envelope, KeyedArguments, ReplyFormat
from shoal.engine.chat.formats.known import HERMES
from shoal.engine.chat.formats.proof import phase_after
from shoal.engine.chat.prompting.continuing import continued_phase
from shoal.engine.chat.reading.patterns import WRITABLE_NAME, is_readable_key
from shoal.engine.chat.reply_plan import OfferedTool, Phase, ReplyPlan
from shoal.engine.chat.schemas import ValueSchema
from shoal.engine.chat.template import ChatTemplate
from shoal.engine.errors import InvalidRequest

_PROMPT_TAIL = 64  # tokens enough for any markup that opens or closes reasoning


def plan_reply(chat: Chat, prompt_ids: list[int], template: ChatTemplate) -> ReplyPlan | None:
    """None if the reply is plain text."""
    tools, must_call = _callable_tools(chat), chat.tool_choice == "required"
    form = _with_calls(template, tools, must_call) if tools else template.chosen.format
    form = form if tools else replace(form, calls=None)
    if form.is_plain:
        return None
    phase = _phase(chat, prompt_ids, template, form)
    may_call_many = chat.parallel_tool_calls
    if may_call_many is None:  # a model that never learnt tools repeats a forced call without end
        may_call_many = template.knows_tools or not must_call
    return ReplyPlan(
        form,
        phase,
        is_continued=chat.continue_final_message,
        may_think=chat.reasoning_effort != "none" or phase in ("answer", "text"),
        tools=tools,
        must_call=must_call,
        may_call_many=may_call_many and chat.named_tool is None,
    )


def _callable_tools(chat: Chat) -> tuple[OfferedTool, ...]:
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
    return tuple(
        OfferedTool(function.name, json.dumps(function.parameters or {}), function.strict)
        for function in functions
        if chat.tool_choice != "none"
    )


def _with_calls(
    template: ChatTemplate, tools: tuple[OfferedTool, ...], must_call: bool
) -> ReplyFormat:
    form = template.chosen.format
    if form.calls is None and not must_call:
        raise InvalidRequest(
            f"tool_choice: 'auto' cannot be used, as {template.chosen.calls_origin}; "
            "require or name a tool, or have the operator set tool_format"
        )
    if form.calls is None:  # a grammar can force this format on any model
        return template.chooser.with_markers(replace(form, calls=HERMES))
    for tool in () if isinstance(form.calls.arguments, Envelope) else tools:
        if not WRITABLE_NAME.fullmatch(tool.name):
            raise InvalidRequest(
                f"tools: this model cannot write the name {tool.name!r}; "
                "use letters, digits, '_', '-' and '.'"
            )
        syntax, schema = form.calls.arguments, json.loads(tool.parameters)
        for key in sorted(ValueSchema([schema], schema).keys()):
            if isinstance(syntax, KeyedArguments) and not is_readable_key(
                key, syntax.forms[0].opener
            ):
                raise InvalidRequest(
                    f"tools: this model cannot write {key[:64]!r}, an argument of {tool.name!r}"
                )
    return form


def _phase(chat: Chat, prompt_ids: list[int], template: ChatTemplate, form: ReplyFormat) -> Phase:
    last = chat.messages[-1]
    if chat.continue_final_message and last.role != "assistant":
        return "text"
    reasoning = last.reasoning_content or last.reasoning or ""
    if chat.continue_final_message and (reasoning or last.content):
        return continued_phase(reasoning, last.content or "", form)
    tail = template.tokenizer.decode(prompt_ids[-_PROMPT_TAIL:], clean_up_tokenization_spaces=False)
    return phase_after(tail, form, Atoms(marker.spelling for marker in form.markers))
