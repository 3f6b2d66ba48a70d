"""The kernel interface in Triton, for NVIDIA GPUs from Ampere on."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.worker.formats.floats import Floats
from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.int8 import Int8
from shoal.worker.formats.interface import Matrix
from shoal.worker.kernels.low_rank.sites import AdapterSite
from shoal.worker.kernels.operands import (
    AttentionSpec,
    Batch,
    ClampedGate,
    Convolution,
    ExpertGate,
    ExpertStack,
    Gating,
    LatentRotation,
    LayerCache,
    Linear,
    Norm,
    PlainLinear,
    Recurrence,
    Rotation,
    StatePlace,
    num_factors,
)
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.routing import ExpertChoice, RoutingRule
from shoal.worker.kernels.triton import (
    experts,
    fp8,
    kv_cache,
    latent,
    low_rank,
    recurrence,
    rowwise,
)
from shoal.worker.kernels.triton.attention import PagedAttention
from shoal.worker.kernels.triton.matmul import matmul
from shoal.worker.kernels.triton.routing import SortedChoice, choose_all, choose_and_sort
from shoal.worker.kernels.triton.sampling import TritonSampling


class TritonKernels(ReferenceKernels):
    """Weights and blocks are laid out as the reference's. On a CPU it needs TRITON_INTERPRET=1."""

    name = "triton"
    capturable = True
    formats = (Floats, Int8, Grouped)

    def __init__(
        self, device: torch.device, dtype: torch.dtype, deterministic: bool = False
    ) -> None:
        super().__init__(device, dtype)
        self.repeatable = self._deterministic = deterministic
        self.sampling_ops = TritonSampling()
        multiprocessors = 1
        if device.type == "cuda":
            multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        self._attention = PagedAttention(device, deterministic, multiprocessors)

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Linear:
        linear = super().pack(matrix, bias)
        if self._deterministic or type(linear) is not PlainLinear:
            return linear
        return fp8.for_tensor_cores(linear, self.dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if isinstance(linear, fp8.Fp8Linear) and x.dtype == self.dtype:
            return fp8.multiply(x, linear)
        return self._multiply(x, linear, x.dtype)

    def logits(self, x: Tensor, linear: Linear) -> Tensor:
        return self._multiply(x, linear, torch.float32)

    def add_low_rank(
        self, out: Tensor, x: Tensor, site: AdapterSite, slots: Tensor, experts: Tensor | None
    ) -> None:
        table = self.adapters.table[site.number]
        low_rank.add_changes(out, x, site, table, slots, experts, self.dtype)

    def activate(self, both: Tensor, kind: ExpertGate) -> Tensor:
        assert not isinstance(kind, ClampedGate)  # only experts have one, inside their product
        gates, *up = both.tensor_split(num_factors(kind), 1)
        return rowwise.gate(up[0] if up else None, gates, kind)

    def gate(self, x: Tensor, gates: Tensor, gating: Gating) -> Tensor:
        return rowwise.gate(x, gates, gating)

    def router_logits(self, x: Tensor, router: Linear) -> Tensor:
        assert isinstance(router, PlainLinear)
        if router.matrix.format.dtype == torch.float32:
            wide = router if router.bias is None else replace(router, bias=router.bias.float())
            return self._multiply(x.float(), wide, torch.float32)
        # cuBLAS would round the logits to the model's dtype, which ties many of them.
        return matmul(x, router, torch.float32, self._deterministic)

    def choose(self, logits: Tensor, rule: RoutingRule) -> ExpertChoice:
        return choose_and_sort(logits, rule)

    def choose_all(self, tokens: int, count: int) -> ExpertChoice:
        return choose_all(tokens, count, self.device)

    def grouped_linear(
        self,
        x: Tensor,
        stack: ExpertStack,
        choice: ExpertChoice,
        gate: ExpertGate | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(stack.linear, PlainLinear)
        assert isinstance(choice, SortedChoice)
        if not self.has_kernel(stack.linear.matrix):
            # The host does not know which experts are needed, so it decodes them all.
            floats = Floats(x.dtype).encode(stack.linear.matrix.decode(x.dtype).contiguous())
            stack = replace(stack, linear=replace(stack.linear, matrix=floats))
        return experts.grouped_matmul(x, stack, choice, gate, self._deterministic, addend)

    def mix(self, x: Tensor, weights: Tensor) -> Tensor:
        return experts.mix(x, weights)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return rowwise.add_rms_norm(residual, update, norm.weight, norm.eps)

    def write_kv(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        kv_cache.write_kv(keys, values, cache, slots)

    def rotate_and_write(
        self, qkv: Tensor, rotation: Rotation, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        return kv_cache.rotate_and_write(qkv, rotation, cache, spec, batch)

    def rotate_and_write_latent(
        self,
        absorbed: Tensor,
        turning: Tensor,
        keys: Tensor,
        rotation: LatentRotation,
        cache: LayerCache,
        batch: Batch,
    ) -> Tensor:
        return latent.rotate_and_write(absorbed, turning, keys, rotation, cache, batch)

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        return self.attend_with(queries, cache, spec, batch, split=True, flash=False)

    def attend_with(
        self,
        queries: Tensor,
        cache: LayerCache,
        spec: AttentionSpec,
        batch: Batch,
        *,
        split: bool,
        flash: bool,
    ) -> Tensor:
        return self._attention(queries, cache, spec, batch, split=split, flash=flash)

    def convolve(
        self, x: Tensor, convolution: Convolution, state: StatePlace, batch: Batch
    ) -> Tensor:
        return recurrence.convolve(x, convolution, state, batch)

    def recur(
        self, qkv: Tensor, steps: Tensor, rule: Recurrence, state: StatePlace, batch: Batch
    ) -> Tensor:
        return recurrence.recur(qkv, steps, rule, state, batch)

    def copy_blocks(self, pool: Tensor, copies: Tensor) -> None:
        kv_cache.copy_blocks(pool, copies)

    def _multiply(self, x: Tensor, linear: Linear, dtype: torch.dtype) -> Tensor:
        if not (isinstance(linear, PlainLinear) and self.has_kernel(linear.matrix)):
            return super().linear(x, linear).to(dtype)
        if self._is_for_cublas(linear):
            return F.linear(x, linear.matrix.parts[0], linear.bias).to(dtype)
        return matmul(x, linear, dtype, self._deterministic)

    def _is_for_cublas(self, linear: PlainLinear) -> bool:
        return not self._deterministic and isinstance(linear.matrix.format, Floats)
