"""Reads transformers' configs and objects as our options and hooks."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from shoal.engine.decoding.generation import Hooks
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.foreign import REFUSED, saved_defaults, without_unreachable_ids
from shoal.engine.options.model import Options
from shoal.worker.llm.local_engine import LocalEngine


def plain(value: Any) -> Any:
    """Tensors, numpy values, sets and config objects as the lists and dicts that they hold."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "construct_processor"):  # a watermarking config
        return plain(vars(value))
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | range):
        return [plain(item) for item in value]
    return value


def config_options(
    config: GenerationConfig, checkpoints: GenerationConfig, vocab_size: int
) -> dict[str, Any]:
    """The options that a config sets. A checkpoint's private entries are no options."""
    values = {
        name: plain(value)
        for name, value in saved_defaults(vars(config)).items()
        if value is not None
        and (name in Options.model_fields or name in REFUSED or not hasattr(checkpoints, name))
    }
    return without_unreachable_ids(values, vocab_size)


def take_hooks(values: dict[str, Any], engine: LocalEngine) -> Hooks:
    """Remove the arguments that are objects from `values`, and return them."""
    criteria = list(values.pop("stopping_criteria", None) or [])
    if named := [item for item in criteria if not callable(item)]:
        values["stopping_criteria"] = named
    if values.get("assistant_early_exit") and values.get("assistant_model") is not None:
        raise InvalidRequest("give assistant_model or assistant_early_exit, not both")
    model = (
        None
        if isinstance(values.get("assistant_model"), str)
        else values.pop("assistant_model", None)
    )
    tokenizer = None if model is None else values.pop("assistant_tokenizer", None)
    return Hooks(
        processors=list(values.pop("logits_processor", None) or []),
        criteria=[item for item in criteria if callable(item)],
        allowed_tokens=values.pop("prefix_allowed_tokens_fn", None),
        adapter=engine.adapters.choose(values.pop("adapter", None)),
        assistant=engine.assistant(model, values.pop("assistant_early_exit", None), tokenizer),
    )
