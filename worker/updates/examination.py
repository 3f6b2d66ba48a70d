"""Judges new weights whole, before any rank gives up the old ones."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from shoal.engine.errors import SetupError
from shoal.engine.pooling.recipe import CONFIG_FIELD, recipe_change, recipe_of
from shoal.engine.settings import EngineSettings
from shoal.worker.adapters.sources import holds_adapter
from shoal.worker.collectives.interface import Solo
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.loading import files, hub
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.text_files import TextFiles, fetch_other
from shoal.worker.ranks.reading import blueprint_for, check_unused, read_model

# Trainers rewrite these, and none of them changes what the weights compute.
_HARMLESS = (
    *("_name_or_path", "transformers_version", files.NAMED_WEIGHTS),
    *("dtype", "use_cache", "initializer_range"),
)
_HARMLESS_ENDINGS = ("dropout", "_pdrop", "pad_token_id", "bos_token_id", "eos_token_id")
_ADVICE = "an update changes only weights, so start anew with that model"


def locate(source: str, current: Checkpoint, settings: EngineSettings) -> Path:
    """Fetch a folder or HUB_NAME[@REVISION], and refuse it if it is another model."""
    if holds_adapter(Path(source).expanduser()):
        raise SetupError(f"{source!r} holds an adapter; load it as one, or merge it first")
    folder = fetch_other(settings, source)
    text = TextFiles(settings.model_copy(update={"model": source, "tokenizer": None}), folder)
    config = text.config()
    if change := recipe_change(recipe_of(current.config), recipe_of(config)):
        raise SetupError(f"{change}; {_ADVICE}")
    fields = config.to_dict()
    if fields.pop(CONFIG_FIELD, None):  # an embedder is saved without the head that it came with
        fields.pop("architectures", None)
    for name, ours, theirs in _differences(current.config.to_dict(), fields):
        raise SetupError(
            f"its {files.CONFIG} has {name} {theirs!r:.80}, and the model's has {ours!r:.80}; "
            f"{_ADVICE}"
        )
    if settings.tokenizer is None and (own := current.tokenizer) is not None:
        other = text.tokenizer(config)
        if other is not None and other.get_vocab() != own.get_vocab():
            raise SetupError(f"its tokenizer has other tokens than the model's; {_ADVICE}")
        if other is not None and other.chat_template not in (None, own.chat_template):
            raise SetupError(f"its chat template is not the model's; {_ADVICE}")
    return folder


def hub_name_or_folder(source: str, located: Path) -> str:
    """A name for the files that `locate` found, which means the same later and on other nodes."""
    name, revision = hub.split_revision(source)
    return f"{name}@{commit}" if (commit := hub.pin(name, revision, located)) else str(located)


@torch.no_grad()
def examine(checkpoint: Checkpoint, settings: EngineSettings) -> None:
    """Read every tensor as a rank would, and keep none. `settings` are a rank's."""
    settings = settings.on_one_rank().model_copy(update={"quantization": None})
    if settings.separate_head:  # it has files of its own, which stay as they are
        settings = settings.model_copy(update={"draft_head": None, "speculation": "off"})
    blueprint = blueprint_for(checkpoint, settings)
    kernels = ReferenceKernels(torch.device("meta"), blueprint.dtype)
    _, used = read_model(blueprint, checkpoint, kernels, Solo())
    check_unused(blueprint, checkpoint, used)


def _differences(
    ours: Mapping[str, Any], theirs: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """What only one of them has is a note that some tool has left: configs have their defaults."""
    for name in sorted({*ours.keys() & theirs.keys(), "quantization_config"}, key=str):
        own, other = ours.get(name), theirs.get(name)
        if own == other or name in _HARMLESS or str(name).endswith(_HARMLESS_ENDINGS):
            continue
        if isinstance(own, Mapping) and isinstance(other, Mapping) and name.endswith("_config"):
            yield from ((f"{name}.{inner}", a, b) for inner, a, b in _differences(own, other))
        else:
            yield name, own, other
