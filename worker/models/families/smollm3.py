"""SmolLM3: Llama in which some layers rotate nothing, and some may have a window."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan


def describe(config: PreTrainedConfig) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        rotates = config.no_rope_layers[index]  # whatever its name says
        window = llama.window_by_type(config, index)
        return llama.layer(config, index, window=window, **{} if rotates else {"rotary": None})

    return llama.decoder(config, layer)
