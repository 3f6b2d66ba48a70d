"""The files of a checkpoint: which ones Shoal reads, and what they say that the model is for."""

import json
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, BinaryIO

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

NAMED_WEIGHTS = "transformers_weights"  # a config's key for a file that takes their place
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
# sentence-transformers lists its modules in the first, and numbers their folders.
MODULES = "modules.json"
SENTENCE_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
_MODULE_FOLDER = "[0-9]*_*"
_RECIPE = (MODULES, SENTENCE_SETTINGS, *TRANSFORMER_SETTINGS, f"{_MODULE_FOLDER}/{CONFIG}")
GENERATING_CLASS = re.compile(r"CausalLM|ConditionalGeneration|LMHead")
_OTHER_CLASSES = {
    r"TextClassification|Reward|Ranking": "a scoring model with a head of its own",
    r"TokenClassification": "a token-classification model",
    r"QuestionAnswering": "an extractive question-answering model",
    r"MultipleChoice": "a multiple-choice model",
    r"EncoderModel|Embedding|Retrieval": "an embedding model with no modules.json",
}


def names_in(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob(f"{_MORE_TEMPLATES}/*")]
    paths += folder.glob(f"{_MODULE_FOLDER}/*") if (folder / MODULES).is_file() else []
    return sorted(str(path.relative_to(folder)) for path in paths if path.is_file())


def text_names(names: Collection[str], remote_code: bool) -> list[str]:
    """Those of a checkpoint's files that decide its answers, the weights aside."""
    is_self_contained = TOKENIZER_JSON in names and not remote_code
    patterns = [*_EDITED_BY_HAND, *([TOKENIZER_JSON] if is_self_contained else _VOCABULARY)]
    patterns += PROCESSOR_CONFIGS
    patterns += [TEKKEN] * (TOKENIZER_JSON not in names) + ["*.py"] * remote_code
    return _matching(names, [*patterns, *_RECIPE])


def config_names(names: Collection[str]) -> list[str]:
    """Those that say what the model is, for a reader that needs no tokenizer."""
    length = ["tokenizer_config.json"] * (MODULES in names)
    return _matching(names, [*MODEL_CONFIGS, *PROCESSOR_CONFIGS, *_RECIPE, *length, "*.py"])


def modules_in(folder: Path) -> list[tuple[str, str]]:
    """The class and the subfolder of each of a sentence-transformers model's modules."""
    if not (path := folder / MODULES).is_file():
        return []
    try:
        modules = [(str(each["type"]), str(each["path"])) for each in json.loads(read_text(path))]
    except (KeyError, TypeError, ValueError) as error:
        raise SetupError(f"{str(path)!r} is not a JSON list of modules: {error}") from None
    for _, own in modules:
        if own and ("/" in own or not fnmatch(own, _MODULE_FOLDER)):
            raise SetupError(f"{MODULES}: {own!r:.80} is not a module's folder, such as 1_Pooling")
    return modules


def module_weights_names(folder: Path, names: Collection[str]) -> list[str]:
    """Of the modules that follow the transformer."""
    choices = ([f"{own}/{name}" for name in WEIGHTS[::2]] for _, own in modules_in(folder)[1:])
    return [held[0] for each in choices if (held := [name for name in each if name in names])]


def vocabulary_names(names: Collection[str]) -> list[str]:
    """A few tokenizers read their own files even beside a tokenizer.json."""
    return _matching(names, _VOCABULARY)


def has_tokenizer(names: Collection[str]) -> bool:
    """Whether there is any part of one. What is left of a broken one must not pass for none."""
    return bool(_matching(names, (*_VOCABULARY, *_TOKENIZER_SETTINGS, TEKKEN)))


def weights_names(folder: Path) -> Sequence[str]:
    """Where the weights or their index may be. The config can say."""
    named = read_json(folder / CONFIG).get(NAMED_WEIGHTS)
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
    names = sorted(set(shards.values()))
    for name in names:  # an update copies each shard to the same place in another folder
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise SetupError(f"{str(entry)!r} names a shard outside its folder: {name!r:.200}")
    return names


def weight_files(folder: Path) -> list[Path]:
    """All of them exist."""
    entry = folder / weights_name(str(folder), folder, names := names_in(folder))
    files = [folder / name for name in (*shard_names(entry), *module_weights_names(folder, names))]
    if missing := [file.name for file in files if not file.is_file()]:
        raise SetupError(f"{str(folder)!r} lacks {len(missing)} of its shards: {missing[0]!r}")
    return files


def check_names(model: str, names: Collection[str]) -> None:
    """Refuse files whose meaning would be lost if the weights beside them were served."""
    # `split_adapter` has found a whole one that lies beside its model.
    is_served = CONFIG in names and _ADAPTER[0] in names
    for name in () if is_served else _matching(names, _ADAPTER):
        raise SetupError(
            f"{model!r} holds a PEFT adapter ({name}) where a whole model is needed; serve an "
            f"adapter as the model or in adapters, with its {_ADAPTER[0]}, or move its files away"
        )
    if MODULES in names and CONFIG not in names:
        raise SetupError(
            f"{model!r} is a sentence-transformers model with no {CONFIG} at its top; if it has a "
            "transformer in a subfolder, download it and serve that folder"
        )
    if CONFIG not in names:
        raise SetupError(f"{model!r} has no {CONFIG}, so it is not a transformers checkpoint")


def check_class(model: str, folder: Path, overrides: Mapping[str, Any]) -> None:
    """transformers would put an untrained or a tied output layer on these, and they would chat."""
    if (folder / MODULES).is_file():
        return
    classes = str((read_json(folder / CONFIG) | dict(overrides)).get("architectures"))
    for pattern, kind in _OTHER_CLASSES.items():
        found = re.search(rf"\w*({pattern})\w*", classes)
        if found and not GENERATING_CLASS.search(classes):
            raise not_generative(model, f"{kind} ({found[0]})")


def not_generative(model: str, kind: str) -> SetupError:
    return SetupError(
        f"{model!r} is {kind}; Shoal serves models that generate, embed or rerank text"
    )


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        values = json.loads(text)  # which, like transformers, reads -Infinity
    except ValueError as error:
        raise SetupError(f"{str(path)!r} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise SetupError(f"{str(path)!r} does not hold a JSON object")
    return values


def safetensors_header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and where its `data_offsets` count from. The library hides those."""
    length = int.from_bytes(file.read(8), "little")
    entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    return entries, 8 + length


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
        for name in names:
            Path(twin, name).parent.mkdir(exist_ok=True)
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
