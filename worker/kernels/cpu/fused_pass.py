"""Hands a whole decoder to the library, which then runs each step in one call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shoal.worker.collectives.shared_memory import SharedMemoryCollective
from shoal.worker.kernels.bodies import Attention, Merge, Mixture, Mlp, SharedBeside
from shoal.worker.kernels.cpu.arguments import Arguments, Fields
from shoal.worker.kernels.cpu.library import CPU, GATES, Routines, check, constants, ffi, pointer
from shoal.worker.kernels.cpu.packing import PackedLinear
from shoal.worker.kernels.fork import Fork
from shoal.worker.kernels.interface import Decoder, Sublayer
from shoal.worker.kernels.latent import LatentAttention
from shoal.worker.kernels.layer_inputs import GatedInput
from shoal.worker.kernels.operands import Batch, ExpertGate, ExpertStack, Linear, Norm, PiecedLinear
from shoal.worker.kernels.recurrent_bodies import Recurrent, ShortConvolution


class NotNative(Exception):
    """The decoder has a body or a weight format that the library does not."""


class FusedPass:
    def __init__(
        self,
        routines: Routines,
        threads: int,
        decoder: Decoder,
        peers: SharedMemoryCollective | None,
    ) -> None:
        self._routines, self._threads, self._peers = routines, threads, peers
        self._held, self._weights = Arguments(), decoder
        sublayers = [_sublayer(self._held, sublayer) for sublayer in decoder.sublayers]
        if not any(
            fields["kind"] in (constants.ATTENTION, constants.LATENT) for fields in sublayers
        ):
            raise NotNative
        fields = {
            "sublayers": self._held.new("Sublayer[]", sublayers),
            "count": len(sublayers),
            "final_norm": self._held.norm(decoder.final_norm),
            "taps": self._held.new("int64_t[]", list(decoder.taps)),
            "tap_count": len(decoder.taps),
            "tapped_rows": 0 if decoder.tapped is None else len(decoder.tapped),
            "tapped": pointer(decoder.tapped),
        }
        self._decoder = ffi.new("Decoder *", fields)

    def __call__(self, embeddings: Tensor, batches: Sequence[Batch], rows: Tensor) -> Tensor:
        held, peers, count = Arguments(), self._peers, rows.numel()
        hidden = embeddings.to(torch.float32).contiguous()
        self._decoder.hidden = hidden.shape[1]
        out = torch.empty(count, hidden.shape[1], dtype=torch.float32, device=CPU)
        status = self._routines.decode(
            self._threads,
            self._decoder,
            peers.native if peers else ffi.NULL,
            [held.batch(batch) for batch in batches],
            len(batches),
            pointer(hidden),
            embeddings.shape[0],
            held.array(rows, torch.int32),
            count,
            pointer(out),
        )
        check(status)
        if peers:
            peers.raise_for(status)
        return (out if self._weights.final_norm else hidden).to(embeddings.dtype)


def _sublayer(held: Arguments, sublayer: Sublayer) -> Fields:
    if isinstance(sublayer.body, Fork):
        return _forked(held, sublayer, sublayer.body)
    if isinstance(sublayer.body, SharedBeside):
        return _shared_beside(held, sublayer, sublayer.body)
    if (describe := _BODIES.get(type(sublayer.body))) is None:
        raise NotNative
    norms = {"before": held.norm(sublayer.before), "after": held.norm(sublayer.after)}
    fields: Fields = (
        norms | {"gain": sublayer.gain, "scale": sublayer.scale} | describe(held, sublayer.body)
    )
    if isinstance(sublayer.body, Mixture):  # its router and its experts each norm the residual
        if sublayer.body.norms and sublayer.before:
            raise NotNative
        inputs = sublayer.body.norms or (sublayer.before, sublayer.before)
        fields["before"], fields["mixture"]["norm"] = map(held.norm, inputs)
    return fields


def _forked(held: Arguments, sublayer: Sublayer, fork: Fork) -> Fields:
    first, second = fork.first, fork.second
    if sublayer.before or not isinstance(first.body, Mlp) or not isinstance(second.body, Mixture):
        raise NotNative
    beside = _sublayer(held, Sublayer(second.before, second.body, second.after))
    fields = {"after_first": held.norm(first.after), "second": held.new("Sublayer *", beside)}
    own = _sublayer(held, replace(sublayer, before=first.before, body=first.body))
    return own | {"fork": fields}


def _shared_beside(held: Arguments, sublayer: Sublayer, body: SharedBeside) -> Fields:
    if not isinstance(body.shared, Mlp) or body.experts.norms:
        raise NotNative
    beside = _sublayer(held, Sublayer(sublayer.before, body.experts))
    gate = _linear(held, body.gate) if body.gate else {}
    own = _sublayer(held, replace(sublayer, body=body.shared))
    return own | {"fork": {"second": held.new("Sublayer *", beside), "gate": gate}}


def _attention(held: Arguments, body: Attention) -> Fields:
    spanning = [
        {
            "norm": held.norm(each.norm),
            "widths": _in_bytes(held, each.widths),
            "whole": sum(each.widths),
            "start": each.own.start,
            "count": len(each.own),
            "column": each.column,
        }
        for each in body.spanning_norms
    ]
    attention = held.attention(body.rotation, body.cache, body.spec) | {
        "spanning_norms": held.new("SpanningNorm[]", spanning),
        "spanning_count": len(spanning),
        "group": body.group,
        "gates": body.gates,
    }
    ends = {"opening": _linear(held, body.qkv), "closing": _merge(held, body.output)}
    return {"kind": constants.ATTENTION, "attention": attention} | ends


def _latent(held: Arguments, body: LatentAttention) -> Fields:
    latent = {
        "into_latent": _stack(held, body.into_latent),
        "out_of_latent": _stack(held, body.out_of_latent),
        "rotation": held.latent_rotation(body.rotation),
        "spec": held.spec(body.spec),
        "cache": held.cache(body.cache),
        "group": body.group,
    }
    if body.query_up:
        latent |= {
            "query_norm": held.norm(body.query_up[0]),
            "query_up": _linear(held, body.query_up[1]),
        }
    ends = {"opening": _linear(held, body.opening), "closing": _merge(held, body.output)}
    return {"kind": constants.LATENT, "latent": latent} | ends


def _mlp(held: Arguments, body: Mlp) -> Fields:
    ends = {"opening": _linear(held, body.gate_up), "closing": _merge(held, body.down)}
    return {"kind": constants.MLP, "gate": GATES[body.activation]} | ends


def _mixture(held: Arguments, body: Mixture) -> Fields:
    stacks = {"gate_up": _stack(held, body.gate_up, body.gate), "down": _stack(held, body.down)}
    ends = {"opening": _linear(held, body.router), "closing": _widths(held, body.widths)}
    return {"kind": constants.MIXTURE, "mixture": {"rule": held.rule(body.rule)} | stacks} | ends


def _short_convolution(held: Arguments, body: ShortConvolution | Recurrent) -> Fields:
    recurrent = {"convolution": held.convolution(body.convolution, body.inputs)}
    ends = {"opening": _linear(held, body.opening), "closing": _merge(held, body.output)}
    return {"kind": constants.SHORT_CONVOLUTION, "recurrent": recurrent} | ends


def _recurrent(held: Arguments, body: Recurrent) -> Fields:
    fields = _short_convolution(held, body) | {"kind": constants.RECURRENT}
    fields["recurrent"]["rule"] = held.recurrence(body.rule, body.memory)
    fields["recurrent"]["head_norm"] = held.norm(body.head_norm)
    return fields


def _gated_input(held: Arguments, body: GatedInput) -> Fields:
    gated = {"inputs": held.rows(body.inputs)[0], "rows": len(body.inputs)}
    ends = {"opening": _linear(held, body.gate), "closing": {"linear": _linear(held, body.output)}}
    return {"kind": constants.GATED_INPUT, "gated": gated} | ends


_BODIES: dict[type, Callable[[Arguments, Any], Fields]] = {
    Attention: _attention,
    LatentAttention: _latent,
    Mlp: _mlp,
    Mixture: _mixture,
    Recurrent: _recurrent,
    ShortConvolution: _short_convolution,
    GatedInput: _gated_input,
}


def _merge(held: Arguments, merge: Merge) -> Fields:
    fields = {"linear": _linear(held, merge.linear)} | _widths(held, merge.widths)
    if norm := merge.norm:
        fields["norm"] = held.norm(Norm(norm.weight, norm.plain.eps))
        fields["norm_span"] = len(norm.plain.weight)
    return fields


def _widths(held: Arguments, widths: Sequence[Sequence[int]] | None) -> Fields:
    if widths is None:
        raise NotNative
    inputs, outputs = (_in_bytes(held, each) for each in widths)
    return {"input_widths": inputs, "output_widths": outputs}


def _linear(held: Arguments, linear: Linear) -> Any:
    if isinstance(linear, PiecedLinear):
        pieces = [
            (_linear(held, own), held.array(order, torch.int64)) for own, order in linear.pieces
        ]
        sizes = {"inputs": linear.in_features, "outputs": linear.out_features}
        return sizes | {"pieces": held.new("Piece[]", pieces), "piece_count": len(pieces)}
    if not isinstance(linear, PackedLinear):
        raise NotNative
    return linear.native[0]


def _stack(held: Arguments, stack: ExpertStack, gate: ExpertGate | None = None) -> Fields:
    if not isinstance(stack.linear, PackedLinear) or stack.columns is not None:
        raise NotNative
    return held.stack(stack, gate)


def _in_bytes(held: Arguments, widths: Sequence[int]) -> Any:
    return held.new("int64_t[]", [4 * width for width in widths])
