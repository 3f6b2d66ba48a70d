"""Reads a server's default options. A fault here would refuse every request, so it is fatal."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.errors import InvalidRequest, SetupError
from shoal.engine.options.defaults import Defaults, without_stale_limits
from shoal.engine.options.foreign import REFUSED, saved_defaults
from shoal.engine.options.model import Options, having, with_stop_merged
from shoal.engine.options.traits import WireName
from shoal.engine.options.validation import check_ids
from shoal.engine.settings import EngineSettings, registered
from shoal.worker.loading.files import CONFIG, GENERATION_CONFIG, read_json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SERVED = "generation_defaults"
_CHECKPOINTS = "the checkpoint's generation config (see generation_defaults)"


def read_generation_defaults(source: Mapping[str, Any] | str) -> dict[str, Any]:
    """The checked options of a mapping, a saved `GenerationConfig`, or the folder of one."""
    if isinstance(source, str):
        path = Path(source).expanduser()
        source = without_stale_limits(
            read_json(path / GENERATION_CONFIG if path.is_dir() else path)
        )
    values = with_stop_merged(saved_defaults(source))
    for name, wire in having(WireName):
        if wire.name in values:
            values[name] = values.pop(wire.name)
    with _blamed_on(_SERVED):
        Options.parse(values)
    return values


def load_defaults(
    served: Mapping[str, Any], folder: Path, config: "PreTrainedConfig", vocabulary: Vocabulary
) -> Defaults:
    with _blamed_on(_SERVED):
        own = Options.parse(served).with_implied_sampling()
        check_ids(own, vocabulary.size)
    # Checkpoints also keep notes of their own there.
    saved = {
        name: value
        for name, value in _saved_options(folder, config).items()
        if (name in Options.model_fields or name in REFUSED)
        and (served.get(name) is None or name == "eos_token_id")
    }
    with _blamed_on(_CHECKPOINTS):
        tokenizer = vocabulary.tokenizer if vocabulary.has_tokenizer else None
        defaults = Defaults.of(own, saved, tokenizer, vocabulary.size)
        check_ids(defaults.saved, vocabulary.size)
    return defaults


def check_names(defaults: Options, settings: EngineSettings) -> None:
    """Whatever the defaults name must be registered."""
    with _blamed_on(_SERVED):
        if defaults.assistant_early_exit:
            raise InvalidRequest("assistant_early_exit is for Python; use assistant_model")
        if defaults.assistant_model not in (None, *settings.assistant_models):
            raise InvalidRequest(f"{defaults.assistant_model!r} is not in assistant_models")
        for key in ("logits_processors", "stopping_criteria"):
            for call in getattr(defaults, key) or ():
                if call.name not in registered(key, getattr(settings, key)):
                    raise InvalidRequest(f"{call.name!r} is not registered in {key}")


def _saved_options(folder: Path, config: "PreTrainedConfig") -> dict[str, Any]:
    """As `from_pretrained` finds them."""
    if (folder / GENERATION_CONFIG).is_file():
        return read_json(folder / GENERATION_CONFIG)
    saved, text_config = read_json(folder / CONFIG), config.get_text_config(decoder=True)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"):
        saved.setdefault(name, getattr(text_config, name, None))
    return saved


@contextmanager
def _blamed_on(origin: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise SetupError(f"{origin}: {error}") from None
