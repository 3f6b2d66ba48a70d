"""Reads the values of vLLM's flags. Each function raises `ValueError` with the reason."""

import difflib
import json
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from shoal.cluster.config.vllm.rows import AS_IT_IS, Effect, Given
from shoal.engine.errors import SetupError
from shoal.engine.settings import OWN_HEAD

_COUNT = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])\s*", re.ASCII)
_PUBLISHED = (
    r"|none|(awq|gptq|auto.round|compressed.tensors|modelopt|fbgemm|moe_wna16|(gpt_oss_)?mxfp4).*"
)
_NO_LIMIT = 2**31 - 1
# vLLM's own defaults, which `--generation-config vllm` puts in place of the checkpoint's.
_NEUTRAL_SAMPLING = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "num_beams": 1,
}
_DRAFT_HEAD = re.compile("eagle|medusa|mtp|speculator|dflash|dspark", re.IGNORECASE)
_EAGLE3 = re.compile("eagle[-_.]?3", re.IGNORECASE)
_OF_VIDEOS = ("fps", "num_frames", "do_sample_frames", "use_audio_in_video")
_TASKS = ("auto", "none", "generate", "pooling", "embed", "embedding", "score", "classify")
_USUAL_GUESSES = 5
_DRAFT_LENGTH_NOTE = "Shoal chooses each draft's length itself, by measured acceptance and load"
_LLAMA4_TUNING = "attn_temperature_tuning"  # transformers keeps it in the model's config


def json_or_text(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value := json_or_text(value), dict):
        raise ValueError("""write a JSON object in single quotes, such as '{"name": 1}'""")
    return value


def count(value: Any) -> Any:
    """`32k` is 32,000 and `32K` is 32,768. The config model checks anything else."""
    if not (match := _COUNT.fullmatch(str(value))):
        return value
    number, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    return int(Fraction(number) * base ** ("kmgt".index(suffix.lower()) + 1))


def context_length(value: Any) -> Any:
    return None if str(value).lower() in ("auto", "-1") else count(value)


def limit(value: Any) -> Any:
    return _NO_LIMIT if str(value) == "-1" else value


def renamed(**names: Any) -> Callable[[Any], Any]:
    return lambda value: names.get(str(value), value)


dtype = renamed(half="float16", float="float32")


def words(value: Any) -> list[Any]:
    """A list, which may be written as JSON."""
    items = value if isinstance(value, list) else [value]
    return whole if len(items) == 1 and isinstance(whole := json_or_text(items[0]), list) else items


def token_ids(value: Any) -> list[Any]:
    return [json_or_text(item) for item in words(value)]


def quantization(value: Any) -> Any:
    """Most of vLLM's names say what a checkpoint is, which Shoal reads from the checkpoint."""
    name = str(value).lower()
    if name in ("int8", "int4", "fp8"):
        return name
    if not re.fullmatch(_PUBLISHED, name):
        raise ValueError(
            "Shoal rounds to int8, int4 or fp8, and reads quantized checkpoints unasked"
        )
    return None


def registered_code(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError(
            "vLLM's processors do not run here; register transformers' as name: module:factory"
        )
    return value


def processed_logprobs(value: Any) -> bool:
    if value not in ("raw_logprobs", "processed_logprobs"):
        raise ValueError("Shoal reports raw_logprobs or processed_logprobs, and no logits")
    return bool(value == "processed_logprobs")


def any_allowed(value: Any, _: Given) -> Effect:
    if words(value) != ["*"]:
        raise ValueError("an origin in cors_origins may use every method and header")
    return AS_IT_IS


def tokenizer(_: Any, given: Given) -> Effect:
    """The name and the revision are one setting here."""
    name, revision = given.get("tokenizer"), given.get("--tokenizer-revision")
    if name is None and revision == given.get("revision", "main"):
        return Effect()
    name = given.get("model") if name is None else name
    is_on_hub = isinstance(name, str) and not Path(name).expanduser().exists()
    return Effect({"tokenizer": f"{name}@{revision}" if revision and is_on_hub else name})


def code_revision(value: Any, given: Given) -> Effect:
    if value != given.get("revision", "main"):
        raise ValueError("a checkpoint's code comes from its --revision")
    return Effect()


def kv_cache_dtype(value: Any, given: Given) -> Effect:
    if rounded := re.fullmatch(r"(fp8|int8)(_e4m3|_per_token_head)?", str(value)):
        return Effect({"kv_cache_dtype": rounded[1]})
    if value not in ("auto", dtype(given.get("dtype"))):
        raise ValueError("the KV cache has the model's dtype (auto), or is rounded to fp8 or int8")
    return Effect({"kv_cache_dtype": "auto"})


def local_replicas(value: Any, given: Given) -> Effect:
    if str(value) != str(given.get("--data-parallel-size", given.get("replicas", 1))):
        raise ValueError("one command with --ray-address serves every node")
    return AS_IT_IS


def reasoning_markers(value: Any, _: Given) -> Effect:
    if any(len(str(marker).split()) > 1 for marker in mapping(value).values()):
        raise ValueError("Shoal ends reasoning with the model's own marker, and adds no words")
    return Effect(note="not needed: the markers are learned from the chat template")


def generation_config(value: Any, _: Given) -> Effect:
    from shoal.cluster.api.defaults import read_generation_defaults

    if value == "auto":
        return Effect()
    try:
        saved = {} if value == "vllm" else read_generation_defaults(str(value))
    except SetupError as error:
        raise ValueError(f"give auto, vllm or a folder: {error}") from None
    return Effect({"generation_defaults": _NEUTRAL_SAMPLING | saved})


def generation_overrides(value: Any, _: Given) -> Effect:
    options = dict(mapping(value))
    is_cap = "max_new_tokens" in options
    note = "max_new_tokens is a default here, and a request may ask for more" if is_cap else ""
    settings = {"generation_defaults": options}
    if _LLAMA4_TUNING in options:
        settings["hf_overrides"] = {_LLAMA4_TUNING: options.pop(_LLAMA4_TUNING)}
    return Effect(settings, note)


def speculation(value: Any, _: Given) -> Effect:
    model = mapping(value).get("model")
    guesses = value.get("num_speculative_tokens") or _USUAL_GUESSES
    method = str(value.get("method") or ("draft_model" if model else "none"))
    if method.startswith("ngram") or model in ("ngram", "[ngram]"):
        longest = value.get("prompt_lookup_max") or value.get("prompt_lookup_min")
        lookup = {"prompt_lookup_num_tokens": guesses, "max_matching_ngram_size": longest}
        return Effect({"generation_defaults": {k: v for k, v in lookup.items() if v is not None}})
    source = f"{model}@{revision}" if (revision := value.get("revision")) else model
    if method.endswith("mtp"):
        return Effect({"draft_head": OWN_HEAD}, _DRAFT_LENGTH_NOTE)
    if method == "eagle3" and not isinstance(model, str):
        raise ValueError("eagle3 needs the head's name or folder in model")
    if method == "eagle3" or (method == "draft_model" and _EAGLE3.search(str(model))):
        return Effect({"draft_head": source}, _DRAFT_LENGTH_NOTE)
    if method == "draft_model" and isinstance(model, str) and not _DRAFT_HEAD.search(model):
        defaults = {"assistant_model": "draft", "num_assistant_tokens": guesses}
        return Effect({"assistant_models": {"draft": source}, "generation_defaults": defaults})
    return Effect(
        note="Shoal drafts by ngram, draft_model, mtp or eagle3, so it ignores this method, "
        "which changes only the speed"
    )


def structured_outputs(value: Any, _: Given) -> Effect:
    for name, setting in mapping(value).items():
        if setting and name not in ("backend", "reasoning_parser", "reasoning_parser_plugin"):
            raise ValueError(f"{name[:64]} would change the grammar, and Shoal has no such setting")
    return Effect(
        note="not needed: llguidance enforces every grammar, once the reasoning has ended"
    )


def parser(names: Collection[str], plugin: str, key: str) -> Callable[[Any, Given], Effect]:
    def effect(value: Any, given: Given) -> Effect:
        if value and str(value) not in names and plugin not in given:
            close = difflib.get_close_matches(str(value)[:64], names, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "leave the flag out"
            raise ValueError(f"Shoal knows no parser of that name, and needs none; {hint}")
        return Effect(note=f"not needed: the format is learned from the model, unless {key} is set")

    return effect


def adapters(value: Any) -> dict[str, str]:
    named: dict[str, str] = {}
    for item in map(json_or_text, value if isinstance(value, list) else [value]):
        if isinstance(item, dict):
            name, path = item.get("name"), item.get("path")
        else:
            name, _, path = str(item).partition("=")
        if not (name and path):
            raise ValueError("write each as NAME=PATH, or as JSON with a name and a path")
        if named.setdefault(str(name), str(path)) != str(path):
            raise ValueError(f"two adapters are named {str(name)[:128]!r}")
    return named


def language_model_only(value: Any, _: Given) -> Effect:
    return Effect({"images": "off"} if value else {})


def media_limits(value: Any, _: Given) -> Effect:
    if isinstance(value, str) and "=" in value:  # as older versions wrote it
        value = {
            kind.strip(): n for kind, _, n in (part.partition("=") for part in value.split(","))
        }
    most = mapping(value).get("image")
    most = most.get("count") if isinstance(most, dict) else most
    if most is None:
        return Effect(note="not needed: Shoal takes no audio or video")
    return Effect({"images": "off"} if str(most) == "0" else {"limits": {"max_images": most}})


def image_processor(value: Any) -> dict[str, Any]:
    return {key: item for key, item in mapping(value).items() if key not in _OF_VIDEOS}


def task(value: Any, _: Given) -> Effect:
    if str(value).lower() not in _TASKS:
        raise ValueError("Shoal generates, embeds and reranks")
    return Effect(note="not needed: the checkpoint says whether it generates, embeds or reranks")


def traces_endpoint(value: Any, _: Given) -> Effect:
    protocol = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
    endpoint = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": str(value)}
    return Effect(variables=endpoint | {protocol: os.environ.get(protocol, "grpc")})
