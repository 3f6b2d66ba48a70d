"""A model's config and tokenizer, with what the settings put in their place.

Gateways and replicas both read them here, so that they agree. It needs no torch.
"""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.loading import files, fingerprint, hub
from shoal.worker.loading.config import read_config
from shoal.worker.loading.overrides import check_overrides
from shoal.worker.loading.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


def fetch_model(
    settings: EngineSettings,
    *,
    weights: bool = True,
    tokenizer: bool = True,
    vet: Callable[[Path], object] = lambda folder: None,
) -> Path:
    check_overrides(settings.hf_overrides, settings.trust_remote_code)
    return hub.fetch(
        settings.model,
        settings.revision,
        weights=weights,
        tokenizer=tokenizer,
        remote_code=settings.trust_remote_code,
        overrides=settings.hf_overrides,
        vet=vet,
    )


def fetch_other(settings: EngineSettings, source: str, *, tokenizer: bool = True) -> Path:
    """Another checkpoint of the same model, from a folder or HUB_NAME[@REVISION]."""
    model, revision = hub.split_revision(source)
    other = settings.model_copy(update={"model": model, "revision": revision})
    return fetch_model(other, tokenizer=tokenizer)


def fetch_head(
    settings: EngineSettings,
    *,
    weights: bool = True,
    vet: Callable[[Path], object] = lambda folder: None,
) -> Path | None:
    if settings.separate_head is None:
        return None
    name, revision = hub.split_revision(settings.separate_head)
    try:
        return hub.fetch(name, revision, weights=weights, tokenizer=False, vet=vet)
    except SetupError as error:
        raise SetupError(f"draft_head: {error}") from None


class TextFiles:
    """`folder` is the model's. A tokenizer from elsewhere is fetched."""

    def __init__(self, settings: EngineSettings, folder: Path) -> None:
        self.folder = folder
        self.settings, self._trust = settings, settings.trust_remote_code
        self.tokenizer_folder: Path | None = None
        if settings.tokenizer is not None:
            self.tokenizer_folder = hub.fetch_tokenizer(settings.tokenizer, self._trust)

    def digest(self) -> str:
        """The first part of the fingerprint."""
        digest = partial(fingerprint.text_digest, remote_code=self._trust)
        own, overrides = digest(self.folder), self.settings.hf_overrides
        other = self.tokenizer_folder and digest(self.tokenizer_folder)
        if image_values := self.settings.image_processor:
            own = fingerprint.digest_of(own, json.dumps(image_values, sort_keys=True))
        if not (overrides or other):
            return own
        return fingerprint.digest_of(own, json.dumps(overrides, sort_keys=True), other)

    def stamps(self) -> list[fingerprint.Stamp]:
        """Of the weights too."""
        paths = files.weight_files(self.folder)
        for folder in filter(None, (self.folder, self.tokenizer_folder)):
            paths += [folder / n for n in files.text_names(files.names_in(folder), self._trust)]
        return fingerprint.stamps(paths)

    def as_overridden(self) -> AbstractContextManager[Path]:
        """The model's folder, for whoever reads config.json itself."""
        return files.as_utf8(self.folder, self.settings.hf_overrides)

    def config(self) -> "PreTrainedConfig":
        return read_config(self.folder, self._trust, self.settings.hf_overrides)

    def tokenizer(self, config: "PreTrainedConfig") -> "PreTrainedTokenizerBase | None":
        if self.settings.tokenizer is None or self.tokenizer_folder is None:
            return load_tokenizer(self.settings.model, self.folder, config, self._trust)
        name, folder = hub.split_revision(self.settings.tokenizer)[0], self.tokenizer_folder
        tokenizer = load_tokenizer(name, folder, self._config_beside(folder), self._trust)
        rows = getattr(config.get_text_config(decoder=True), "vocab_size", None)
        if tokenizer is not None and rows:
            ordinary = {*tokenizer.get_vocab().values()} - {*tokenizer.added_tokens_decoder}
            if (size := max(ordinary, default=0) + 1) > rows:
                raise SetupError(
                    f"the tokenizer {name!r} has {size} tokens, and the model has only {rows}"
                )
        return tokenizer

    def _config_beside(self, folder: Path) -> "PreTrainedConfig":
        """transformers picks a tokenizer's class by it, and the served model's could mislead."""
        from transformers import PreTrainedConfig

        if (folder / files.CONFIG).is_file():
            with suppress(SetupError):  # that model is not served, so it need not be readable
                return read_config(folder, self._trust)
        return PreTrainedConfig()
