"""OLMo 2: a norm after each sublayer and none before, and one across all queries and all keys."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan


def describe(config: PreTrainedConfig) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        attention = llama.attention(
            config,
            index,
            bias=config.attention_bias,
            output_bias=config.attention_bias,
            spanning_norms=llama.qk_norms(config, index),
        )
        mlp = llama.mlp(config, index)
        return [
            SublayerPlan(None, attention, llama.norm(config, index, "post_attention_layernorm")),
            SublayerPlan(None, mlp, llama.norm(config, index, "post_feedforward_layernorm")),
        ]

    return llama.decoder(config, layer)
