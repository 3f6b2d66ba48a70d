"""The made-up replies from which a format is learnt. Each word in them occurs in no markup."""

from collections.abc import Sequence
from typing import Final, Protocol

from shoal.engine.chat.schemas import type_of
from shoal.engine.parsing import Json

REASONING: Final = "Zqthought"
TEXT: Final = "Zqanswer"
NAMES: Final = ("zq_tool_one", "zq_tool_two")
KEYS: Final = ("zq_key_a", "zq_key_b")  # in order, for templates that sort them
VALUE: Final = "Zqvalue"
NUMBER: Final = 90417

ProbeCall = tuple[str, Json]


class Author(Protocol):
    """Something that can write a reply in the model's format."""

    prompts: list[str]  # what may stand before a reply; the first leaves the model free to think

    def write(self, reasoning: str = "", text: str = "", calls: Sequence[ProbeCall] = ()) -> str:
        """From where the prompts start. Empty if it cannot."""


def call_id(index: int) -> str:
    return f"Zqcallid{chr(ord('A') + index)}"  # Mistral's templates want nine letters


def schema_of(value: object) -> Json:
    """With descriptions, which some templates require."""
    schema: Json = {"type": type_of(value), "description": "Any."}
    if isinstance(value, dict):
        schema["properties"] = {key: schema_of(item) for key, item in value.items()}
        schema |= {"required": list(value), "additionalProperties": False}
    elif isinstance(value, list):
        schema["items"] = schema_of(value[0])
    return schema


def tool_of(name: str, arguments: Json) -> Json:
    function = {"name": name, "description": "A tool.", "parameters": schema_of(arguments)}
    return {"type": "function", "function": function}
