"""The Llama family, as a few calls to the kernels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from shoal.engine.memory_plan import Context, Footprint
from shoal.engine.plan import CacheGroup, Capacity
from shoal.engine.settings import EngineSettings
from shoal.worker.cache import CacheLayout
from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import (
    Activation,
    AttentionSpec,
    Decoder,
    DecoderLayer,
    Kernels,
)
from shoal.worker.models.interface import Blueprint, Model, Step
from shoal.worker.models.rotary import context_length, rotary_table
from shoal.worker.models.slices import Slices
from shoal.worker.models.vocabulary import Vocabulary
from shoal.worker.sharding import scaled, split_heads, split_width
from shoal.worker.weights import Weights

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class FusedBlueprint(Blueprint):
    name = "fused decoder"
    repeatable = True

    @staticmethod
    def covers(config: PreTrainedConfig) -> bool:
        return (
            config.model_type in FAMILIES
            and config.hidden_act in _ACTIVATIONS
            and not getattr(config, "is_heterogeneous", False)
            and getattr(config, "is_causal", True)
            and set(getattr(config, "layer_types", None) or ()) <= _LAYER_TYPES
        )

    def __init__(self, config: PreTrainedConfig, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.config = config
        self.vocab_size = config.vocab_size
        query_heads = config.num_attention_heads
        self.head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // query_heads
        self.heads = split_heads(query_heads, config.num_key_value_heads, self.size)
        self.columns = split_width(config.intermediate_size, self.size)
        length = context_length(config, settings.max_model_len, self.notes)
        rotary_table(config, self.head_dim, 1)  # it refuses a scaling before any weight is read
        self.windows = [
            window if window and window < length else None for window in self._windows()
        ]
        self.layout = CacheLayout.of([CacheGroup(window) for window in self.windows])
        self.context = Context(self.layout.groups, length)

    def _windows(self) -> list[int | None]:
        config = self.config
        if config.model_type in ("qwen2", "qwen3"):
            sliding = {"sliding_attention": config.sliding_window}
            return [sliding.get(kind) for kind in config.layer_types]
        window = config.sliding_window if config.model_type == "mistral" else None
        return [window] * int(config.num_hidden_layers)

    def kv_width(self, rank: int) -> int:
        return len(self.heads[rank].kv) * self.head_dim

    def footprint(self, rank: int) -> Footprint:
        hidden, layers = self.config.hidden_size, len(self.windows)
        queries, kv = len(self.heads[rank].queries) * self.head_dim, self.kv_width(rank)
        columns, tokens = len(self.columns[rank]), split_width(self.vocab_size, self.size)[rank]
        tables = len(tokens) * (1 if self.config.tie_word_embeddings else 2)
        return self._footprint(
            rank,
            matrices=hidden * (layers * (2 * queries + 2 * kv + 3 * columns) + tables),
            plain_bytes=hidden * (2 * layers + 1) * self.dtype.itemsize,
            activations=4 * hidden + 3 * queries + 2 * kv + 3 * columns,
            per_position=4 * self.head_dim,
        )

    def load(self, weights: Weights, kernels: Kernels, collective: Collective) -> Model:
        return FusedDecoder(self, weights, kernels, collective)


class FusedDecoder(Model):
    capturable = True

    def __init__(
        self, blueprint: FusedBlueprint, weights: Weights, kernels: Kernels, collective: Collective
    ) -> None:
        config = blueprint.config
        self._blueprint, self._kernels, self._collective = blueprint, kernels, collective
        self._heads = blueprint.heads[collective.rank]
        self._vocabulary = Vocabulary(config.vocab_size, kernels, collective)
        slices = Slices(weights, kernels, config.hidden_size, collective.rank)
        base = "model." if "model.norm.weight" in weights else ""
        self._embedding, self._head = slices.tables(
            [f"{base}embed_tokens", "lm_head"], self._vocabulary, tied=config.tie_word_embeddings
        )
        self._final_norm = slices.vector(f"{base}norm.weight")
        self._layers = [
            self._read_layer(slices, f"{base}layers.{index}", window)
            for index, window in enumerate(blueprint.windows)
        ]

    def _read_layer(
        self, slices: Slices, name: str, window: int | None
    ) -> Callable[..., DecoderLayer]:
        """Everything of a layer but its place in the pool."""
        config, dim = self._blueprint.config, self._blueprint.head_dim
        family, attention, mlp = config.model_type, f"{name}.self_attn", f"{name}.mlp"
        queries = (config.num_attention_heads * dim, scaled(self._heads.queries, dim))
        kv = (config.num_key_value_heads * dim, scaled(self._heads.kv, dim))
        columns = (config.intermediate_size, self._blueprint.columns[slices.rank])
        attention_bias = family in ("llama", "qwen3") and config.attention_bias
        mlp_bias = family == "llama" and config.mlp_bias
        normed = family == "qwen3"
        kv_head_of = torch.tensor(self._heads.kv_head_of, dtype=torch.int32)
        return partial(
            DecoderLayer,
            attention_norm=slices.vector(f"{name}.input_layernorm.weight"),
            qkv=slices.outward(
                (f"{attention}.q_proj", *queries),
                (f"{attention}.k_proj", *kv),
                (f"{attention}.v_proj", *kv),
                bias=attention_bias or family == "qwen2",
            ),
            query_norm=slices.vector(f"{attention}.q_norm.weight", dim) if normed else None,
            key_norm=slices.vector(f"{attention}.k_norm.weight", dim) if normed else None,
            output=slices.inward((f"{attention}.o_proj", *queries), bias=attention_bias),
            mlp_norm=slices.vector(f"{name}.post_attention_layernorm.weight"),
            gate_up=slices.gated(
                (f"{mlp}.gate_proj", *columns), (f"{mlp}.up_proj", *columns), bias=mlp_bias
            ),
            down=slices.inward((f"{mlp}.down_proj", *columns), bias=mlp_bias),
            attention=AttentionSpec(kv_head_of.to(self._kernels.device), dim, dim**-0.5, window),
        )

    def attach(self, pool: Tensor, capacity: Capacity) -> None:
        config, layout, dim = (
            self._blueprint.config,
            self._blueprint.layout,
            self._blueprint.head_dim,
        )
        layers = [
            layer(
                cache=layout.view(pool, index, len(self._heads.kv), dim, capacity.block_size),
                group=layout.group_of(index),
            )
            for index, layer in enumerate(self._layers)
        ]
        rotary = rotary_table(config, dim, capacity.max_model_len).to(pool.device)
        activation = _ACTIVATIONS[config.hidden_act]
        decoder = Decoder(layers, self._final_norm, config.rms_norm_eps, activation, rotary)
        self._decode = self._kernels.bind(decoder, self._collective)

    def forward(self, step: Step) -> Tensor | None:
        embeddings = self._vocabulary.embed(step.token_ids, self._embedding)
        states = self._decode(embeddings, step.batches, step.scored_rows)
        return self._vocabulary.logits(states, self._head)
