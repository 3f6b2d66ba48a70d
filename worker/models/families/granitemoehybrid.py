"""Granite 4: Mamba-2 or attention, then a shared MLP, with or without experts beside it."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models.families import granite, llama, mixtral
from shoal.worker.models.sublayers.convolution import Taps
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan, SublayerPlan
from shoal.worker.models.sublayers.mamba import MambaPlan
from shoal.worker.models.sublayers.mixture import MixturePlan, SharedExpert
from shoal.worker.models.sublayers.mlp import MlpPlan, activation_named
from shoal.worker.models.sublayers.router import RouterPlan

_RENAMED = (
    ("moe.input_linear.weight", "moe.experts.gate_up_proj"),
    ("moe.output_linear.weight", "moe.experts.down_proj"),
    ("router.layer.", "router."),
    (".shared_mlp.", ".block_sparse_moe.shared_mlp."),
)
_SHARED = ("input_linear", "output_linear")


def describe(config: PreTrainedConfig) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        is_full = config.layer_types[index] == "full_attention"
        mixer = _attention(config, index) if is_full else _mamba(config, index)
        return llama.pre_normed(config, index, mixer, _feed_forward(config, index))

    return granite.decoder(
        config,
        layer,
        layer_types=("full_attention", "linear_attention"),
        renamed=_RENAMED if config.num_local_experts else (),
    )


def _attention(config: PreTrainedConfig, index: int) -> BodyPlan:
    biases = dict.fromkeys(("bias", "output_bias"), config.attention_bias)
    plan = llama.attention(config, index, scale=config.attention_multiplier, **biases)
    return plan if config.position_embedding_type == "rope" else replace(plan, rotary=None)


def _mamba(config: PreTrainedConfig, index: int) -> BodyPlan:
    name = f"layers.{index}.mamba"
    return MambaPlan(
        name,
        config.mamba_n_heads,
        config.mamba_n_groups,
        config.mamba_d_state,
        config.mamba_d_head,
        Taps(f"{name}.conv1d", config.mamba_d_conv, config.mamba_conv_bias, config.hidden_act),
        llama.norm(config, index, "mamba.norm"),
        config.mamba_proj_bias,
        config.time_step_limit,
    )


def _feed_forward(config: PreTrainedConfig, index: int) -> BodyPlan:
    width, activation = config.shared_intermediate_size, config.hidden_act
    if not config.num_local_experts:
        name = f"layers.{index}.shared_mlp"
        return MlpPlan(name, width, activation, _SHARED[:1], down=_SHARED[1])
    return MixturePlan(
        [f"layers.{index}.block_sparse_moe"],
        RouterPlan(mixtral.rule(config), "router"),
        config.intermediate_size,
        activation_named(activation),
        shared=SharedExpert("shared_mlp", width, _SHARED),
    )
