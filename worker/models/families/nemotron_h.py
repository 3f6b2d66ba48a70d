"""Nemotron-H and Nemotron 3: a layer is just one of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama, mixtral
from shoal.worker.models.sublayers.convolution import Taps
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan, RmsNorm, SublayerPlan
from shoal.worker.models.sublayers.latent_mixture import LatentMixturePlan
from shoal.worker.models.sublayers.mamba import MambaPlan
from shoal.worker.models.sublayers.mixture import MixturePlan, SharedExpert
from shoal.worker.models.sublayers.mlp import MlpPlan, activation_named
from shoal.worker.models.sublayers.router import RouterPlan

_UNGATED = ("up_proj", "down_proj")


def describe(config: PreTrainedConfig) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        body = _BODIES[config.layer_types[index]](config, f"layers.{index}.mixer")
        return [SublayerPlan(RmsNorm(f"layers.{index}.norm", config.layer_norm_epsilon), body)]

    return llama.decoder(
        config,
        layer,
        tuple(_BODIES),
        final_norm=RmsNorm("norm_f", config.layer_norm_epsilon),
        embedding="embeddings",
        layouts=[(prefix, "lm_head") for prefix in ("backbone.", "model.")],
    )


def _attention(config: PreTrainedConfig, name: str) -> BodyPlan:
    return replace(llama.attention(config, 0), name=name, rotary=None)


def _mamba(config: PreTrainedConfig, name: str) -> BodyPlan:
    return MambaPlan(
        name,
        config.mamba_num_heads,
        config.n_groups,
        config.ssm_state_size,
        config.mamba_head_dim,
        Taps(f"{name}.conv1d", config.conv_kernel, config.use_conv_bias, config.mamba_hidden_act),
        RmsNorm(f"{name}.norm", config.layer_norm_epsilon),
        config.use_bias,
        config.time_step_limit,
    )


def _mlp(config: PreTrainedConfig, name: str, width: int | None = None) -> MlpPlan:
    width = width or config.intermediate_size
    return MlpPlan(name, width, config.mlp_hidden_act, ["up_proj"], config.mlp_bias, gated=False)


def _mixture(config: PreTrainedConfig, name: str) -> BodyPlan:
    rule = mixtral.rule(
        config,
        scoring="sigmoid",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        kept_groups=config.topk_group,
    )
    router = RouterPlan(rule, float32=True, choice_bias="gate.e_score_correction_bias")
    activation = activation_named(config.mlp_hidden_act, gated=False)
    experts = MixturePlan([name], router, config.moe_intermediate_size, activation, _UNGATED)
    width = config.moe_shared_expert_intermediate_size
    if config.moe_latent_size:
        shared = _mlp(config, f"{name}.shared_experts", width)
        return LatentMixturePlan(name, config.moe_latent_size, experts, shared)
    return replace(experts, shared=SharedExpert("shared_experts", width, _UNGATED))


_BODIES = {"full_attention": _attention, "linear_attention": _mamba, "mlp": _mlp, "moe": _mixture}
