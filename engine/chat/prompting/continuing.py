"""A prompt that ends inside its last message, whose text stays exactly as it was given."""

import secrets
from collections.abc import Callable

from shoal.engine.chat.formats.atoms import Atoms
from shoal.engine.chat.formats.description import ReplyFormat, Thinking
from shoal.engine.chat.reply_plan import Phase
from shoal.engine.errors import InvalidRequest
from shoal.engine.parsing import Json
from shoal.engine.text.chat_prompt import REASONING_MARKER, ChatInput

_PLACE = f"Z{secrets.token_hex(8)}Z"


def continued_prompt(
    given: ChatInput, form: ReplyFormat, thinking_on: Json, render: Callable[..., str]
) -> str:
    """Templates trim text and strip reasoning, so they write only what comes before it."""
    *history, last = given.messages
    content, thinking = str(last["content"]), form.thinking
    reasoning = last.get("reasoning_content", "")
    if last.get("tool_calls"):
        raise InvalidRequest("continue_final_message: the last message must have no tool calls")
    opener, closer = _inline_markers(thinking)
    is_inline = bool(opener) and (content.lstrip().startswith(opener) or closer in content)
    if not (thinking and last["role"] == "assistant" and (reasoning or is_inline)):
        placed = given._replace(messages=[*history, last | {"content": _PLACE}])
        before, found, _ = render(placed, opens_turn=False).rpartition(_PLACE)
        if not found:
            raise InvalidRequest("continue_final_message: the chat template drops the last message")
        return before + content
    atoms = Atoms(marker.spelling for marker in form.markers)
    prompt = render(ChatInput(history, given.tools, given.variables | thinking_on), opens_turn=True)
    head, tail = prompt[:-512], prompt[-512:]
    for markup in (thinking.closer, thinking.opener):
        if atoms.ends_with(tail, markup):
            tail = tail.removesuffix(atoms.shared_end(tail, markup).lstrip())
    if not reasoning:
        return (
            head + tail + ("" if content.lstrip().startswith(opener) else thinking.opener) + content
        )
    answer = thinking.closer + "".join(form.text_openers[:1]) + content if content else ""
    return f"{head}{tail}{thinking.opener}{reasoning}{answer}"


def continued_phase(reasoning: str, content: str, form: ReplyFormat) -> Phase:
    opener, closer = _inline_markers(form.thinking)
    if form.thinking and reasoning and not content:
        return "reasoning"
    if opener and content.rfind(opener) > content.rfind(closer):
        return "reasoning"
    return "answer" if closer and content.rstrip().endswith(closer) else "text"


def _inline_markers(thinking: Thinking | None) -> tuple[str, str]:
    """Those that a caller may write into an assistant's content. Any others would stay text."""
    if thinking is None:
        return "", ""
    opener, closer = thinking.opener.strip(), thinking.closer.strip()
    are_allowed = REASONING_MARKER.fullmatch(opener) and REASONING_MARKER.fullmatch(closer)
    return (opener, closer) if are_allowed else ("", "")
