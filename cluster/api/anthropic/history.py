"""Turns a Messages history into a chat's messages."""

from shoal.cluster.api.agents.history import HistoryBuilder
from shoal.cluster.api.agents.packing import unpack_reasoning
from shoal.cluster.api.anthropic.blocks import (
    BlockMessage,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from shoal.engine.chat.wire import Message
from shoal.engine.errors import InvalidRequest
from shoal.engine.images.sources import joined_content
from shoal.engine.parsing import Tolerance

# Claude Code starts its system prompt with this line, which differs between requests.
_BILLING = "x-anthropic-billing-header"
_OWNERS = {
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
}


def read_history(
    system: list[TextBlock], messages: list[BlockMessage], tolerance: Tolerance
) -> list[Message]:
    history = HistoryBuilder()
    texts = [
        block.text.partition("\n")[2] if block.text.startswith(_BILLING) else block.text
        for block in system
    ]
    if any(texts):
        history.say("system", "\n".join(filter(None, texts)))
    last_user = max((i for i, each in enumerate(messages) if each.role == "user"), default=0)
    for index, message in enumerate(messages):
        _check(message, f"messages.{index}.content")
        is_cleared = message.clear_at == "next_user_message" and index < last_user
        if not (is_cleared and message.role == "system"):
            _add(message, history, tolerance)
    return history.messages()


def _check(message: BlockMessage, path: str) -> None:
    if message.role == "user" and not message.content:
        raise InvalidRequest(f"{path}: a user message needs content")
    for index, block in enumerate(message.content):
        if (owner := _OWNERS.get(block.type, message.role)) != message.role:
            raise InvalidRequest(f"{path}.{index}: only the {owner} may send a {block.type} block")


def _add(message: BlockMessage, history: HistoryBuilder, tolerance: Tolerance) -> None:
    """Results come before the user's text, as templates want them next to their calls."""
    texts = []
    for block in message.content:
        if isinstance(block, ToolResultBlock):
            history.result(block.tool_use_id, block.text)
        elif isinstance(block, ToolUseBlock):
            history.call(block.id, block.name, block.input)
        elif not isinstance(block, ThinkingBlock):
            texts.append(block.text)
        elif (thought := block.thinking or unpack_reasoning(block.signature)) is not None:
            history.think(thought)
        else:
            tolerance.note("reasoning that another server encrypted in", block.type)
    if texts:
        history.say(message.role, joined_content(texts))
