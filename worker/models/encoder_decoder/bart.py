"""BART, and mBART, which normalizes before each sublayer instead of after."""

from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.interface import Collective
from shoal.worker.formats.published.scheme import Scheme
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import Linear
from shoal.worker.loading.weights import Weights
from shoal.worker.models.encoder_decoder.stack import (
    EncoderDecoder,
    EncoderDecoderBlueprint,
    Function,
    Stack,
    StackAttention,
    StackMlp,
    StackShape,
)
from shoal.worker.models.interface import Model
from shoal.worker.models.slices import Slices
from shoal.worker.models.vocabulary import VocabularySlice

_POSITION_OFFSET = 2  # the first rows of the table of positions are never used


class BartBlueprint(EncoderDecoderBlueprint):
    def __init__(
        self, config: PreTrainedConfig, settings: EngineSettings, scheme: Scheme | None
    ) -> None:
        self.config = config

        def shape(stack: str) -> StackShape:
            layers, heads, width = (
                getattr(config, f"{stack}_{name}")
                for name in ("layers", "attention_heads", "ffn_dim")
            )
            return StackShape(layers, heads, config.d_model // heads, width)

        super().__init__(
            settings,
            scheme,
            shape("encoder"),
            shape("decoder"),
            hidden=config.d_model,
            vocab_size=config.vocab_size,
            max_len=config.max_position_embeddings,
            tables=1 if config.tie_word_embeddings else 3,
            plain_elements=2 * config.max_position_embeddings * config.d_model,
        )

    def load(self, weights: Weights, kernels: Kernels, collective: Collective) -> Model:
        slices = Slices(weights, self.format, kernels, self.hidden, self.division(collective.rank))
        vocabulary = VocabularySlice(self.vocab_size, kernels, collective)
        base = "model." if "model.encoder.embed_positions.weight" in weights else ""
        tied, bias = self.config.tie_word_embeddings, None
        if "final_logits_bias" in weights:
            shape = [1, self.vocab_size]
            bias = weights.read("final_logits_bias", shape, None, vocabulary.tokens)[0]
        names = [f"{base}{stack}.embed_tokens" for stack in ("encoder", "decoder")]
        names = [f"{base}shared"] * tied + [*names, "lm_head"]
        *_, sources, targets, head = slices.tables(names, vocabulary, tied=tied, head_bias=bias)
        encoder = self._read_stack(slices, f"{base}encoder", self.encoder, sources)
        decoder = self._read_stack(slices, f"{base}decoder", self.decoder, targets)
        return EncoderDecoder(
            encoder, decoder, head, self.layout, self.kv_format, vocabulary, collective
        )

    def _read_stack(self, slices: Slices, name: str, shape: StackShape, table: Linear) -> Stack:
        config, norm_first = self.config, self.config.model_type == "mbart"
        attend = partial(self.read_attention, slices, shape, bias=True, scale=shape.head_dim**-0.5)
        activate = ACT2FN[config.activation_function]
        sublayers: list[tuple[Function, StackAttention | StackMlp]] = []
        for layer in (f"{name}.layers.{index}" for index in range(shape.layers)):
            for kind in ["self_attn", "encoder_attn"] if shape is self.decoder else ["self_attn"]:
                names = [f"{layer}.{kind}.{part}_proj" for part in ("q", "k", "v", "out")]
                norm = self._read_norm(slices, f"{layer}.{kind}_layer_norm")
                sublayers.append((norm, attend(names, cross=kind == "encoder_attn")))
            mlp = self.read_mlp(
                slices, shape, [f"{layer}.fc1", f"{layer}.fc2"], activate, bias=True
            )
            sublayers.append((self._read_norm(slices, f"{layer}.final_layer_norm"), mlp))

        rows = config.max_position_embeddings + _POSITION_OFFSET
        learned = slices.weights.read(f"{name}.embed_positions.weight", [rows, self.hidden])
        learned = slices.keep(learned[_POSITION_OFFSET:])
        first_norm = self._read_norm(slices, f"{name}.layernorm_embedding")
        scale = self.hidden**0.5 if config.scale_embedding else 1.0

        def enter(embeddings: Tensor, positions: Tensor) -> Tensor:
            return first_norm(embeddings * scale + learned[positions])

        leave = self._read_norm(slices, f"{name}.layer_norm") if norm_first else torch.nn.Identity()
        return Stack(table, enter, sublayers, norm_first, leave)

    def _read_norm(self, slices: Slices, name: str) -> Function:
        weight, bias = (
            slices.vector(f"{name}.{part}").to(slices.kernels.activation_dtype)
            for part in ("weight", "bias")
        )
        return lambda x: torch.layer_norm(x, [self.hidden], weight, bias)
