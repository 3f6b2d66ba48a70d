"""Names the model and its assistants by commit.

Gateways, replacements and ranks start at different times, and a branch may move between.
"""

from typing import TypeVar

from shoal.engine.settings import EngineSettings
from shoal.worker.loading import hub
from shoal.worker.loading.vetting import download

S = TypeVar("S", bound=EngineSettings)


def with_commits(settings: S, *, fetch: bool = False) -> S:
    """With `fetch`, they are downloaded first, and the commits are those that arrived."""

    def pin(own: EngineSettings) -> str | None:
        return hub.pin(own.model, own.revision, download(own) if fetch else None)

    model = EngineSettings(
        **{name: getattr(settings, name) for name in EngineSettings.model_fields}
    )
    revision, assistants = pin(model), {}
    for name, source in settings.assistant_models.items():
        own = assistant_settings(model, source)
        assistants[name] = f"{own.model}@{commit}" if (commit := pin(own)) else own.model
    return settings.model_copy(update={"revision": revision, "assistant_models": assistants})


def assistant_settings(settings: EngineSettings, source: str) -> EngineSettings:
    """Those that open an assistant, which runs whole on one rank."""
    model, revision = hub.split_revision(source)
    return settings.model_copy(update={"model": model, "revision": revision, "tensor_parallel": 1})
