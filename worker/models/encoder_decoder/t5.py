"""T5, its later versions such as Flan-T5, and mT5."""

from functools import partial

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from shoal.engine.errors import SetupError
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
from shoal.worker.models.relative_bias import bias_by_distance
from shoal.worker.models.slices import Slices
from shoal.worker.models.sublayers.interface import RmsNorm
from shoal.worker.models.vocabulary import VocabularySlice

_DEFAULT_CONTEXT = 2048  # relative positions set no limit of their own


class T5Blueprint(EncoderDecoderBlueprint):
    def __init__(
        self, config: PreTrainedConfig, settings: EngineSettings, scheme: Scheme | None
    ) -> None:
        if settings.dtype == "float16" and settings.device == "cuda":
            raise SetupError("T5's activations overflow float16; use --dtype bfloat16")
        self.config = config
        # Only the first T5 shares its embedding with the output, which it scales to suit.
        self._tied = getattr(config, "scale_decoder_outputs", False)
        super().__init__(
            settings,
            scheme,
            StackShape(config.num_layers, config.num_heads, config.d_kv, config.d_ff),
            StackShape(config.num_decoder_layers, config.num_heads, config.d_kv, config.d_ff),
            hidden=config.d_model,
            vocab_size=config.vocab_size,
            max_len=max(getattr(config, "n_positions", 0), _DEFAULT_CONTEXT),
            extensible=True,
            tables=1 if self._tied else 2,
            mlp_matrices=3 if config.is_gated_act else 2,
        )

    def load(self, weights: Weights, kernels: Kernels, collective: Collective) -> Model:
        slices = Slices(weights, self.format, kernels, self.hidden, self.division(collective.rank))
        vocabulary = VocabularySlice(self.vocab_size, kernels, collective)
        names = ["shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"]
        _, sources, targets, head = slices.tables(names, vocabulary, tied=True)
        encoder = self._read_stack(slices, "encoder", self.encoder, sources)
        decoder = self._read_stack(slices, "decoder", self.decoder, targets)
        return EncoderDecoder(
            encoder, decoder, head, self.layout, self.kv_format, vocabulary, collective
        )

    def _read_stack(self, slices: Slices, name: str, shape: StackShape, table: Linear) -> Stack:
        config, decoding = self.config, shape is self.decoder
        attention = partial(self.read_attention, slices, shape, bias=False, scale=1.0)
        relative_bias = self._read_relative_bias(slices, name, shape)
        ups = ["wi_0", "wi_1"] if config.is_gated_act else ["wi"]
        activation = ACT2FN[config.dense_act_fn.replace("gelu_new", "gelu_pytorch_tanh")]
        activate = partial(_gate, activation) if config.is_gated_act else activation
        sublayers: list[tuple[Function, StackAttention | StackMlp]] = []
        for block in range(shape.layers):
            places = [f"{name}.block.{block}.layer.{index}" for index in range(2 + decoding)]
            names = [f"{places[0]}.SelfAttention.{part}" for part in "qkvo"]
            parts: list[StackAttention | StackMlp] = [
                attention(names, cross=False, relative_bias=relative_bias)
            ]
            if decoding:
                names = [f"{places[1]}.EncDecAttention.{part}" for part in "qkvo"]
                parts.append(attention(names, cross=True))
            names = [f"{places[-1]}.DenseReluDense.{part}" for part in (*ups, "wo")]
            parts.append(self.read_mlp(slices, shape, names, activate, bias=False))
            norms = [self._read_norm(slices, f"{place}.layer_norm") for place in places]
            sublayers += zip(norms, parts, strict=True)
        norm = self._read_norm(slices, f"{name}.final_layer_norm")
        scale = self.hidden**-0.5 if decoding and self._tied else 1.0
        return Stack(table, lambda x, _: x, sublayers, True, lambda x: norm(x) * scale)

    def _read_norm(self, slices: Slices, name: str) -> Function:
        norm = RmsNorm(name, self.config.layer_norm_epsilon).load(slices)
        return lambda x: slices.kernels.add_rms_norm(x, None, norm)

    def _read_relative_bias(self, slices: Slices, name: str, shape: StackShape) -> Tensor:
        buckets = self.config.relative_attention_num_buckets
        reach = self.config.relative_attention_max_distance
        table = slices.weights.read(
            f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
            [buckets, shape.heads],
            None,
            self.own_heads(shape, slices.division.rank),
        )
        return bias_by_distance(slices.keep(table), buckets, reach, both_ways=shape is self.encoder)


def _gate(activation: Function, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return activation(gate) * up
