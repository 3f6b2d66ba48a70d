"""BERT, and the families that differ from it in their names, positions and classifiers."""

from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.pooling.recipe import DenseStage, Nonlinearity
from shoal.worker.pooling.encoders.plan import EncoderLayerPlan, EncoderPlan, activation_named

_MPNET_PADDING_ID = 1  # whatever its config says
_BERT_MLP = "intermediate.dense output.dense output.LayerNorm"


def describe(config: PreTrainedConfig) -> EncoderPlan:
    kind = getattr(config, "position_embedding_type", None) or "absolute"
    if kind != "absolute":
        raise SetupError(f"an encoder with position_embedding_type {kind!r:.60} is not supported")
    if config.is_decoder:
        raise SetupError(f"a {config.model_type} model with is_decoder cannot embed or rerank")
    names = (
        "attention.self.query attention.self.key attention.self.value attention.output.dense "
        f"attention.output.LayerNorm {_BERT_MLP}"
    )
    return EncoderPlan(
        config,
        "bert.",
        _layers(config, "encoder.layer", names),
        config.intermediate_size,
        activation_named(config.hidden_act),
        config.layer_norm_eps,
        _classifier(config, "bert.pooler.dense", "tanh", "classifier"),
        token_types="embeddings.token_type_embeddings",
    )


def describe_roberta(config: PreTrainedConfig) -> EncoderPlan:
    head = _classifier(config, "classifier.dense", "tanh", "classifier.out_proj")
    plan = describe(config)
    return replace(plan, prefix="roberta.", classifier=head, padding_id=config.pad_token_id)


def describe_mpnet(config: PreTrainedConfig) -> EncoderPlan:
    names = " ".join([*(f"attention.attn.{part}" for part in "qkvo"), "attention.LayerNorm"])
    return EncoderPlan(
        config,
        "mpnet.",
        _layers(config, "encoder.layer", f"{names} {_BERT_MLP}"),
        config.intermediate_size,
        activation_named(config.hidden_act),
        config.layer_norm_eps,
        _classifier(config, "classifier.dense", "tanh", "classifier.out_proj"),
        padding_id=_MPNET_PADDING_ID,
        distance_buckets="encoder.relative_attention_bias",
    )


def describe_distilbert(config: PreTrainedConfig) -> EncoderPlan:
    names = " ".join(f"attention.{part}_lin" for part in ("q", "k", "v", "out"))
    names += " sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm"
    return EncoderPlan(
        config,
        "distilbert.",
        _layers(config, "transformer.layer", names),
        config.hidden_dim,
        activation_named(config.activation),
        1e-12,
        _classifier(config, "pre_classifier", "relu", "classifier"),
    )


def _layers(config: PreTrainedConfig, stack: str, names: str) -> list[EncoderLayerPlan]:
    """`names` are in the order of the plan's fields."""
    layers = []
    for index in range(config.num_hidden_layers):
        *qkv, output, norm, up, down, last_norm = (f"{stack}.{index}.{n}" for n in names.split())
        layers.append(EncoderLayerPlan(qkv, output, norm, up, down, last_norm))
    return layers


def _classifier(
    config: PreTrainedConfig, first: str, then: Nonlinearity, last: str
) -> Sequence[DenseStage]:
    hidden = config.hidden_size
    return DenseStage(first, hidden, hidden, then=then), DenseStage(last, hidden, 1)
