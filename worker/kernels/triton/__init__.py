"""The kernel interface in Triton, for NVIDIA GPUs from Ampere on."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.worker.kernels.interface import (
    Activation,
    AttentionSpec,
    Batch,
    Decoder,
    DecoderLayer,
    LayerCache,
    Linear,
    Quantization,
)
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.triton import kv_cache, rowwise
from shoal.worker.kernels.triton.attention import PagedAttention
from shoal.worker.kernels.triton.matmul import matmul
from shoal.worker.kernels.triton.sampling import TritonSampling


class TritonKernels(ReferenceKernels):
    """Weights and blocks are laid out as the reference's. On a CPU it needs TRITON_INTERPRET=1."""

    name = "triton"
    capturable = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        deterministic: bool = False,
        quantization: Quantization | None = None,
    ) -> None:
        super().__init__(device, dtype, quantization)
        self.repeatable = deterministic
        self.sampling_ops = TritonSampling()
        multiprocessors = 1
        if device.type == "cuda":
            multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        self._attention = PagedAttention(device, deterministic, multiprocessors)

    def weight_rows(self, linear: Linear, rows: Tensor) -> Tensor:
        if linear.scale is None:
            return F.embedding(rows, linear.weight)
        return super().weight_rows(linear, rows)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return self._multiply(x, linear, x.dtype)

    def logits(self, x: Tensor, linear: Linear) -> Tensor:
        return self._multiply(x, linear, torch.float32)

    def gated_linear(self, x: Tensor, gate_up: Linear, activation: Activation) -> Tensor:
        return rowwise.gate(self.linear(x, gate_up), activation)

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        return rowwise.add_rms_norm(residual, update, weight, eps)

    def write_kv(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        kv_cache.write_kv(keys, values, cache, slots)

    def rotate_and_write(
        self, qkv: Tensor, layer: DecoderLayer, decoder: Decoder, batch: Batch
    ) -> Tensor:
        return kv_cache.rotate_and_write(qkv, layer, decoder, batch)

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        return self._attention(queries, cache, spec, batch)

    def copy_blocks(self, pool: Tensor, copies: Tensor) -> None:
        kv_cache.copy_blocks(pool, copies)

    def _multiply(self, x: Tensor, linear: Linear, dtype: torch.dtype) -> Tensor:
        if self.repeatable or linear.scale is not None:
            return matmul(x, linear, dtype, self.repeatable)
        return F.linear(x, linear.weight, linear.bias).to(dtype)
