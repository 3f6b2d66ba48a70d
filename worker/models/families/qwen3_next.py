"""Qwen3-Next: Qwen3.5 with experts, whose delta net is stored in another order."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama, qwen3_5_moe_text, qwen3_5_text, qwen3_moe
from shoal.worker.models.heads.mtp import MtpLayout
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan


def describe(config: PreTrainedConfig) -> Architecture:
    return qwen3_5_text.describe(config, feed_forward, interleaved=True)


def describe_head(config: PreTrainedConfig) -> MtpLayout:
    return qwen3_5_text.describe_head(config, feed_forward)


def feed_forward(config: PreTrainedConfig, index: int) -> BodyPlan:
    if qwen3_moe.is_dense(config, index):
        return llama.mlp(config, index)
    return qwen3_5_moe_text.mixture(config, index, normalize=config.norm_topk_prob)
