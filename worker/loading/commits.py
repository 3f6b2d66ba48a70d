"""Names the model, its tokenizer, its draft head and its assistants by commit.

Gateways, replacements and ranks start at different times, and a branch may move between.
"""

from pathlib import Path
from typing import TypeVar

from shoal.engine.settings import EngineSettings
from shoal.worker.loading import hub
from shoal.worker.loading.vetting import download, download_head

S = TypeVar("S", bound=EngineSettings)


def with_commits(settings: S, *, fetch: bool = False) -> S:
    """With `fetch`, they are downloaded first, and the commits are those that arrived."""

    model = EngineSettings(
        **{name: getattr(settings, name) for name in EngineSettings.model_fields}
    )
    text = download(model) if fetch else None
    revision = hub.pin(model.model, model.revision, text.folder if text else None)
    tokenizer = model.tokenizer and _pinned(
        model.tokenizer, text.tokenizer_folder if text else None
    )
    assistants = {}
    for name, source in settings.assistant_models.items():
        fetched = download(assistant_settings(model, source)).folder if fetch else None
        assistants[name] = _pinned(source, fetched)
    pins = {"revision": revision, "tokenizer": tokenizer, "assistant_models": assistants}
    if model.separate_head:
        fetched = download_head(model, text.folder) if text else None
        pins["draft_head"] = _pinned(model.separate_head, fetched)
    return settings.model_copy(update=pins)


def _pinned(source: str, fetched: Path | None) -> str:
    name, revision = hub.split_revision(source)
    return f"{name}@{commit}" if (commit := hub.pin(name, revision, fetched)) else name


def assistant_settings(settings: EngineSettings, source: str) -> EngineSettings:
    """Those that open an assistant, which runs whole on one rank."""
    model, revision = hub.split_revision(source)
    own = {"model": model, "revision": revision, "speculation": "off"}
    return settings.on_one_rank().model_copy(update={**own, "hf_overrides": {}, "tokenizer": None})
