"""The files of a checkpoint: which ones Shoal reads, and what they say that the model is for."""

import json
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from shoal.engine.errors import SetupError
from shoal.engine.text.files import read_text
from shoal.worker.loading.overrides import with_overrides

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
# Where config.json has no `quantization_config`, one of these may be it. Each has its method.
QUANTIZATION_CONFIGS = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
MODEL_CONFIGS = (CONFIG, *QUANTIZATION_CONFIGS)
CHAT_TEMPLATE_JSON = "chat_template.json"
PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")
TOKENIZER_JSON = "tokenizer.json"
TEKKEN = "tekken.json"
# Each is the weights, or an index of their shards. The first that a checkpoint has is used.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

_MORE_TEMPLATES = "additional_chat_templates"
_VOCABULARY = (
    TOKENIZER_JSON,
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
)
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# A tokenizer on the Hub has at least one of these.
TOKENIZER_MARKS = (*_TOKENIZER_SETTINGS, TOKENIZER_JSON, TEKKEN, CONFIG)
_TEMPLATES = (CHAT_TEMPLATE_JSON, "chat_template.jinja", f"{_MORE_TEMPLATES}/*.jinja")
_SAME_ARCHITECTURES = {"kimi_k2": "deepseek_v3"}
# Their makers' code is the same model, and cannot run on a paged cache. Yet their tokenizers may
# need trust_remote_code, and most instructions for serving them set it.
_PUBLISHED_WITH_CODE = ("deepseek_v2", "deepseek_v3", "kimi_k25", "minimax_m2", "nemotron_h")
_EDITED_BY_HAND = (*MODEL_CONFIGS, GENERATION_CONFIG, *_TOKENIZER_SETTINGS, *_TEMPLATES)

_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_SENTENCE_TRANSFORMERS = ("modules.json", "sentence_bert_config.json")
GENERATING_CLASS = re.compile(r"CausalLM|ConditionalGeneration|LMHead")
_OTHER_CLASSES = {
    r"(Sequence|Text)Classification|Reward|Ranking": "a sequence-classification model",
    r"TokenClassification": "a token-classification model",
    r"QuestionAnswering": "an extractive question-answering model",
    r"MultipleChoice": "a multiple-choice model",
    r"EncoderModel|Embedding|Retrieval": "an embedding model",
}


def names_in(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob(f"{_MORE_TEMPLATES}/*")]
    return sorted(str(path.relative_to(folder)) for path in paths if path.is_file())


def text_names(names: Collection[str], remote_code: bool) -> list[str]:
    """Those of a checkpoint's files that decide its answers, the weights aside."""
    is_self_contained = TOKENIZER_JSON in names and not remote_code
    patterns = [*_EDITED_BY_HAND, *([TOKENIZER_JSON] if is_self_contained else _VOCABULARY)]
    patterns += PROCESSOR_CONFIGS
    patterns += [TEKKEN] * (TOKENIZER_JSON not in names) + ["*.py"] * remote_code
    return _matching(names, patterns)


def vocabulary_names(names: Collection[str]) -> list[str]:
    """A few tokenizers read their own files even beside a tokenizer.json."""
    return _matching(names, _VOCABULARY)


def has_tokenizer(names: Collection[str]) -> bool:
    """Whether there is any part of one. What is left of a broken one must not pass for none."""
    return bool(_matching(names, (*_VOCABULARY, *_TOKENIZER_SETTINGS, TEKKEN)))


def weights_names(folder: Path) -> Sequence[str]:
    """Where the weights or their index may be. The config can say."""
    named = read_json(folder / CONFIG).get("transformers_weights")
    return [str(named)] if named else WEIGHTS


def weights_name(model: str, folder: Path, names: Collection[str]) -> str:
    for name in (possible := weights_names(folder)):
        if name in names:
            return name
    raise SetupError(f"{model!r} has no weights: it needs one of {', '.join(possible)}")


def shard_names(entry: Path) -> list[str]:
    """The files of tensors that one of `WEIGHTS` stands for."""
    if entry.suffix != ".json":
        return [entry.name]
    shards = read_json(entry).get("weight_map")
    if not (isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise SetupError(f"{str(entry)!r} is not an index of shards: it has no weight_map")
    return sorted(set(shards.values()))


def weight_files(folder: Path) -> list[Path]:
    """All of them exist."""
    entry = folder / weights_name(str(folder), folder, names_in(folder))
    files = [folder / name for name in shard_names(entry)]
    if missing := [file.name for file in files if not file.is_file()]:
        raise SetupError(f"{str(folder)!r} lacks {len(missing)} of its shards: {missing[0]!r}")
    return files


def check_names(model: str, names: Collection[str]) -> None:
    """Refuse files whose meaning would be lost if the weights beside them were served."""
    for name in _matching(names, _ADAPTER):
        raise SetupError(
            f"{model!r} holds a PEFT adapter ({name}), and Shoal does not serve adapters; merge "
            "it with PEFT's merge_and_unload() and save that in a new folder, or move the "
            "adapter's files away to serve the base model"
        )
    for name in _matching(names, _SENTENCE_TRANSFORMERS):
        raise not_generative(model, f"a sentence-transformers model (it has {name})")
    if CONFIG not in names:
        raise SetupError(f"{model!r} has no {CONFIG}, so it is not a transformers checkpoint")


def check_class(model: str, folder: Path, overrides: Mapping[str, Any]) -> None:
    """transformers would put an untrained or a tied output layer on these, and they would chat."""
    classes = str((read_json(folder / CONFIG) | dict(overrides)).get("architectures"))
    for pattern, kind in _OTHER_CLASSES.items():
        found = re.search(rf"\w*({pattern})\w*", classes)
        if found and not GENERATING_CLASS.search(classes):
            raise not_generative(model, f"{kind} ({found[0]})")


def not_generative(model: str, kind: str) -> SetupError:
    return SetupError(f"{model!r} is {kind}; Shoal serves only models that generate text")


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        values = json.loads(text)  # which, like transformers, reads -Infinity
    except ValueError as error:
        raise SetupError(f"{str(path)!r} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise SetupError(f"{str(path)!r} does not hold a JSON object")
    return values


@contextmanager
def as_utf8(folder: Path, overrides: Mapping[str, Any] | None = None) -> Iterator[Path]:
    """The folder, for transformers, which would put a template's byte order mark in each prompt.

    If an editor has saved a file in another way, or there are `overrides` for the config, it is a
    folder of links and rewritten files.
    """
    names = names_in(folder)
    clean = {name: read_text(folder / name).encode() for name in _matching(names, _EDITED_BY_HAND)}
    overrides = {**_as_built_in(clean.get(CONFIG, b"")), **(overrides or {})}
    if overrides:
        clean[CONFIG] = json.dumps(with_overrides(read_json(folder / CONFIG), overrides)).encode()
    if all(data == (folder / name).read_bytes() for name, data in clean.items()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as twin:
        Path(twin, _MORE_TEMPLATES).mkdir()
        for name in names:
            if name in clean:
                Path(twin, name).write_bytes(clean[name])
            else:
                Path(twin, name).symlink_to(folder / name)
        yield Path(twin)


def _as_built_in(config: bytes) -> dict[str, Any]:
    """Overrides that make a checkpoint the family that transformers and Shoal have built in."""
    with suppress(ValueError, AttributeError, TypeError):  # whoever reads it says what is wrong
        fields = json.loads(config)
        name = fields.get("model_type")
        known = _SAME_ARCHITECTURES.get(name, name)
        if known in _PUBLISHED_WITH_CODE and (fields.get("auto_map") or known != name):
            return {"model_type": known, "auto_map": None}
    return {}


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return [
        name
        for name in names
        if any(name.count("/") == p.count("/") and fnmatch(name, p) for p in patterns)
    ]
