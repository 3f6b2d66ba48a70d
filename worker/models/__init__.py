"""The ways to run a model, and the choice among them."""

import copy

import torch
from transformers import PreTrainedConfig

from shoal.engine.pooling.recipe import recipe_of
from shoal.engine.settings import EngineSettings
from shoal.worker.devices.availability import best_device
from shoal.worker.formats.published import scheme_of
from shoal.worker.formats.published.scheme import Scheme
from shoal.worker.formats.published.weights import QuantizedWeights
from shoal.worker.loading.config import quantization_of
from shoal.worker.loading.weights import Weights
from shoal.worker.models.families import architecture_of
from shoal.worker.models.fused import FusedBlueprint
from shoal.worker.models.interface import Blueprint
from shoal.worker.models.text_decoders import WRAPPERS, TextWeights, text_config_of

# Fine-tunes are often saved with these left on.
_TRAINING_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def decide(settings: EngineSettings, config: PreTrainedConfig) -> EngineSettings:
    """The engine's own settings, with `auto` resolved for this machine and this model."""
    values = {name: getattr(settings, name) for name in EngineSettings.model_fields}
    if settings.device == "auto":
        values["device"] = best_device()
    if settings.dtype == "auto":
        dtype = config.dtype or config.get_text_config(decoder=True).dtype
        if dtype is None and quantization_of(config):  # as gpt-oss is published
            dtype = torch.bfloat16
        stored = str(dtype).removeprefix("torch.")
        # float32 would leave a GPU's tensor cores idle, and float16 overflows in some models.
        otherwise = "bfloat16" if values["device"] == "cuda" else "float32"
        values["dtype"] = stored if stored in ("bfloat16", "float16") else otherwise
    return EngineSettings(**values)


def draw_blueprint(config: PreTrainedConfig, settings: EngineSettings) -> Blueprint:
    """Raises `SetupError`, with the reason, for a model that cannot be run correctly."""
    config, scheme = copy.deepcopy(config), _scheme(config, settings)
    for part in (config, config.get_text_config(decoder=True)):
        part.return_dict = True
        vars(part).pop("quantization_config", None)  # transformers is to build plain modules
        for name in _TRAINING_OUTPUTS:
            if getattr(part, name, False):
                setattr(part, name, False)
    own_code, recipe = _has_own_code(config, settings), recipe_of(config)
    if _wraps_text_model(config, settings):
        config = text_config_of(config)
    if recipe:
        from shoal.worker.pooling import pooling_blueprint  # it is built on this package

        return pooling_blueprint(config, recipe, settings, scheme)
    if not own_code and (architecture := architecture_of(config)):
        return FusedBlueprint(architecture, settings, scheme)
    # The others import transformers' modeling code, which takes seconds.
    if config.is_encoder_decoder:
        from shoal.worker.models.encoder_decoder import encoder_decoder_blueprint

        return encoder_decoder_blueprint(config, settings, scheme, own_code)
    from shoal.worker.models.stock.blueprint import StockBlueprint

    return StockBlueprint(config, settings, scheme)


def as_blueprint_reads(
    weights: Weights, config: PreTrainedConfig, settings: EngineSettings
) -> Weights:
    if scheme := _scheme(config, settings):
        weights = QuantizedWeights(weights, scheme)
    return TextWeights(weights) if _wraps_text_model(config, settings) else weights


def _scheme(config: PreTrainedConfig, settings: EngineSettings) -> Scheme | None:
    return scheme_of(config, getattr(torch, settings.dtype))


def _wraps_text_model(config: PreTrainedConfig, settings: EngineSettings) -> bool:
    return config.model_type in WRAPPERS and not _has_own_code(config, settings)


def _has_own_code(config: PreTrainedConfig, settings: EngineSettings) -> bool:
    """Whether transformers would run the checkpoint's code, whatever family the config names."""
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    named = settings.trust_remote_code and auto in (getattr(config, "auto_map", None) or ())
    return named or not type(config).__module__.startswith("transformers.")
