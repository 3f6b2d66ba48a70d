"""Reads what makes a checkpoint an embedder or a reranker, as sentence-transformers would.

Its files name classes. They are looked up in tables here, and never imported.
"""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from shoal.engine.errors import SetupError
from shoal.engine.pooling.recipe import (
    ClassifierStage,
    ContrastStage,
    CutStage,
    ElementwiseStage,
    Recipe,
)
from shoal.worker.loading import files
from shoal.worker.loading.pooling_modules import ModuleChain, nonlinearity

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Values = Mapping[str, Any]

ENCODER_TYPES = ("bert", "camembert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta")
_TASK_OUTPUTS = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
}
_UNSTATED_LENGTH = 10**9  # tokenizers that have no limit save a vast one
# Settings of the Transformer module that are read here, or that change nothing in `encode`.
_KNOWN_SETTINGS = {
    *("transformer_task", "modality_config", "module_output_name", "max_seq_length"),
    *("do_lower_case", "unpad_inputs", "query_length", "document_length"),
}
_LOADING = ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer")
_PADDING = ("padding", "padding_side", "pad_to_multiple_of", "truncation")
_KNOWN_ARGUMENTS = {
    **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs"), _LOADING),
    **dict.fromkeys(
        ("tokenizer_args", "processor_kwargs"), (*_LOADING, *_PADDING, "model_max_length")
    ),
    "processing_kwargs": ("text", "chat_template", "image", "audio", "video"),
}


def read_recipe(folder: Path, config: "PreTrainedConfig", overrides: Values) -> Any:
    """A `Recipe` as plain values, or None for a model that generates."""
    try:
        fields = _read(folder, config, overrides)
        if fields is None:
            return None
        recipe = msgspec.convert(msgspec.to_builtins(fields), Recipe, strict=False)
    except SetupError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise SetupError(
            f"cannot read the sentence-transformers files of {str(folder)!r}: {cause!s:.300}"
        ) from None
    return json.loads(msgspec.json.encode(recipe))


def _read(folder: Path, config: "PreTrainedConfig", overrides: Values) -> dict[str, Any] | None:
    classes = " ".join(config.architectures or ())
    is_encoder = config.model_type in ENCODER_TYPES and not getattr(config, "is_decoder", False)
    model_settings = _optional(folder, files.SENTENCE_SETTINGS)
    fields: dict[str, Any]
    if (folder / files.MODULES).is_file():
        fields = _of_modules(folder, config, model_settings)
    elif tokens := getattr(config, "classifier_from_token", None):  # vLLM's words, false first
        if not (isinstance(tokens, list) and len(tokens) <= 2):
            raise SetupError('classifier_from_token must be like ["no", "yes"]')
        fields = _reranker(ContrastStage(tuple(reversed(tokens)))) | {"messages": "auto"}
    elif "ForSequenceClassification" in classes:
        fields = _reranker(_classifier(config)) | {"messages": None if is_encoder else "auto"}
    elif is_encoder and not files.GENERATING_CLASS.search(classes):
        fields = {"task": "embed", "modes": ["mean"], "stages": [], "width": config.hidden_size}
    else:
        return None
    if ClassifierStage() in fields["stages"] and not is_encoder:
        fields["padding_id"] = getattr(config.get_text_config(), "pad_token_id", None)
    if fields["task"] == "rerank":
        fields["stages"].append(ElementwiseStage(_score_function(config, model_settings)))
    elif (width := model_settings.get("truncate_dim")) and 0 < width < fields["width"]:
        fields["stages"].append(CutStage(width))
        fields["width"] = width
    length = fields["usual_length"] = fields.get("usual_length") or _usual_length(folder, config)
    if length is not None and not (isinstance(length, int | float) and 1 < length < math.inf):
        raise SetupError(f"max_seq_length is {length!r:.60}, and must be a number of tokens")
    return fields | _prompts(model_settings) | _direction(folder, config, overrides, is_encoder)


def _of_modules(folder: Path, config: "PreTrainedConfig", model_settings: Values) -> dict[str, Any]:
    kind = model_settings.get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise SetupError(f"a {kind!r:.60} gives no single dense vector or score for a text")
    present = (name for name in files.TRANSFORMER_SETTINGS if (folder / name).is_file())
    settings = _optional(folder, next(present, files.TRANSFORMER_SETTINGS[0]))
    task = _checked_task(settings)
    chain = ModuleChain(config.get_text_config().hidden_size, task)
    if task == "sequence-classification":
        chain.end_with(_classifier(config))
    chain.read(folder)
    if kind == "CrossEncoder" and chain.width != 1:
        raise SetupError(f"a reranker gives one score for a pair, and this one gives {chain.width}")
    processing = settings.get("processing_kwargs") or {}
    variables = dict(processing.get("chat_template") or {})
    variables.pop("restore_suffix", None)
    tokenizing = settings.get("processor_kwargs") or settings.get("tokenizer_args") or {}
    message = (settings.get("modality_config") or {}).get("message")
    return {
        "task": "rerank" if kind == "CrossEncoder" else "embed",
        "modes": chain.modes,
        "stages": chain.stages,
        "width": chain.width,
        "pools_prompt": chain.pools_prompt,
        "lowers_case": bool(settings.get("do_lower_case")),
        "messages": None if message is None else message.get("format", "auto"),
        "template_variables": variables,
        "usual_length": (processing.get("text") or {}).get("max_length")
        or tokenizing.get("model_max_length")
        or settings.get("max_seq_length"),
    }


def _checked_task(settings: Values) -> str:
    _refuse_others(settings, {*_KNOWN_SETTINGS, *_KNOWN_ARGUMENTS})
    for name, known in _KNOWN_ARGUMENTS.items():
        _refuse_others(settings.get(name) or {}, known)
    text = (settings.get("processing_kwargs") or {}).get("text") or {}
    _refuse_others(text, (*_PADDING, "max_length"))
    task: str = settings.get("transformer_task", "feature-extraction")
    if task not in _TASK_OUTPUTS:
        raise SetupError(f"the transformer_task {task!r:.60} is not supported")
    for modality in ("text", "message"):
        use = (settings.get("modality_config") or {}).get(modality)
        if use and (use["method"], use["method_output_name"]) != ("forward", _TASK_OUTPUTS[task]):
            raise SetupError(f"the modality_config {use!r:.120} is not supported")
    return task


def _refuse_others(settings: Values, known: Collection[str]) -> None:
    for name, value in settings.items():
        if name not in known and value not in (None, {}):
            raise SetupError(f"the Transformer module's setting {name!r:.60} is not supported")


def _reranker(head: ClassifierStage | ContrastStage) -> dict[str, Any]:
    return {"task": "rerank", "modes": ["lasttoken"], "stages": [head], "width": 1}


def _classifier(config: "PreTrainedConfig") -> ClassifierStage:
    if config.num_labels != 1:
        raise SetupError(
            f"this is a sequence-classification model of {config.num_labels} labels; Shoal serves "
            "such a model only as a reranker, which has one"
        )
    return ClassifierStage()


def _score_function(config: "PreTrainedConfig", model_settings: Values) -> Any:
    """Each version of the library has kept it in another place."""
    named = (
        model_settings.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    return nonlinearity(named) if named else "sigmoid"


def _usual_length(folder: Path, config: "PreTrainedConfig") -> int | None:
    lengths = (
        _optional(folder, "tokenizer_config.json").get("model_max_length"),
        getattr(config.get_text_config(), "max_position_embeddings", None),
    )
    return min((int(n) for n in lengths if n and 0 < n < _UNSTATED_LENGTH), default=None)


def _prompts(model_settings: Values) -> dict[str, Any]:
    prompts = {name: text or "" for name, text in (model_settings.get("prompts") or {}).items()}
    name = model_settings.get("default_prompt_name")
    if name is not None and name not in prompts:
        raise SetupError(f"default_prompt_name is {name!r:.60}, and no prompt has that name")
    return {"prompts": prompts, "default_prompt": prompts.get(name, "")}


def _direction(
    folder: Path, config: "PreTrainedConfig", overrides: Values, is_encoder: bool
) -> dict[str, Any]:
    window = getattr(config, "sliding_window", None)
    if getattr(config, "use_bidirectional_attention", False):
        # Versions of transformers halve it in different ways, to the same effect.
        window = (files.read_json(folder / files.CONFIG) | dict(overrides)).get("sliding_window")
        return {"radius": window and window // 2}
    if is_encoder:
        return {}
    return {"is_causal": True} if getattr(config, "is_causal", True) else {"radius": window}


def _optional(folder: Path, name: str) -> Values:
    return files.read_json(folder / name) if (folder / name).is_file() else {}
