"""The ways to run a model, and the choice among them."""

import copy

import torch
from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.models.fused import FusedBlueprint
from shoal.worker.models.interface import Blueprint


def decide(settings: EngineSettings, config: PreTrainedConfig) -> EngineSettings:
    """The engine's own settings, with `auto` resolved for this machine and this model."""
    values = {name: getattr(settings, name) for name in EngineSettings.model_fields}
    if settings.device == "auto":
        values["device"] = "cuda" if torch.cuda.is_available() else "cpu"
    if settings.dtype == "auto":
        stored = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
        values["dtype"] = stored if stored in ("bfloat16", "float16") else "float32"
    return EngineSettings(**values)


def draw_blueprint(config: PreTrainedConfig, settings: EngineSettings) -> Blueprint:
    """Raises `SetupError`, with the reason, for a model that cannot be run correctly."""
    config = copy.deepcopy(config)
    if quantization := getattr(config, "quantization_config", None):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise SetupError(
            f"the checkpoint is quantized ({method or 'by an unknown method'}), which Shoal cannot "
            "read; use the original weights, with --quantization int8 if they are too large"
        )
    if FusedBlueprint.covers(config):
        return FusedBlueprint(config, settings)
    # The others import transformers' modeling code, which takes seconds.
    if config.is_encoder_decoder:
        from shoal.worker.models.encoder_decoder import encoder_decoder_blueprint

        return encoder_decoder_blueprint(config, settings)
    from shoal.worker.models.stock.blueprint import StockBlueprint

    return StockBlueprint(config, settings)
