"""Turns a prompt or a file's line, and the command's flags, into the client's arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shoal.cluster.client.requests import generate_request
from shoal.engine.errors import InvalidRequest

ECHOED = ("id", "custom_id", "metadata")
_ALIASES = {"max_tokens": "max_new_tokens", "n": "num_return_sequences"}


@dataclass(frozen=True)
class Additions:
    """What the command line adds to every request."""

    options: Mapping[str, Any]
    as_chat: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        self.arguments("")  # a bad option is one error, not one for every line

    def arguments(self, record: object) -> dict[str, Any]:
        """The client's arguments for one record. Raises `InvalidRequest`."""
        if isinstance(record, str):
            record = {"prompt": record}
        if not isinstance(record, dict):
            raise InvalidRequest('expected an object, such as {"prompt": "Hello"}')
        nested = record.get("options") or {}
        if not isinstance(nested, dict):
            raise InvalidRequest('"options" must be an object')
        fields = {
            _ALIASES.get(name, name): value
            for layer in (self.options, nested, record)
            for name, value in layer.items()
            if value is not None and name not in (*ECHOED, "options")
        }
        prompt, messages = self._input(fields.pop("prompt", None), fields.pop("messages", None))
        fields["messages"] = messages
        generate_request(prompt, fields)  # so that no field is taken for the client's own argument
        return {"prompt": prompt, **fields}

    def _input(self, prompt: Any, messages: Any) -> tuple[Any, Any]:
        if (prompt is None) == (messages is None):
            raise InvalidRequest('give either "prompt" or "messages"')
        if self.as_chat and isinstance(prompt, str):
            prompt, messages = None, [{"role": "user", "content": prompt}]
        if messages is None:
            is_ids = isinstance(prompt, list) and all(type(item) is int for item in prompt)
            if not (is_ids or isinstance(prompt, str)):
                raise InvalidRequest('"prompt" must be text or a list of token ids')
        elif not (isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
            raise InvalidRequest('"messages" must be a list of objects')
        elif self.system and not any(message.get("role") == "system" for message in messages):
            messages = [{"role": "system", "content": self.system}, *messages]
        return prompt, messages
