"""The multi-token-prediction layer that a checkpoint was trained with, and ships beside its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.worker.collectives.interface import Collective
from shoal.worker.loading.weights import Weights
from shoal.worker.models.heads.interface import (
    HeadLayer,
    HeadPlan,
    ModelEnds,
    joining_shape,
    load_joining,
)
from shoal.worker.models.sharding import Division
from shoal.worker.models.slices import Slices
from shoal.worker.models.sublayers.attention import AttentionPlan
from shoal.worker.models.sublayers.interface import Architecture, Needs, RmsNorm, SublayerPlan


@dataclass(frozen=True, slots=True)
class MtpLayout:
    """What a family's `describe_head` returns. Of several such layers, the first does it all."""

    layer: Sequence[SublayerPlan]  # attention, then an MLP or experts, each with a norm before it
    embedding_norm: RmsNorm
    state_norm: RmsNorm
    joining: str  # the projection from those two, side by side
    final_norm: RmsNorm
    is_declared: bool  # by the config, which counts only while the files cannot be seen
    prefix: str | None = None  # of every name, if it is not the decoder's

    @classmethod
    def after_last_layer(
        cls, config: PreTrainedConfig, layer: Sequence[SublayerPlan]
    ) -> "MtpLayout":
        """DeepSeek's way: it is stored as one more layer of the decoder."""
        index = config.num_hidden_layers
        is_declared = bool(getattr(config, "num_nextn_predict_layers", 0))
        embedding, state, final = (
            RmsNorm(f"layers.{index}.{name}", config.rms_norm_eps)
            for name in ("enorm", "hnorm", "shared_head.norm")
        )
        return cls(layer, embedding, state, f"layers.{index}.eh_proj", final, is_declared)

    def is_in(self, weights: Weights, model: Architecture) -> bool:
        norms = (self.final_norm, *(part.before for part in self.layer))
        names = [self.joining, *(norm.name for norm in norms if norm)]
        prefixes = [self.prefix] if self.prefix else [prefix for prefix, _ in model.layouts]
        return any(all(f"{p}{name}.weight" in weights for name in names) for p in prefixes)


class MtpPlan(HeadPlan):
    title = "the checkpoint's multi-token-prediction head"

    def __init__(self, layout: MtpLayout, model: Architecture) -> None:
        attention, mlp = layout.layer
        if isinstance(attention.body, AttentionPlan):
            attention = replace(attention, body=replace(attention.body, stores_alone=True))
        self._layout = replace(layout, layer=[attention, mlp])
        self.hidden, self.taps = model.config.hidden_size, [len(model.sublayers)]

    def needs(self, hidden: int, division: Division) -> Sequence[Needs]:
        joining = (*joining_shape(hidden, 2 * hidden, division), self._layout.joining)
        own = Needs([joining], activations=4 * hidden, plain_bytes=5 * 4 * hidden)
        needs = [*(part.body.needs(hidden, division) for part in self._layout.layer), own]
        return [self._under_own_names(each) for each in needs]

    def _under_own_names(self, needs: Needs) -> Needs:
        """Quantized checkpoints often leave the head in floats."""
        prefix = self._layout.prefix or ""
        matrices = [(shape[0], shape[1], prefix + "".join(shape[2:])) for shape in needs.matrices]
        return replace(needs, matrices=matrices)

    def load(self, slices: Slices, ends: ModelEnds, collective: Collective) -> HeadLayer:
        try:
            return self._load(slices, ends, collective)
        except SetupError as error:  # as when a model was pruned, and its head was not
            raise SetupError(f"{error}; --speculation off runs without {self.title}") from None

    def _load(self, slices: Slices, ends: ModelEnds, collective: Collective) -> HeadLayer:
        layout, normed = self._layout, slices.kernels.add_rms_norm
        slices = replace(slices, prefix=layout.prefix or slices.prefix)
        attention, mlp = layout.layer
        assert attention.before
        assert mlp.before
        embedding_norm, state_norm, attention_norm = (
            norm.load(slices)
            for norm in (layout.embedding_norm, layout.state_norm, attention.before)
        )
        join = load_joining(slices, layout.joining, 2 * self.hidden, collective)

        def enter(token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
            embeddings = normed(ends.embed(token_ids), None, embedding_norm)
            residual = join(torch.cat([embeddings, normed(states, None, state_norm)], 1))
            return residual, normed(residual, None, attention_norm)

        return HeadLayer(
            fuse=lambda tapped: normed(tapped, None, ends.final_norm),
            enter=enter,
            attention=attention.body.load(slices),
            mlp_norm=mlp.before.load(slices),
            mlp=mlp.body.load(slices),
            final_norm=layout.final_norm.load(slices),
            feeds_back_normed=True,
            logits=ends.logits,
        )
