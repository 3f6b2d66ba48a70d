"""The ways in which models write a tool call. Each is one JSON object with a name."""

import json
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ToolFormat:
    opener: str  # empty if a call is a bare object at the start of the reply
    closer: str
    arguments_key: str
    separator: str  # between parallel calls
    preamble: str = ""  # may stand before the object

    def head(self, name: str) -> str:
        """The object up to its arguments."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def write(self, name: str, arguments: object) -> str:
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return "\n".join(filter(None, [self.opener, f"{self.head(name)}{text}}}", self.closer]))


HERMES = ToolFormat("<tool_call>", "</tool_call>", "arguments", "\n")
LLAMA = ToolFormat("", "", "parameters", "; ", preamble="<|python_tag|>")
FORMATS = {"hermes": HERMES, "llama": LLAMA}
