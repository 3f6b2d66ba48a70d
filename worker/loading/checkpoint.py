"""A model's config, tokenizer and weights, wherever they come from."""

import copy
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import GenerationConfig, PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.prompt_forms import CONTINUED, form_of
from shoal.engine.settings import EngineSettings
from shoal.worker.loading import files, fingerprint
from shoal.worker.loading.config import explained
from shoal.worker.loading.text_files import TextFiles, fetch_model, fetch_other
from shoal.worker.loading.twin import Twin
from shoal.worker.loading.vetting import vet
from shoal.worker.loading.weights import FileWeights, LoadedWeights, Weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Checkpoint:
    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        self.config = config
        self.weights = weights
        self.form = form_of(config)
        self.name: str = config.name_or_path or ""
        self.folder: Path | None = None
        self.origin: Path | None = None  # its folder before it was given other weights
        self.new_weights: str | None = None  # the folder or Hub name that those came from
        self.trust_remote_code = False
        self.digests = ("", "")  # of the text files and of the weights
        self.is_cut_short = False  # whether it leaves out its last layers on purpose
        self._text: TextFiles | None = None
        self._stamps: object = None
        self._twin: Twin | None = None

    @classmethod
    def open(cls, settings: EngineSettings) -> "Checkpoint":
        text = TextFiles(settings, fetch_model(settings, vet=partial(vet, settings)))
        stamps, paths = text.stamps(), files.weight_files(text.folder)
        checkpoint = cls(text.config(), FileWeights(paths))
        checkpoint.name = settings.model
        checkpoint.folder = checkpoint.origin = text.folder
        checkpoint.trust_remote_code = settings.trust_remote_code
        checkpoint._text, checkpoint._stamps = text, stamps
        checkpoint.digests = (text.digest(), fingerprint.weights_digest(paths))
        return checkpoint

    @classmethod
    def from_model(cls, model: "PreTrainedModel") -> "Checkpoint":
        """The weights of a model in this process, for one rank."""
        config = copy.deepcopy(model.config)
        config.dtype = model.dtype
        checkpoint = cls(config, LoadedWeights(model.state_dict()))
        if getattr(model, "generation_config", None) is not None:
            checkpoint.generation_config = copy.deepcopy(model.generation_config)
        return checkpoint

    def with_weights_of(self, source: str) -> "Checkpoint":
        """The same config and tokenizer, with the weights of a folder or HUB_NAME[@REVISION]."""
        assert self._text is not None
        folder = fetch_other(self._text.settings, source, tokenizer=False)
        twin = self.twin(folder)
        twin.link_weights(folder)
        return self.in_twin(twin, source)

    def with_copy_of(self, folder: Path, *, is_same: bool = False) -> "Checkpoint":
        """As `with_weights_of`, for weights that may not stay there. `is_same`: as its own."""
        twin = self.twin(folder)
        twin.copy_weights(folder)
        return self.in_twin(twin, digest=self.digests[1] if is_same else None)

    def twin(self, otherwise: Path | None = None) -> Twin:
        """A folder with its other files, or if they are gone with `otherwise`'s, and no weights."""
        for folder in (self.folder, otherwise):
            if folder and (folder / files.CONFIG).is_file():
                return Twin(folder, self.trust_remote_code)
        raise fingerprint.FilesChanged(f"the files of {self.name!r} are gone; give a folder")

    def in_twin(
        self, twin: Twin, source: str | None = None, digest: str | None = None
    ) -> "Checkpoint":
        assert self._text is not None
        other, paths = copy.copy(self), files.weight_files(twin.path)
        other._twin, other._text = twin, copy.copy(self._text)
        other.folder = other._text.folder = twin.path
        other.new_weights, other._stamps = source or str(twin.path), other._text.stamps()
        other.weights = FileWeights(paths)
        # A step of training may change a few rows, which a sample of the files would miss.
        other.digests = (self.digests[0], digest or fingerprint.weights_digest(paths, whole=True))
        return other

    def remove_copies(self) -> None:
        if self._twin is not None:
            self._twin.remove()

    def with_layers(self, count: int) -> "Checkpoint":
        """The same model, leaving after its first `count` layers."""
        shorter = copy.copy(self)
        shorter.config, shorter.is_cut_short = copy.deepcopy(self.config), True
        text = shorter.config.get_text_config(decoder=True)
        layers = text.num_hidden_layers
        if self.form is not CONTINUED or not 0 < count <= layers:
            raise SetupError(f"only a decoder can exit early, and after 1 to {layers} layers")
        text.num_hidden_layers = count
        if shared := getattr(text, "num_kv_shared_layers", 0):  # they are the last ones
            text.num_kv_shared_layers = max(shared - (layers - count), 0)
        if layer_types := getattr(text, "layer_types", None):
            text.layer_types = layer_types[:count]
        return shorter

    def check_unchanged(self) -> None:
        """Call after a read: the files are opened by name, and may have been replaced meanwhile."""
        if self._text is not None and self._text.stamps() != self._stamps:
            raise fingerprint.FilesChanged(
                f"the files of {self.name!r} have changed since they were opened; load it again"
            )

    def as_overridden(self) -> AbstractContextManager[Path]:
        """A folder from which transformers loads this model."""
        assert self._text is not None
        return self._text.as_overridden()

    @cached_property
    def generation_config(self) -> GenerationConfig:
        if self._text is None:
            return GenerationConfig.from_model_config(self.config)
        with self.as_overridden() as folder, explained("the generation config"):
            if (folder / files.GENERATION_CONFIG).is_file():
                return GenerationConfig.from_pretrained(folder)
            # Older checkpoints keep their defaults in config.json; the config object drops them.
            return GenerationConfig.from_model_config(
                self.config.to_dict() | PreTrainedConfig.get_config_dict(folder)[0]
            )

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return None if self._text is None else self._text.tokenizer(self.config)
