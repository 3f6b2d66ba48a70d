"""What a gateway knows of the model: names, vocabulary, chat template and default options."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from shoal.cluster.api.defaults import check_names, load_defaults, read_generation_defaults
from shoal.cluster.api.settings import ApiSettings
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.chat.template import ChatTemplate
from shoal.engine.errors import SetupError
from shoal.engine.options.defaults import Defaults
from shoal.engine.options.model import Options
from shoal.engine.pooling.reader import TextReader
from shoal.engine.pooling.recipe import recipe_of
from shoal.engine.prompt_forms import PromptForm, form_of
from shoal.engine.settings import EngineSettings
from shoal.engine.text.files import read_text
from shoal.worker.loading.fingerprint import FilesChanged, digest_of
from shoal.worker.loading.text_files import TextFiles, fetch_model
from shoal.worker.vision.families import image_markup


@dataclass(frozen=True)
class ServedModel:
    source: str  # the Hub name or the folder
    text_digest: str  # the first part of its fingerprint
    overrides_digest: str  # of the files that settings put in place of the checkpoint's
    names: list[str]
    vocabulary: Vocabulary
    template: ChatTemplate
    defaults: Defaults
    form: PromptForm
    text_reader: TextReader | None = None  # of a model that embeds or reranks
    longest_text: int | None = None  # that it takes, for while no replica has said

    @property
    def name(self) -> str:
        return self.names[0]

    @classmethod
    def load(cls, config: ApiSettings, *, without_torch: bool = False) -> "ServedModel":
        """Blocks while it reads, or fetches, all but the weights. `config` holds engine keys too.

        After `without_torch`, transformers can build no model in this process.
        """
        if not isinstance(config, EngineSettings):
            raise TypeError("the config must name a model")
        remote_code = config.trust_remote_code
        text = TextFiles(config, fetch_model(config, weights=False))
        digest = text.digest()
        # A checkpoint's own code may need torch.
        with _torch_hidden() if without_torch and not remote_code else nullcontext():
            model_config = text.config()
            tokenizer = text.tokenizer(model_config)
        size = getattr(model_config.get_text_config(decoder=True), "vocab_size", None)
        vocabulary = Vocabulary(tokenizer, size or len(tokenizer or ()))
        override = read_chat_template(config.chat_template)
        recipe = recipe_of(model_config)
        reader = TextReader(tokenizer, recipe, vocabulary.size, override) if recipe else None
        served = read_generation_defaults(config.generation_defaults)
        with text.as_overridden() as folder:
            defaults = load_defaults(served, folder, model_config, vocabulary)
        check_names(defaults.fill(Options()), config)
        if text.digest() != digest:
            raise FilesChanged(f"the files of {config.model!r} changed while they were being read")
        return cls(
            source=config.model,
            text_digest=digest,
            overrides_digest=digest_of(override, served),
            names=config.served_model_name or [config.model],
            vocabulary=vocabulary,
            template=ChatTemplate(
                None if recipe else tokenizer,  # it has no replies whose format could be learnt
                defaults.fill(Options()).eos_token_id or [],
                override=override,
                tool_format=config.tool_format,
                reasoning_format=config.reasoning_format,
                variables=config.chat_template_kwargs,
                images=image_markup(model_config, text.folder, config, tokenizer),
            ),
            defaults=defaults,
            form=form_of(model_config),
            text_reader=reader,
            longest_text=recipe.longest_text(config) if recipe else None,
        )


def read_chat_template(source: str | None) -> str | None:
    if source is None or "{{" in source or "{%" in source:
        return source
    try:
        return read_text(Path(source))
    except ValueError as error:
        raise SetupError(f"chat_template: {error}") from None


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
