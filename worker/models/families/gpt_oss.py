"""gpt-oss: attention with sinks, and experts that have biases and a clamped gate."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama, mixtral
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan
from shoal.worker.models.sublayers.mixture import ClampedGate, MixturePlan, Stacking
from shoal.worker.models.sublayers.router import RouterPlan


def describe(config: PreTrainedConfig) -> Architecture:
    # A softmax of the best logits is the best of a softmax, normalized.
    router = RouterPlan(mixtral.rule(config), "router", bias=True)
    gate = ClampedGate(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))

    def layer(index: int) -> list[SublayerPlan]:
        attention = llama.attention(
            config,
            index,
            window=llama.window_by_type(config, index),
            bias=config.attention_bias,
            output_bias=config.attention_bias,
            sinks=True,
        )
        experts = MixturePlan(
            [f"layers.{index}.mlp"],
            router,
            config.intermediate_size,
            gate,
            stacking=Stacking(transposed=True, interleaved=True),
            bias=True,
        )
        return llama.pre_normed(config, index, attention, experts)

    return llama.decoder(config, layer)
