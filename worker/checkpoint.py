"""A model's config, tokenizer and weights, wherever they come from."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.hub import fetch, has_tokenizer, weight_files
from shoal.worker.weights import FileWeights, LoadedWeights, RandomWeights, Weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Checkpoint:
    def __init__(
        self,
        config: PreTrainedConfig,
        weights: Weights,
        folder: Path | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.config = config
        self.weights = weights
        self.folder = folder
        self.trust_remote_code = trust_remote_code

    @classmethod
    def open(cls, settings: EngineSettings) -> "Checkpoint":
        trust = settings.trust_remote_code
        folder = fetch(settings.model, settings.revision, remote_code=trust)
        return cls(read_config(folder, trust), FileWeights(weight_files(folder)), folder, trust)

    @classmethod
    def from_model(cls, model: "PreTrainedModel") -> "Checkpoint":
        """The weights of a model in this process, for one rank."""
        config = copy.deepcopy(model.config)
        config.dtype = model.dtype
        checkpoint = cls(config, LoadedWeights(model.state_dict()))
        if getattr(model, "generation_config", None) is not None:
            checkpoint.generation_config = copy.deepcopy(model.generation_config)
        return checkpoint

    @classmethod
    def random(cls, config: PreTrainedConfig) -> "Checkpoint":
        return cls(config, RandomWeights())

    def with_layers(self, count: int) -> "Checkpoint":
        """The same model, leaving after its first `count` layers."""
        shorter = copy.copy(self)
        shorter.config = copy.deepcopy(self.config)
        text = shorter.config.get_text_config(decoder=True)
        layers = text.num_hidden_layers
        if self.config.is_encoder_decoder or not 0 < count <= layers:
            raise SetupError(f"only a decoder can exit early, and after 1 to {layers} layers")
        text.num_hidden_layers = count
        if layer_types := getattr(text, "layer_types", None):
            text.layer_types = layer_types[:count]
        return shorter

    @cached_property
    def generation_config(self) -> GenerationConfig:
        if self.folder is None:
            return GenerationConfig.from_model_config(self.config)
        with _explained("the generation config"):
            if (self.folder / "generation_config.json").is_file():
                return GenerationConfig.from_pretrained(self.folder)
            # Older checkpoints keep their defaults in config.json; the config object drops them.
            return GenerationConfig.from_model_config(
                self.config.to_dict() | PreTrainedConfig.get_config_dict(self.folder)[0]
            )

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        folder = self.folder
        if folder is None or not has_tokenizer(folder):
            return None
        from transformers import AutoTokenizer  # slow to import, and followers never need it

        with _explained("the tokenizer"):
            tokenizer: Any = AutoTokenizer.from_pretrained(
                folder, config=self.config, trust_remote_code=self.trust_remote_code
            )
        return tokenizer  # type: ignore[no-any-return]


def read_config(folder: Path, trust_remote_code: bool) -> PreTrainedConfig:
    with _explained("config.json"):
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
    return config


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """transformers reports a bad file with any of a dozen exceptions, in several paragraphs."""
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise SetupError(
                "this model needs code that ships with it; if you trust that code, pass "
                "--trust-remote-code"
            ) from None
        cause = " ".join(str(error).split("\n\n")[0].split())[:400]
        raise SetupError(f"cannot read {what}: {cause}") from error
