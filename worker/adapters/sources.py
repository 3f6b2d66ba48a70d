"""Finds an adapter's files, and the model that it was made for. It needs no torch."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import huggingface_hub

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.adapters.config import CONFIG, read_adapter_config
from shoal.worker.loading import files, hub
from shoal.worker.loading.access import hub_access

S = TypeVar("S", bound=EngineSettings)

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # the first that it has is used


def holds_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def fetch_adapter(source: str) -> tuple[Path, str]:
    """Its folder, and what gives the same files to any other process."""
    name, revision = hub.split_revision(source)
    if hub.is_path(name):
        folder = Path(os.path.expanduser(name)).absolute()
        if not folder.is_dir():
            raise SetupError(f"{name[:200]!r} is not a folder")
        pinned = str(folder)
    else:
        for weights in WEIGHTS:
            folder = hub.fetch_files(name, revision, [CONFIG, weights], kind="adapter")
            if (folder / weights).is_file() or not holds_adapter(folder):
                break
        pinned = f"{name}@{folder.name}"
    if not holds_adapter(folder):
        raise SetupError(f"{name[:200]!r} has no {CONFIG}, so it is not a PEFT adapter")
    weights_file(folder)
    return folder, pinned


def weights_file(folder: Path) -> Path:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise SetupError(f"the adapter has no weights: it needs {' or '.join(WEIGHTS)}")


def split_adapter(settings: S) -> tuple[S, str | None]:
    """If `model` holds an adapter: the settings of its base model, and the adapter's source."""
    model, revision = settings.model, settings.revision
    if CONFIG not in (names := _names_in(model, revision)):
        return settings, None
    if files.MODULES in names:
        raise SetupError(
            f"{model!r} is an embedding or reranking model with an adapter, which is not "
            "supported; merge it with PEFT's merge_and_unload(), and save that in a new folder"
        )
    is_named = revision and not hub.is_path(model)
    folder, source = fetch_adapter(f"{model}@{revision}" if is_named else model)
    config = read_adapter_config(folder)
    if files.CONFIG in names and {*files.WEIGHTS} & {*names}:
        return settings, source
    if not (base := config.base_model_name_or_path):
        raise SetupError(
            f"{model!r} holds an adapter, and its {CONFIG} has no base_model_name_or_path; "
            "serve its base model, and name it in adapters"
        )
    if not hub.is_path(base) and (folder / base).is_dir():
        base = str(folder / base)
    if hub.is_path(base) and not Path(base).expanduser().is_dir():
        raise SetupError(
            f"{model!r} holds an adapter whose base_model_name_or_path, {base[:200]!r}, is not a "
            "folder here; serve its base model, and name it in adapters"
        )
    tokenizer = settings.tokenizer or (source if files.vocabulary_names(names) else None)
    changes = {"model": base, "revision": config.revision, "tokenizer": tokenizer}
    if CONFIG in (inner := _names_in(base, config.revision)) and files.CONFIG not in inner:
        raise SetupError(f"the base of {model!r} is an adapter too, and adapters do not stack")
    return settings.model_copy(update=changes), source


def _names_in(model: str, revision: str | None) -> list[str]:
    """The Hub is not asked about a model whose weights are in the cache, with no adapter."""
    if hub.is_path(model):
        return files.names_in(Path(model).expanduser())
    cached: list[str] = []
    with suppress(Exception):  # whoever fetches the model says why that cannot be done
        where = (hub_access().cache_dir, hub.commit_or_name(revision))
        for mark in (CONFIG, files.CONFIG):
            if isinstance(path := huggingface_hub.try_to_load_from_cache(model, mark, *where), str):
                cached = files.names_in(Path(path).parent)
        if CONFIG in cached or not {*files.WEIGHTS} & {*cached}:
            return hub.names_on_hub(model, revision)
    return cached
