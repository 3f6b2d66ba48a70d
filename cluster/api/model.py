"""What a gateway knows of the model: names, vocabulary, chat template and default options."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.cluster.api.chat import ChatTemplate
from shoal.cluster.api.settings import ApiSettings
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.errors import InvalidRequest, NotFound, SetupError
from shoal.engine.option_support import REFUSED, saved_defaults
from shoal.engine.options import Options
from shoal.engine.settings import EngineSettings
from shoal.worker import hub

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "*.spm", "*.tiktoken")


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
    def load(
        cls, config: ApiSettings, folder: Path | None = None, *, without_torch: bool = False
    ) -> "ServedModel":
        """Blocks while it reads, or fetches, all but the weights. `config` holds engine keys too.

        After `without_torch`, transformers can build no model in this process.
        """
        if not isinstance(config, EngineSettings):
            raise TypeError("the config must name a model")
        remote_code = config.trust_remote_code
        folder = folder or hub.fetch(
            config.model, config.revision, weights=False, remote_code=remote_code
        )
        # A checkpoint's own code may need torch.
        with _torch_hidden() if without_torch and not remote_code else nullcontext():
            model_config, tokenizer = _read_checkpoint(folder, remote_code)
        size = getattr(model_config.get_text_config(decoder=True), "vocab_size", None)
        vocabulary = Vocabulary(tokenizer, size or len(tokenizer or ()))
        override = read_chat_template(config.chat_template)
        served = read_generation_defaults(config.generation_defaults)
        return cls(
            source=config.model,
            names=config.served_model_name or [config.model],
            vocabulary=vocabulary,
            template=ChatTemplate(vocabulary, override, config.tool_format),
            defaults=_parse_defaults(served, "generation_defaults")
            .with_implied_sampling()
            .over(
                _checkpoint_defaults(folder, model_config, replaced=served),
                Options(eos_token_id=getattr(tokenizer, "eos_token_id", None)),
            ),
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


def read_generation_defaults(source: Mapping[str, Any] | str) -> dict[str, Any]:
    """The checked options of a mapping, a saved `GenerationConfig`, or the folder of one."""
    if isinstance(source, str):
        path = Path(source).expanduser()
        source = _read_json(path / _GENERATION_CONFIG if path.is_dir() else path)
    spelt = {"max_tokens": "max_new_tokens", "stop": "stop_strings"}
    values = {spelt.get(name, name): value for name, value in saved_defaults(source).items()}
    _parse_defaults(values, "generation_defaults")
    return values


def _checkpoint_defaults(
    folder: Path, config: "PreTrainedConfig", replaced: Mapping[str, Any]
) -> Options:
    """As `from_pretrained` finds them. Checkpoints also keep notes of their own there."""
    if (folder / _GENERATION_CONFIG).is_file():
        saved = _read_json(folder / _GENERATION_CONFIG)
    else:
        saved = _read_json(folder / hub.CONFIG)
        text_config = config.get_text_config(decoder=True)
        for name in ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"):
            saved.setdefault(name, getattr(text_config, name, None))
    kept = {
        name: value
        for name, value in saved.items()
        if (name in Options.model_fields or name in REFUSED)
        and replaced.get(name) is None
        and not (name.endswith("_token_id") and value == -1)
    }
    return _parse_defaults(kept, "the checkpoint's generation config (see generation_defaults)")


def _parse_defaults(values: Mapping[str, Any], origin: str) -> Options:
    try:
        return Options.parse(values)
    except InvalidRequest as error:
        raise SetupError(f"{origin}: {error}") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())  # which, like transformers, reads -Infinity
    except OSError as error:
        raise SetupError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{str(path)!r} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise SetupError(f"{str(path)!r} does not hold a JSON object")
    return values


def _read_checkpoint(
    folder: Path, remote_code: bool
) -> tuple["PreTrainedConfig", "PreTrainedTokenizerBase | None"]:
    from transformers import AutoConfig, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)
        if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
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
