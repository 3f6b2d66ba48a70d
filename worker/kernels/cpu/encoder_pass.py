"""A whole encoder in one call of the C library. It gives the bits that its operations do."""

import torch
from torch import Tensor

from shoal.worker.kernels.cpu.arguments import Arguments, Fields
from shoal.worker.kernels.cpu.library import Routines, check, pointer
from shoal.worker.kernels.cpu.packing import PackedLinear
from shoal.worker.kernels.encoder_pass import Encoder, EncoderLayer
from shoal.worker.kernels.encoding import LayerNorm, WholeAttention
from shoal.worker.kernels.operands import Batch, Linear


def norm_fields(held: Arguments, norm: LayerNorm) -> Fields:
    weight, bias = (held.array(each, torch.float32) for each in (norm.weight, norm.bias))
    return {"weight": weight, "bias": bias, "eps": norm.eps}


def attention_fields(held: Arguments, attention: WholeAttention) -> Fields:
    paged = held.attention(attention.rotation, attention.cache, attention.spec)
    sizes = {"head_dim": attention.spec.head_dim, "radius": attention.radius or 0}
    return {"spec": paged["spec"], "rotation": paged["rotation"]} | sizes


def is_native(encoder: Encoder) -> bool:
    """Whether the library has its activation, and the format of every weight."""
    linears = (each for layer in encoder.layers for each in _linears(layer).values())
    return encoder.activation == "gelu" and all(isinstance(x, PackedLinear) for x in linears)


class NativeEncoder:
    """An `EncoderPass` for a lone rank."""

    def __init__(self, routines: Routines, threads: int, encoder: Encoder) -> None:
        self._routines, self._threads, self._encoder = routines, threads, encoder
        self._held = held = Arguments()
        layers = held.new("EncoderLayer[]", [_fields(held, layer) for layer in encoder.layers])
        fields = (layers, len(layers), encoder.norms_residual, encoder.first_only)
        self._native = held.new("Encoder *", fields)

    def __call__(self, x: Tensor, texts: Batch) -> Tensor:
        x, starts = x.float().contiguous(), texts.query_starts.int().contiguous()
        if x.shape[1] != self._encoder.layers[0].qkv.in_features:
            raise ValueError(f"the encoder cannot take an input of {list(x.shape)}")
        out = x.new_empty(len(starts) - 1 if self._encoder.first_only else len(x), x.shape[1])
        work = (pointer(starts), len(starts) - 1, pointer(x), len(x), pointer(out))
        check(self._routines.encode(self._threads, self._native, *work))
        return out


def _linears(layer: EncoderLayer) -> dict[str, Linear]:
    merges = {"output": layer.output.linear, "down": layer.down.linear}
    gated = {"factors": layer.factors} if layer.factors else {}
    return {"qkv": layer.qkv, "up": layer.up} | merges | gated


def _fields(held: Arguments, layer: EncoderLayer) -> Fields:
    linears = _linears(layer).items()
    return {name: each.native[0] for name, each in linears if isinstance(each, PackedLinear)} | {
        "attention": attention_fields(held, layer.attention),
        "attention_norm": norm_fields(held, layer.attention_norm),
        "mlp_norm": norm_fields(held, layer.mlp_norm),
    }
