"""What a family says of an encoder. Names are those of modules, within the encoder's own."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.pooling.recipe import Nonlinearity, PoolingMode, VectorStage
from shoal.worker.models.rotary import Rotary

_ACTIVATIONS: dict[str, Nonlinearity] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


@dataclass(frozen=True, slots=True)
class EncoderLayerPlan:
    """The names of an `EncoderLayer`'s parts."""

    projections: Sequence[str]  # of queries, keys and values, or one that holds all three
    output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str
    rotary: Rotary | None = None
    radius: int | None = None  # of its window


@dataclass(frozen=True, slots=True)
class EncoderPlan:
    config: PreTrainedConfig
    prefix: str  # of the encoder, in a checkpoint that has a head
    layers: Sequence[EncoderLayerPlan]
    mlp_width: int
    activation: str
    eps: float
    classifier: Sequence[VectorStage]  # its head of one label, by whole names
    classifier_mode: PoolingMode = "cls"
    words: str = "embeddings.word_embeddings"
    positions: str | None = "embeddings.position_embeddings"
    # If set, positions count on from this token's id, and the token itself takes none.
    padding_id: int | None = None
    token_types: str | None = None
    first_norm: str = "embeddings.LayerNorm"
    distance_buckets: str | None = None  # MPNet's table of biases for attention
    norms_residual: bool = True  # False if the norms' results are only read, as in ModernBERT
    is_gated: bool = False  # whether `up` has as many outputs again, which multiply the first
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True

    @property
    def max_len(self) -> int:
        unused = 0 if self.padding_id is None else self.padding_id + 1
        return int(self.config.max_position_embeddings) - unused


def activation_named(name: str) -> Nonlinearity:
    if name not in _ACTIVATIONS:
        raise SetupError(f"an encoder with the activation {name!r:.60} is not supported")
    return _ACTIVATIONS[name]
