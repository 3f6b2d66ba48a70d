"""GLM-4.7-Flash: DeepSeek-V3, with a list that says which layers have experts."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import deepseek_v3, glm4_moe, llama
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan

describe_head = deepseek_v3.describe_head


def describe(config: PreTrainedConfig) -> Architecture:
    def feed_forward(index: int) -> BodyPlan:
        body = glm4_moe.mixture if config.mlp_layer_types[index] == "sparse" else llama.mlp
        return body(config, index)

    return deepseek_v3.decoder(config, feed_forward, turns_neighbours=config.rope_interleave)
