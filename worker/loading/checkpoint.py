"""A model's config, tokenizer and weights, wherever they come from."""

import copy
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import GenerationConfig, PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.prompt_forms import CONTINUED, form_of
from shoal.engine.settings import EngineSettings
from shoal.worker.loading import files, fingerprint
from shoal.worker.loading.config import explained, read_config
from shoal.worker.loading.hub import fetch
from shoal.worker.loading.tokenizer import load_tokenizer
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
        self.trust_remote_code = False
        self.digests = ("", "")  # of the text files and of the weights
        self.is_cut_short = False  # whether it leaves out its last layers on purpose
        self._stamps: object = None

    @classmethod
    def open(cls, settings: EngineSettings) -> "Checkpoint":
        trust = settings.trust_remote_code
        folder = fetch(
            settings.model, settings.revision, remote_code=trust, vet=partial(vet, settings)
        )
        stamps, paths = fingerprint.stamps(folder, trust), files.weight_files(folder)
        checkpoint = cls(read_config(folder, trust), FileWeights(paths))
        checkpoint.name, checkpoint.folder = settings.model, folder
        checkpoint.trust_remote_code, checkpoint._stamps = trust, stamps
        checkpoint.digests = (
            fingerprint.text_digest(folder, trust),
            fingerprint.weights_digest(paths),
        )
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

    def with_layers(self, count: int) -> "Checkpoint":
        """The same model, leaving after its first `count` layers."""
        shorter = copy.copy(self)
        shorter.config, shorter.is_cut_short = copy.deepcopy(self.config), True
        text = shorter.config.get_text_config(decoder=True)
        layers = text.num_hidden_layers
        if self.form is not CONTINUED or not 0 < count <= layers:
            raise SetupError(f"only a decoder can exit early, and after 1 to {layers} layers")
        text.num_hidden_layers = count
        if layer_types := getattr(text, "layer_types", None):
            text.layer_types = layer_types[:count]
        return shorter

    def check_unchanged(self) -> None:
        """Call after a read: the files are opened by name, and may have been replaced meanwhile."""
        folder, trust = self.folder, self.trust_remote_code
        if folder is not None and fingerprint.stamps(folder, trust) != self._stamps:
            raise fingerprint.FilesChanged(
                f"the files of {self.name!r} have changed since they were opened; load it again"
            )

    @cached_property
    def generation_config(self) -> GenerationConfig:
        if self.folder is None:
            return GenerationConfig.from_model_config(self.config)
        with files.as_utf8(self.folder) as folder, explained("the generation config"):
            if (folder / files.GENERATION_CONFIG).is_file():
                return GenerationConfig.from_pretrained(folder)
            # Older checkpoints keep their defaults in config.json; the config object drops them.
            return GenerationConfig.from_model_config(
                self.config.to_dict() | PreTrainedConfig.get_config_dict(folder)[0]
            )

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        if self.folder is None:
            return None
        return load_tokenizer(self.name, self.folder, self.config, self.trust_remote_code)
