"""T5 and BART on the kernels. Their stock modules cannot be packed: they count positions."""

from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.formats.published.scheme import Scheme
from shoal.worker.models.encoder_decoder.bart import BartBlueprint
from shoal.worker.models.encoder_decoder.t5 import T5Blueprint
from shoal.worker.models.interface import Blueprint

FAMILIES: dict[str, type[T5Blueprint | BartBlueprint]] = {
    "t5": T5Blueprint,
    "mt5": T5Blueprint,
    "bart": BartBlueprint,
    "mbart": BartBlueprint,
}


def encoder_decoder_blueprint(
    config: PreTrainedConfig, settings: EngineSettings, scheme: Scheme | None, own_code: bool
) -> Blueprint:
    if own_code:
        raise SetupError(
            f"cannot run this {config.model_type} model: an encoder-decoder's own code cannot be "
            "paged, and --trust-remote-code asks for it"
        )
    if config.model_type not in FAMILIES:
        raise SetupError(
            f"cannot run this {config.model_type} model: of encoder-decoders, only "
            f"{', '.join(FAMILIES)} have a paged implementation"
        )
    if not getattr(config, "is_causal", True):
        raise SetupError(f"cannot run this {config.model_type} model: its decoder is not causal")
    return FAMILIES[config.model_type](config, settings, scheme)
