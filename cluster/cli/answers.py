"""Printing a model's answer, as text or as a JSON record."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from shoal.cluster.terminal import printable

if TYPE_CHECKING:
    from shoal.protos.generation_pb2 import GenerateResponse


def print_answer(stream: Iterable["GenerateResponse"]) -> str:
    """Print the first choice as it comes and any others after it. Return the first one's text.

    Reasoning goes to standard error, so that a pipe gets the answer alone.
    """
    texts: dict[int, list[str]] = {}
    try:
        for response in stream:
            for choice in response.choices:
                texts.setdefault(choice.index, []).append(choice.text)
                if choice.index == 0:
                    print(printable(choice.reasoning), end="", file=sys.stderr, flush=True)
                    print(printable(choice.text), end="", flush=True)
    finally:
        if texts:
            print(flush=True)
    for index in sorted(texts.keys() - {0}):
        print(f"--- choice {index}\n{printable(''.join(texts[index]))}")
    return "".join(texts.get(0, []))


def as_record(response: "GenerateResponse") -> dict[str, Any]:
    """The reply under the contract's field names, with the first choice's text up front."""
    from google.protobuf.json_format import MessageToDict

    record = MessageToDict(response, preserving_proto_field_name=True)
    for choice, fields in zip(response.choices, record.get("choices", []), strict=True):
        reason = fields.get("finish_reason", "").removeprefix("FINISH_REASON_").lower()
        fields.pop("text_offset", None)
        fields.update(index=choice.index, text=choice.text, finish_reason=reason)
        fields["token_ids"] = list(choice.token_ids)
    usage = {f.name: getattr(response.usage, f.name) for f in response.usage.DESCRIPTOR.fields}
    text = response.choices[0].text if response.choices else ""
    return {"text": text, **record, "usage": usage, "seed": response.seed}
