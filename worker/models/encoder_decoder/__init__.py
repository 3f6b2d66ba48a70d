"""T5 and BART on the kernels. Their stock modules cannot be packed: they count positions."""

from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.models.encoder_decoder.bart import BartBlueprint
from shoal.worker.models.encoder_decoder.t5 import T5Blueprint
from shoal.worker.models.interface import Blueprint

FAMILIES: dict[str, type[T5Blueprint | BartBlueprint]] = {
    "t5": T5Blueprint,
    "mt5": T5Blueprint,
    "bart": BartBlueprint,
    "mbart": BartBlueprint,
}


def encoder_decoder_blueprint(config: PreTrainedConfig, settings: EngineSettings) -> Blueprint:
    if config.model_type not in FAMILIES or not type(config).__module__.startswith("transformers."):
        raise SetupError(
            f"cannot run this {config.model_type} model: of encoder-decoders, only "
            f"{', '.join(FAMILIES)} have a paged implementation"
        )
    return FAMILIES[config.model_type](config, settings)
