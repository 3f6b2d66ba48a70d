"""GLM-4.5 to 4.7: a few dense layers, then experts chosen by DeepSeek's rule, and a shared one."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama, mixtral
from shoal.worker.models.heads.mtp import MtpLayout
from shoal.worker.models.sublayers.attention import AttentionPlan
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan
from shoal.worker.models.sublayers.mixture import MixturePlan, SharedExpert
from shoal.worker.models.sublayers.mlp import activation_named
from shoal.worker.models.sublayers.router import RouterPlan


def describe(config: PreTrainedConfig) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        body = llama.mlp if index < config.first_k_dense_replace else mixture
        return llama.pre_normed(config, index, attention(config, index), body(config, index))

    return llama.decoder(config, layer)


def describe_head(config: PreTrainedConfig) -> MtpLayout:
    index = config.num_hidden_layers
    layer = llama.pre_normed(config, index, attention(config, index), mixture(config, index))
    return MtpLayout.after_last_layer(config, layer)


def attention(config: PreTrainedConfig, index: int) -> AttentionPlan:
    return llama.attention(
        config,
        index,
        rotary=llama.partial_rotary(config),
        bias=config.attention_bias,
        head_norms=llama.qk_norms(config, index) if config.use_qk_norm else None,
    )


def mixture(config: PreTrainedConfig, index: int) -> MixturePlan:
    rule = mixtral.rule(
        config,
        scoring="sigmoid",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group or 1,
        kept_groups=config.topk_group or 1,
    )
    router = RouterPlan(rule, float32=True, choice_bias="gate.e_score_correction_bias")
    return experts(config, index, router)


def experts(config: PreTrainedConfig, index: int, router: RouterPlan) -> MixturePlan:
    return MixturePlan(
        [f"layers.{index}.mlp"],
        router,
        config.moe_intermediate_size,
        activation_named(config.hidden_act),
        shared=SharedExpert(
            "shared_experts", config.moe_intermediate_size * config.n_shared_experts
        ),
    )
