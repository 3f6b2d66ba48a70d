"""What a sublayer computes, in the kernels' operations, on one rank's slice of the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import Body, Kernels
from shoal.worker.kernels.operands import (
    Activation,
    AttentionSpec,
    Batch,
    ExpertGate,
    ExpertStack,
    LayerCache,
    Linear,
    Norm,
    Rotation,
)
from shoal.worker.kernels.routing import ExpertChoice, RoutingRule


@dataclass(frozen=True, slots=True)
class GroupedNorm:
    """An RMSNorm of each run of columns, and then a weight for every column."""

    plain: Norm  # of one run; all ones
    weight: Tensor

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        normed = kernels.add_rms_norm(x.reshape(-1, len(self.plain.weight)), None, self.plain)
        return kernels.gate(normed.view(x.shape), self.weight.expand_as(x), None)


@dataclass(frozen=True, slots=True)
class Merge:
    """The projection from columns that the ranks divide to the hidden state that all of them hold.

    With `widths` a rank has some of the outputs. Each sum then happens whole on one rank, and has
    the same bits however many there are. Without, it has some of the inputs, and sums are added.
    """

    linear: Linear
    widths: tuple[Sequence[int], Sequence[int]] | None  # each rank's inputs, and its outputs
    norm: GroupedNorm | None = None  # of the projection's inputs, once they have been gathered

    def __call__(self, x: Tensor, kernels: Kernels, collective: Collective) -> Tensor:
        if self.widths:
            x = collective.all_gather_columns(x, self.widths[0])
        own = kernels.project(self.norm(x, kernels) if self.norm else x, self.linear)
        if self.widths:
            return collective.all_gather_columns(own, self.widths[1])
        return collective.all_reduce(own)


@dataclass(frozen=True, slots=True)
class SpanningNorm:
    """An RMSNorm over all the heads of the queries or of the keys, wherever those heads are."""

    norm: Norm
    widths: Sequence[int]  # what each rank gives; 0 if another gives the same head
    own: range  # this rank's columns of the whole
    column: int  # where those lie in its queries, keys and values

    def __call__(self, qkv: Tensor, kernels: Kernels, collective: Collective) -> None:
        x = qkv[:, self.column : self.column + len(self.own)]
        given = x[:, : self.widths[collective.rank]]
        whole = kernels.add_rms_norm(
            collective.all_gather_columns(given, self.widths), None, self.norm
        )
        x.copy_(whole[:, self.own.start : self.own.stop])


@dataclass(frozen=True, slots=True)
class Attention:
    qkv: Linear  # queries, then keys, then values
    spanning_norms: Sequence[SpanningNorm]
    rotation: Rotation
    spec: AttentionSpec
    cache: LayerCache
    group: int  # the cache group, and so the `Batch`, of this layer
    output: Merge
    gates: int = 0  # columns after the values, whose sigmoids multiply the attended values
    kv_alone: Linear | None = None  # a copy of `qkv`'s keys and values, for `store`

    def __call__(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        qkv, gates, batch = kernels.project(x, self.qkv), None, batches[self.group]
        if self.gates:
            qkv, gates = qkv.tensor_split([-self.gates], 1)
        queries = self._write(qkv, batch, kernels, collective)
        attended = kernels.attend(queries, self.cache, self.spec, batch).flatten(1)
        if gates is not None:
            attended = kernels.gate(attended, gates, "sigmoid")
        return self.output(attended, kernels, collective)

    def store(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> None:
        """Only write the tokens' KV."""
        width = self.qkv.out_features - self.gates
        if self.kv_alone is None:
            qkv = kernels.project(x, self.qkv)[:, :width]
        else:  # the queries can be anything
            qkv = F.pad(kernels.project(x, self.kv_alone), (width - self.kv_alone.out_features, 0))
        self._write(qkv, batches[self.group], kernels, collective)

    def _write(self, qkv: Tensor, batch: Batch, kernels: Kernels, collective: Collective) -> Tensor:
        """Returns the queries."""
        for norm in self.spanning_norms:
            norm(qkv, kernels, collective)
        return kernels.rotate_and_write(qkv, self.rotation, self.cache, self.spec, batch)


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Linear  # from `pack_gated`
    activation: Activation
    down: Merge

    def __call__(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        return self.down(
            kernels.gated_linear(x, self.gate_up, self.activation), kernels, collective
        )


@dataclass(frozen=True, slots=True)
class Mixture:
    """Gated MLPs, of which a router chooses some for each token.

    Every rank has the whole router, and the part of each expert that it would have of an `Mlp`.
    """

    router: Linear
    rule: RoutingRule
    gate_up: ExpertStack
    gate: ExpertGate
    down: ExpertStack
    widths: tuple[Sequence[int], Sequence[int]] | None  # as a `Merge`'s
    norms: tuple[Norm, Norm] | None = None  # of the router's input, and of the experts'

    def __call__(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        seen = x
        if self.norms:
            seen, x = (kernels.add_rms_norm(x, None, norm) for norm in self.norms)
        return self.apply(kernels.route(seen, self.router, self.rule), x, kernels, collective)

    def apply(
        self, choice: ExpertChoice, x: Tensor, kernels: Kernels, collective: Collective
    ) -> Tensor:
        weights = choice.weights
        if self.rule.weighs_inputs:
            x = (x[:, None] * weights[:, :, None]).flatten(0, 1).to(x.dtype)
            weights = torch.ones_like(weights)
        inner = kernels.project_grouped(
            _as_stored(x, self.gate_up, choice), self.gate_up, choice, self.gate
        )
        if self.widths:
            inner = collective.all_gather_columns(inner, self.widths[0])
        inner = _as_stored(inner, self.down, choice)
        own = kernels.mix(kernels.project_grouped(inner, self.down, choice), weights)
        if self.widths:
            return collective.all_gather_columns(own, self.widths[1])
        return collective.all_reduce(own)


def _as_stored(x: Tensor, stack: ExpertStack, choice: ExpertChoice) -> Tensor:
    """Each row's columns in the order of its expert's."""
    if stack.columns is None:
        return x
    experts = choice.experts.flatten()
    rows = x[:, None].expand(-1, len(experts) // max(len(x), 1), -1).flatten(0, 1)
    return rows.gather(1, stack.columns[experts])


@dataclass(frozen=True, slots=True)
class SharedBeside:
    """A mixture whose shared expert cannot be stacked with the others."""

    experts: Mixture
    shared: Body
    gate: Linear | None  # to one logit, whose sigmoid weighs the shared expert

    def __call__(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        shared = self.shared(x, batches, kernels, collective)
        if self.gate:
            shared = kernels.gate(shared, kernels.project(x, self.gate).expand_as(x), "sigmoid")
        return shared.add_(self.experts(x, batches, kernels, collective))


@dataclass(frozen=True, slots=True)
class LatentMixture:
    narrow: Linear
    experts: Mixture  # whose router still reads the hidden state
    widen: Linear
    shared: Body

    def __call__(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        choice = kernels.route(x, self.experts.router, self.experts.rule)
        mixed = self.experts.apply(choice, kernels.project(x, self.narrow), kernels, collective)
        return kernels.project(mixed, self.widen).add_(self.shared(x, batches, kernels, collective))
