"""`GenerationOptions` to and from `Options`' names. Most fields are the same on both sides."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from google.protobuf.message import Message

from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import Options
from shoal.engine.parsing import json_object
from shoal.protos import generation_pb2 as pb


def set_fields(message: Message) -> dict[str, Any]:
    """The fields that are set, with repeated ones as lists."""
    return {
        field.name: list(value) if field.is_repeated and not isinstance(value, Mapping) else value
        for field, value in message.ListFields()
    }


def _read_shape(shape: pb.StructuredOutput) -> dict[str, Any]:
    fields = {name: value for name, value in set_fields(shape).items() if value is not False}
    if "json_schema" in fields:
        fields["json_schema"] = json_object(shape.json_schema, "structured_output.json_schema")
    return fields


def _read_plugins(calls: list[pb.PluginCall]) -> list[dict[str, Any]]:
    return [{"name": c.name, "args": json_object(c.args or "{}", "args")} for c in calls]


def _write_shape(shape: dict[str, Any]) -> dict[str, Any]:
    if "json_schema" in shape:
        return shape | {"json_schema": json.dumps(shape["json_schema"])}
    return shape


def _write_plugins(calls: list[dict[str, Any]]) -> list[dict[str, str]]:
    return [{"name": call["name"], "args": json.dumps(call["args"])} for call in calls]


_CLEARABLE = {f.name for f in pb.GenerationOptions.DESCRIPTOR.fields if f.is_repeated} - {"cleared"}
_Convert = Callable[[Any], Any]
# For each field whose shape differs: how to read it, and how to write it.
_CONVERSIONS: dict[str, tuple[_Convert, _Convert]] = {
    "bad_words_ids": (
        lambda runs: [list(run.token_ids) for run in runs],
        lambda runs: [{"token_ids": run} for run in runs],
    ),
    "sequence_bias": (
        lambda biases: [(list(entry.token_ids), entry.bias) for entry in biases],
        lambda biases: [{"token_ids": run, "bias": bias} for run, bias in biases],
    ),
    "exponential_decay_length_penalty": (
        lambda decay: (decay.start_index, decay.decay_factor),
        lambda decay: {"start_index": decay[0], "decay_factor": decay[1]},
    ),
    "logit_bias": (dict, dict),
    "watermarking_config": (set_fields, dict),
    "structured_output": (_read_shape, _write_shape),
    "logits_processors": (_read_plugins, _write_plugins),
    "stopping_criteria": (_read_plugins, _write_plugins),
}


def options_from_proto(message: pb.GenerationOptions) -> dict[str, Any]:
    """Values by `Options`' names, and `stop` and `negative_prompt`. They are not yet checked."""
    values = set_fields(message)
    for name in values.keys() & _CONVERSIONS.keys():
        values[name] = _CONVERSIONS[name][0](values[name])
    for name in dict.fromkeys(values.pop("cleared", ())):
        if name not in _CLEARABLE or name in values:
            raise InvalidRequest(f"cleared: {name[:64]!r} is not an empty repeated option")
        values[name] = {} if name == "logit_bias" else []
    if values.pop("early_stopping_never", False):
        if values.get("early_stopping"):
            raise InvalidRequest("set early_stopping or early_stopping_never, not both")
        values["early_stopping"] = "never"
    return values


def options_to_proto(options: Options) -> pb.GenerationOptions:
    values = options.model_dump(exclude_none=True)
    for name in values.keys() & _CONVERSIONS.keys():
        values[name] = _CONVERSIONS[name][1](values[name])
    values["cleared"] = sorted(name for name in values.keys() & _CLEARABLE if not values[name])
    if values.get("early_stopping") == "never":
        del values["early_stopping"]
        values["early_stopping_never"] = True
    if "seed" in values:
        values["seed"] = signed(values["seed"])
    return pb.GenerationOptions(**values)


def signed(seed: int) -> int:
    """The same 64 bits, as an int64."""
    return seed - 2**64 if seed >= 2**63 else seed
