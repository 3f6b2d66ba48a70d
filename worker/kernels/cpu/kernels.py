"""The kernel interface, on the C library."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.worker.collectives.interface import Collective
from shoal.worker.collectives.shared_memory import SharedMemoryCollective
from shoal.worker.kernels.cpu import library
from shoal.worker.kernels.cpu.arguments import Arguments, native
from shoal.worker.kernels.cpu.library import CPU
from shoal.worker.kernels.cpu.packing import Packer
from shoal.worker.kernels.cpu.sampling import CpuSamplingOps
from shoal.worker.kernels.interface import (
    Activation,
    AttentionSpec,
    Batch,
    Decoder,
    DecoderLayer,
    DecoderPass,
    Kernels,
    LayerCache,
    Linear,
    Quantization,
)


class CpuKernels(Kernels):
    repeatable = True
    device = CPU
    activation_dtype = torch.float32

    def __init__(
        self,
        routines: library.Routines,
        dtype: torch.dtype,
        threads: int,
        quantization: Quantization | None = None,
    ) -> None:
        self.name, self.dtype, self.quantization = f"cpu-{routines.isa}", dtype, quantization
        self.sampling_ops = CpuSamplingOps(routines, threads)
        self._routines, self._threads = routines, threads
        self._packer = Packer(routines, threads, dtype, quantize=quantization is not None)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return self._packer.pack(weight, bias)

    def pack_gated(self, gate: Tensor, up: Tensor, bias: Tensor | None = None) -> Linear:
        return self._packer.pack_gated(gate, up, bias)

    def weight_rows(self, linear: Linear, rows: Tensor) -> Tensor:
        held, out = (
            Arguments(),
            torch.empty(*rows.shape, linear.in_features, dtype=torch.float32, device=CPU),
        )
        ids, count = held.array(rows, torch.int64), rows.numel()
        _check(
            self._routines.weight_rows(self._threads, native(linear), ids, count, out.data_ptr())
        )
        return out

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return self._multiply(x, linear, None, x.dtype)

    def logits(self, x: Tensor, linear: Linear) -> Tensor:
        return self._multiply(x, linear, None, torch.float32)

    def gated_linear(self, x: Tensor, gate_up: Linear, activation: Activation) -> Tensor:
        return self._multiply(x, gate_up, activation, x.dtype)

    def _multiply(
        self, x: Tensor, linear: Linear, gate: Activation | None, dtype: torch.dtype
    ) -> Tensor:
        count, width = x.shape
        if width != linear.in_features:
            raise ValueError(f"the weight takes {linear.in_features} inputs, not {width}")
        held = Arguments()
        out = torch.empty(count, linear.out_features // (2 if gate else 1), dtype=dtype, device=CPU)
        self._routines.linear(
            self._threads, native(linear), library.GATES[gate], held.rows(x), count, held.rows(out)
        )
        return out

    def gelu_tanh(self, x: Tensor) -> Tensor:
        held, out = Arguments(), torch.empty(x.shape, dtype=torch.float32, device=CPU)
        values = held.array(x, torch.float32)
        self._routines.gelu_tanh(self._threads, values, x.numel(), out.data_ptr())
        return out.to(x.dtype)

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        if update is not None:
            residual += update
        held, out = Arguments(), torch.empty(residual.shape, dtype=torch.float32, device=CPU)
        x, factors = held.array(residual, torch.float32), held.array(weight, torch.float32)
        self._routines.rms_norm(x, *out.shape, factors, eps, out.data_ptr())
        return out.to(residual.dtype)

    def write_kv(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        held = Arguments()
        places = (held.cache(cache), held.array(slots, torch.int32), keys.shape[0])
        rows = (held.rows(keys), held.rows(values.to(keys.dtype)))
        _check(self._routines.write_kv(self._threads, *places, *rows))

    def rotate_and_write(
        self, qkv: Tensor, layer: DecoderLayer, decoder: Decoder, batch: Batch
    ) -> Tensor:
        held, spec = Arguments(), layer.attention
        rotated = torch.empty(qkv.shape, dtype=torch.float32, device=CPU).copy_(qkv)
        work = (held.decoder(decoder, [layer]), held.batch(batch), rotated.data_ptr(), len(qkv))
        _check(self._routines.rotate_and_write(self._threads, *work))
        heads = torch.unflatten(rotated, 1, (-1, spec.head_dim))
        return heads[:, : len(spec.kv_head_of)].to(qkv.dtype)

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        held, out = Arguments(), torch.empty(queries.shape, dtype=queries.dtype, device=CPU)
        context = (held.cache(cache), held.spec(spec), held.batch(batch))
        rows = (held.rows(queries), queries.shape[0], held.rows(out))
        _check(self._routines.attend(self._threads, *context, *rows))
        return out

    def bind(self, decoder: Decoder, collective: Collective) -> DecoderPass:
        """One call per step, unless the ranks can only reach each other through Python."""
        peers = collective if isinstance(collective, SharedMemoryCollective) else None
        if (peers is None and collective.size > 1) or not decoder.layers:
            return super().bind(decoder, collective)
        return _FusedPass(self._routines, self._threads, decoder, peers)


class _FusedPass:
    def __init__(
        self,
        routines: library.Routines,
        threads: int,
        decoder: Decoder,
        peers: SharedMemoryCollective | None,
    ) -> None:
        self._routines, self._threads, self._peers = routines, threads, peers
        self._held = Arguments()
        self._decoder = self._held.decoder(decoder, decoder.layers)

    def __call__(self, embeddings: Tensor, batches: Sequence[Batch], rows: Tensor) -> Tensor:
        held, peers, count = Arguments(), self._peers, rows.numel()
        out = torch.empty(count, self._decoder.hidden, dtype=torch.float32, device=CPU)
        status = self._routines.decode(
            self._threads,
            self._decoder,
            peers and peers.native,
            (library.Batch * len(batches))(*map(held.batch, batches)),
            held.array(embeddings, torch.float32),
            embeddings.shape[0],
            held.array(rows, torch.int32),
            count,
            out.data_ptr(),
        )
        _check(status)
        if peers:
            peers.raise_for(status)
        return out.to(embeddings.dtype)


def _check(status: int) -> None:
    if status == library.OUT_OF_RANGE:
        raise IndexError("a token, position, slot or block is out of range")
