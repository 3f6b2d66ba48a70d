"""Gathers the blocks of a history into a chat's messages."""

from shoal.engine.chat.wire import CalledFunction, Message, PastToolCall
from shoal.engine.images.sources import has_content, joined_content
from shoal.engine.parsing import Json


class HistoryBuilder:
    """All that the assistant did between two other messages is one message, as it was one reply."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._reasoning: list[str] = []
        self._texts: list[str] = []
        self._calls: list[PastToolCall] = []

    def say(self, role: str, text: str) -> None:
        if role == "assistant":
            self._texts.append(text)
        else:
            self._end_turn()
            self._messages.append(Message(role=role, content=text))

    def think(self, text: str) -> None:
        self._reasoning.append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = CalledFunction(name=name, arguments=arguments)
        self._calls.append(PastToolCall(id=call_id, function=function))

    def result(self, call_id: str, text: str) -> None:
        self._end_turn()
        self._messages.append(Message(role="tool", content=text, tool_call_id=call_id))

    def messages(self) -> list[Message]:
        self._end_turn()
        return self._messages

    def _end_turn(self) -> None:
        if self._reasoning or self._texts or self._calls:
            message = Message(
                role="assistant",
                content=joined_content(filter(has_content, self._texts)),
                reasoning_content="\n".join(filter(None, self._reasoning)) or None,
                tool_calls=self._calls,
            )
            self._messages.append(message)
            self._reasoning, self._texts, self._calls = [], [], []
