"""Triton's kernels, each of which passes a trial before its first use on a new kind of operands.

So a model pays for the kernels that it uses and for no others. A part that fails gives way to the
next simpler thing, from then on. Both lay out weights, blocks and states alike.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.engine.sampling.ops import Filter, SamplingOps
from shoal.worker.checks import Checks
from shoal.worker.kernels.low_rank.sites import AdapterSite
from shoal.worker.kernels.operands import (
    AttentionSpec,
    Batch,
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
)
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.routing import ExpertChoice, RoutingRule
from shoal.worker.kernels.trials import attention, products, recurrence, rows
from shoal.worker.kernels.trials.judge import Judge
from shoal.worker.kernels.trials.low_rank import try_low_rank
from shoal.worker.kernels.trials.sampling import try_sampling
from shoal.worker.kernels.triton import TritonKernels, experts, flash_attention, fp8, low_rank
from shoal.worker.kernels.triton.matmul import tokens_for_each_tiling
from shoal.worker.kernels.triton.parts import FLASH, FP8, PARTS, SPLIT, product_part
from shoal.worker.kernels.triton.routing import SortedChoice, sort_with_torch
from shoal.worker.kernels.triton.sampling import TritonSampling

Trial = Callable[[Judge], object]
Product = Callable[[Tensor, Linear], Tensor]


class CheckedKernels(TritonKernels):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, deterministic: bool, checks: Checks
    ) -> None:
        super().__init__(device, dtype, deterministic)
        self._checks, self._plain = checks, ReferenceKernels(device, dtype)
        self._passed: set[tuple[str, Hashable]] = set()
        self._replaced: set[str] = set()
        self._has_flash = not deterministic and flash_attention.is_offered(device, dtype)
        self.sampling_ops = _CheckedSampling(self._trusts)

    def do_without(self, names: Collection[str]) -> None:
        self._replaced |= PARTS.keys() & set(names)
        self.repeatable &= all(PARTS[name].repeatable for name in self._replaced)
        self.capturable &= all(PARTS[name].capturable for name in self._replaced)
        self._rename()

    def activate(self, both: Tensor, kind: ExpertGate) -> Tensor:
        tried = super().activate
        trusted = self._trusts(
            "activations", both, kind, lambda judge: rows.try_activation(judge, tried, both, kind)
        )
        return (tried if trusted else self._plain.activate)(both, kind)

    def gate(self, x: Tensor, gates: Tensor, gating: Gating) -> Tensor:
        tried, kind = super().gate, (gates.dtype, gating)
        trusted = self._trusts(
            "activations", x, kind, lambda judge: rows.try_gate(judge, tried, x, gates, gating)
        )
        return (tried if trusted else self._plain.gate)(x, gates, gating)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        tried, operands = super().add_rms_norm, (residual, update, norm)
        trusted = self._trusts(
            "norms", residual, update is None, lambda judge: rows.try_norm(judge, tried, *operands)
        )
        return (tried if trusted else self._plain.add_rms_norm)(*operands)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if isinstance(linear, fp8.Fp8Linear) and x.dtype == self.dtype:
            if self._trusts_product(FP8, super().linear, x, linear):
                return super().linear(x, linear)
            linear = PlainLinear(
                linear.in_features, linear.out_features, linear.matrix, linear.bias
            )
        return self._product(super().linear, self._plain.linear, x, linear)

    def logits(self, x: Tensor, linear: Linear) -> Tensor:
        return self._product(super().logits, self._plain.logits, x, linear)

    def router_logits(self, x: Tensor, router: Linear) -> Tensor:
        assert isinstance(router, PlainLinear)
        tried = super().router_logits
        trusted = self._trusts_product(product_part(router.matrix.format), tried, x, router)
        return (tried if trusted else self._plain.router_logits)(x, router)

    def choose(self, logits: Tensor, rule: RoutingRule) -> ExpertChoice:
        tried, count = super().choose, rule.routed + rule.shared

        def trial(judge: Judge) -> None:
            _compare_order(judge, products.try_routing(judge, tried, logits, rule), count)

        if self._trusts("routing", logits, _traits(rule), trial):
            return tried(logits, rule)
        return sort_with_torch(self._plain.choose(logits, rule), count)

    def choose_all(self, tokens: int, count: int) -> ExpertChoice:
        tried = super().choose_all

        def trial(judge: Judge) -> None:
            products.compare_choices(
                judge, actual := tried(3, count), judge.reference.choose_all(3, count)
            )
            _compare_order(judge, actual, count)

        if self._trusts("routing", None, count, trial):
            return tried(tokens, count)
        return sort_with_torch(self._plain.choose_all(tokens, count), count)

    def grouped_linear(
        self,
        x: Tensor,
        stack: ExpertStack,
        choice: ExpertChoice,
        gate: ExpertGate | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(stack.linear, PlainLinear)
        tried, slots = super().grouped_linear, choice.experts.numel() // max(len(x), 1)

        def sort_first(x: Tensor, stack: ExpertStack, choice: ExpertChoice, *rest: Any) -> Tensor:
            return tried(x, stack, sort_with_torch(choice, stack.count), *rest)

        def trial(judge: Judge) -> None:
            counts = experts.tokens_for_each_tiling(
                stack.count, slots, x.dtype, self._deterministic
            )
            products.try_experts(judge, sort_first, x, stack, slots, gate, counts, addend)

        kind = (_weight_kind(stack.linear), stack.count, slots, gate, addend is None)
        trusted = self._trusts("experts", x, kind, trial)
        return (tried if trusted else self._plain.grouped_linear)(x, stack, choice, gate, addend)

    def add_low_rank(
        self, out: Tensor, x: Tensor, site: AdapterSite, slots: Tensor, experts: Tensor | None
    ) -> None:
        add = partial(low_rank.add_changes, dtype=self.dtype)
        choices = None if experts is None else experts.shape[1]
        kind = (site.inputs, out.dtype, out.shape[1], choices, len(out) // len(x))
        trusted = self._trusts(
            "adapters", x, kind, lambda judge: try_low_rank(judge, add, out, x, site, choices)
        )
        (super().add_low_rank if trusted else self._plain.add_low_rank)(
            out, x, site, slots, experts
        )

    def mix(self, x: Tensor, weights: Tensor) -> Tensor:
        tried = super().mix
        trusted = self._trusts(
            "sums of experts",
            x,
            weights.shape[1],
            lambda judge: rows.try_mix(judge, tried, x, weights),
        )
        return (tried if trusted else self._plain.mix)(x, weights)

    def write_kv(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        tried, operands = super().write_kv, (keys, values, cache)
        trusted = self._trusts(
            "KV writes",
            keys,
            _cache_kind(cache),
            lambda judge: attention.try_write(judge, tried, *operands),
        )
        (tried if trusted else self._plain.write_kv)(*operands, slots)

    def rotate_and_write(
        self, qkv: Tensor, rotation: Rotation, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        tried, operands = super().rotate_and_write, (qkv, rotation, cache, spec)
        kind = (_traits(rotation), _cache_kind(cache))
        trusted = self._trusts(
            "KV writes", qkv, kind, lambda judge: attention.try_rotation(judge, tried, *operands)
        )
        return (tried if trusted else self._plain.rotate_and_write)(*operands, batch)

    def rotate_and_write_latent(
        self,
        absorbed: Tensor,
        turning: Tensor,
        keys: Tensor,
        rotation: LatentRotation,
        cache: LayerCache,
        batch: Batch,
    ) -> Tensor:
        tried, parts = super().rotate_and_write_latent, (absorbed, turning, keys)

        def trial(judge: Judge) -> None:
            attention.try_latent_rotation(judge, tried, parts, rotation, cache)

        trusted = self._trusts("KV writes", absorbed, _cache_kind(cache), trial)
        return (tried if trusted else self._plain.rotate_and_write_latent)(
            *parts, rotation, cache, batch
        )

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        """Each way to attend builds on the one before."""
        looks_ahead = batch.last_keys_for(spec.window) is not None
        tried, kind = self.attend_with, (_traits(spec), _cache_kind(cache), looks_ahead)
        trial: attention.AttentionTrial | None = None

        def trusts(part: str, *, split: bool, flash: bool) -> bool:
            def run(judge: Judge) -> None:
                nonlocal trial
                trial = trial or attention.AttentionTrial(judge, queries, cache, spec, looks_ahead)
                if flash:
                    flash_attention.activate()
                trial.run(partial(tried, split=split, flash=flash), split and self._deterministic)

            return self._trusts(part, queries, kind, run)

        if not trusts("attention", split=False, flash=False):
            return self._plain.attend(queries, cache, spec, batch)
        split = trusts(SPLIT, split=True, flash=False)
        flash = self._has_flash and queries.numel() > 0 and self._attention.suits_flash(cache, spec)
        flash = flash and trusts(FLASH, split=split, flash=True)
        return tried(queries, cache, spec, batch, split=split, flash=flash)

    def convolve(
        self, x: Tensor, convolution: Convolution, state: StatePlace, batch: Batch
    ) -> Tensor:
        tried, operands = super().convolve, (x, convolution, state)
        kind = (_traits(convolution), len(convolution.weight))
        trusted = self._trusts(
            "convolutions",
            x,
            kind,
            lambda judge: recurrence.try_convolution(judge, tried, *operands),
        )
        return (tried if trusted else self._plain.convolve)(*operands, batch)

    def recur(
        self, qkv: Tensor, steps: Tensor, rule: Recurrence, state: StatePlace, batch: Batch
    ) -> Tensor:
        tried = super().recur

        def trial(judge: Judge) -> None:
            recurrence.try_recurrence(judge, tried, (qkv, steps), rule, state)

        trusted = self._trusts("recurrences", qkv, _traits(rule), trial)
        return (tried if trusted else self._plain.recur)(qkv, steps, rule, state, batch)

    def copy_blocks(self, pool: Tensor, copies: Tensor) -> None:
        tried = super().copy_blocks
        trusted = self._trusts(
            "block copies",
            None,
            pool.shape[2],
            lambda judge: attention.try_block_copy(judge, tried, pool),
        )
        (tried if trusted else self._plain.copy_blocks)(pool, copies)

    def _product(self, tried: Product, plain: Product, x: Tensor, linear: Linear) -> Tensor:
        """Only Triton's own product is tried. Pieces come back here one by one."""
        if (
            not isinstance(linear, PlainLinear)
            or self._is_for_cublas(linear)
            or not self.has_kernel(linear.matrix)
        ):
            return tried(x, linear)
        trusted = self._trusts_product(product_part(linear.matrix.format), tried, x, linear)
        return (tried if trusted else plain)(x, linear)

    def _trusts_product(self, part: str, tried: Product, x: Tensor, linear: PlainLinear) -> bool:
        def trial(judge: Judge) -> None:
            counts = tokens_for_each_tiling(x.dtype, self._deterministic)
            if part == FP8:  # torch may take a lone token's scale for a whole tensor's
                counts = [*counts, 1]
            products.try_product(judge, tried, x, linear, counts, rounds_inputs=part == FP8)

        return self._trusts(part, x, (tried.__name__, _weight_kind(linear)), trial)

    def _trusts(self, part: str, x: Tensor | None, kind: Hashable, trial: Trial) -> bool:
        """Whether to use a part on `x`, a step's rows. With `kind`, it says what is new enough for
        a trial. That waits for the device, and happens in start-up's first steps."""
        if part in self._replaced:
            return False
        key = (part, kind if x is None else (kind, x.dtype, x.shape[1:]))
        if key in self._passed or (x is not None and not x.numel()):
            return True
        judge = Judge(self.device, self.dtype)
        if self._checks.passes(part, partial(trial, judge), PARTS[part].name):
            self._passed.add(key)
            self._rename()
            return True
        self.do_without([part])
        return False

    def _rename(self) -> None:
        has_flash = any(part == FLASH for part, _ in self._passed)
        has_flash &= self._replaced.isdisjoint([FLASH, "attention"])
        missing = ", ".join(sorted(self._replaced - {FLASH}))
        self.name = "triton" + "+fa3" * has_flash + (f" (without {missing})" if missing else "")


class _CheckedSampling(SamplingOps):
    def __init__(self, trusts: Callable[[str, Tensor, Hashable, Trial], bool]) -> None:
        self._trusts, self._tried, self._plain = trusts, TritonSampling(), SamplingOps()

    def warp(self, scores: Tensor, filters: Sequence[Filter]) -> None:
        self._for(scores).warp(scores, filters)

    def keep_allowed(self, scores: Tensor, rows: Sequence[int], masks: NDArray[np.uint8]) -> None:
        self._for(scores).keep_allowed(scores, rows, masks)

    def draw(self, scores: Tensor, uniforms: Sequence[float]) -> Tensor:
        return self._for(scores).draw(scores, uniforms)

    def _for(self, scores: Tensor) -> SamplingOps:
        trusted = self._trusts(
            "sampling",
            scores,
            None,
            lambda judge: try_sampling(judge, self._tried, scores.shape[1]),
        )
        return self._tried if trusted else self._plain


def _compare_order(judge: Judge, actual: ExpertChoice, count: int) -> None:
    assert isinstance(actual, SortedChoice)
    expected = sort_with_torch(actual, count)
    judge.compare_exactly("the order by expert", actual.order, expected.order)
    judge.compare_exactly("each expert's start", actual.starts, expected.starts)


def _traits(operand: AttentionSpec | Rotation | RoutingRule | Convolution | Recurrence) -> Hashable:
    """Its fields, but for the values of tensors, which differ from layer to layer."""
    values = [getattr(operand, name) for name in operand.__slots__]
    return tuple([v.shape[1:] if isinstance(v, Tensor) else type(v) is Norm or v for v in values])


def _cache_kind(cache: LayerCache) -> Hashable:
    return cache.keys.dtype, cache.keys.shape[1:], cache.block_size


def _weight_kind(linear: PlainLinear) -> Hashable:
    return linear.matrix.format, linear.out_features, linear.bias is None
