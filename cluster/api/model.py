"""What a gateway knows of the model: names, vocabulary, chat template and default options."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.cluster.api.chat import ChatTemplate
from shoal.cluster.api.defaults import check_names, merged_defaults, read_generation_defaults
from shoal.cluster.api.settings import ApiSettings
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.errors import NotFound, SetupError
from shoal.engine.options import Options
from shoal.engine.settings import EngineSettings
from shoal.worker import hub

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


@dataclass(frozen=True)
class ServedModel:
    source: str  # the Hub name or the folder
    names: list[str]
    vocabulary: Vocabulary
    template: ChatTemplate
    defaults: Options  # `generation_defaults` over the checkpoint's
    is_encoder_decoder: bool

    @property
    def name(self) -> str:
        return self.names[0]

    def resolve(self, requested: str | None) -> str:
        """The name to answer under."""
        if requested and requested not in self.names:
            served = ", ".join(map(repr, self.names))
            raise NotFound(f"model: {requested[:128]!r} is not served here, only {served}")
        return requested or self.name

    @classmethod
    def load(cls, config: ApiSettings, *, without_torch: bool = False) -> "ServedModel":
        """Blocks while it reads, or fetches, all but the weights. `config` holds engine keys too.

        After `without_torch`, transformers can build no model in this process.
        """
        if not isinstance(config, EngineSettings):
            raise TypeError("the config must name a model")
        remote_code = config.trust_remote_code
        folder = hub.fetch(config.model, config.revision, weights=False, remote_code=remote_code)
        # A checkpoint's own code may need torch.
        with _torch_hidden() if without_torch and not remote_code else nullcontext():
            model_config, tokenizer = _read_checkpoint(folder, remote_code)
        size = getattr(model_config.get_text_config(decoder=True), "vocab_size", None)
        vocabulary = Vocabulary(tokenizer, size or len(tokenizer or ()))
        override = read_chat_template(config.chat_template)
        served = read_generation_defaults(config.generation_defaults)
        defaults = merged_defaults(served, folder, model_config, vocabulary)
        check_names(defaults, config)
        return cls(
            source=config.model,
            names=config.served_model_name or [config.model],
            vocabulary=vocabulary,
            template=ChatTemplate(vocabulary, override, config.tool_format),
            defaults=defaults,
            is_encoder_decoder=bool(model_config.is_encoder_decoder),
        )


def read_chat_template(source: str | None) -> str | None:
    if source is None or "{{" in source or "{%" in source:
        return source
    try:
        return Path(source).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SetupError(f"chat_template: cannot read {source!r}: {cause}") from None


def _read_checkpoint(
    folder: Path, remote_code: bool
) -> tuple["PreTrainedConfig", "PreTrainedTokenizerBase | None"]:
    from transformers import AutoConfig, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)
        if not hub.has_tokenizer(folder):
            return config, None
        return config, AutoTokenizer.from_pretrained(folder, trust_remote_code=remote_code)
    except Exception as error:  # transformers and tokenizers raise many kinds, some bare
        cause = " ".join(str(error).split())[:300]
        raise SetupError(f"cannot read the model's config or tokenizer: {cause}") from None


@contextmanager
def _torch_hidden() -> Iterator[None]:
    """transformers imports torch if it finds it: seconds, and hundreds of MB, that a tokenizer
    does not need. It has no switch for that, but it looks only once."""
    if "torch" in sys.modules or "transformers" in sys.modules:
        yield
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
