"""MiniMax-M2: Mixtral's experts under a biased sigmoid, and norms across all queries and keys."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama, mixtral
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan
from shoal.worker.models.sublayers.router import RouterPlan


def describe(config: PreTrainedConfig) -> Architecture:
    rule, rotary = mixtral.rule(config, scoring="sigmoid"), llama.partial_rotary(config)
    router = RouterPlan(rule, choice_bias="e_score_correction_bias")

    def layer(index: int) -> list[SublayerPlan]:
        norms = llama.qk_norms(config, index)
        attention = llama.attention(config, index, rotary=rotary, spanning_norms=norms)
        return llama.pre_normed(config, index, attention, mixtral.mixture(config, index, router))

    return llama.decoder(config, layer)
