"""ModernBERT: rotary positions, windows on most layers, a gated MLP, and norms before each part."""

from transformers import PreTrainedConfig

from shoal.engine.pooling.recipe import DenseStage, LayerNormStage
from shoal.worker.models.rotary import Rotary
from shoal.worker.pooling.encoders.plan import EncoderLayerPlan, EncoderPlan, activation_named


def describe(config: PreTrainedConfig) -> EncoderPlan:
    hidden, count = config.hidden_size, config.num_hidden_layers

    def layer(index: int) -> EncoderLayerPlan:
        name, kind = f"layers.{index}", config.layer_types[index]
        return EncoderLayerPlan(
            [f"{name}.attn.Wqkv"],
            f"{name}.attn.Wo",
            f"{name}.mlp_norm",
            f"{name}.mlp.Wi",
            f"{name}.mlp.Wo",
            f"layers.{index + 1}.attn_norm" if index + 1 < count else "final_norm",
            Rotary(hidden // config.num_attention_heads, kind),
            config.local_attention // 2 if kind == "sliding_attention" else None,
        )

    then = activation_named(config.classifier_activation)
    classifier = (
        DenseStage("head.dense", hidden, hidden, config.classifier_bias, then),
        LayerNormStage("head.norm", hidden, config.norm_eps, config.norm_bias),
        DenseStage("classifier", hidden, 1),
    )
    return EncoderPlan(
        config,
        "model.",
        [layer(index) for index in range(count)],
        config.intermediate_size,
        activation_named(config.hidden_activation),
        config.norm_eps,
        classifier,
        config.classifier_pooling,
        words="embeddings.tok_embeddings",
        positions=None,
        first_norm="embeddings.norm",
        norms_residual=False,
        is_gated=True,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        norm_bias=config.norm_bias,
    )
