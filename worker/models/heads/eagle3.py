"""An EAGLE-3 head: trained apart from the model, on the states of three of its inner layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.sampling.ops import BANNED
from shoal.worker.collectives.interface import Collective
from shoal.worker.formats.interface import Matrix
from shoal.worker.loading.audit import AuditedWeights
from shoal.worker.loading.head_files import HeadFiles
from shoal.worker.models.families import llama
from shoal.worker.models.heads.eagle3_config import Eagle3Config, UnsuitableHead
from shoal.worker.models.heads.interface import (
    HeadLayer,
    HeadPlan,
    ModelEnds,
    Transform,
    joining_shape,
    load_joining,
)
from shoal.worker.models.rotary import Rotary
from shoal.worker.models.sharding import Division, split_width
from shoal.worker.models.slices import Part, Slices
from shoal.worker.models.sublayers.attention import AttentionPlan
from shoal.worker.models.sublayers.interface import Architecture, Needs, NotCovered, RmsNorm
from shoal.worker.models.sublayers.mlp import MlpPlan
from shoal.worker.models.vocabulary import VocabularySlice

# The inverse of `d2t`, and tables that the model's own stand in for.
_SPARE = ("t2d", "d2t", "embed_tokens.weight", "verifier_lm_head.weight", "verifier_norm.weight")


@dataclass(frozen=True, slots=True)
class _OwnRotary(Rotary):
    """The head was trained with the frequencies of its own config, which often differ."""

    config: PreTrainedConfig | None = field(default=None, compare=False)

    def table(self, config: PreTrainedConfig, positions: int) -> Tensor:
        return Rotary.table(self, self.config or config, positions)


class _TwoInputs(Slices):
    """Its attention reads an embedding and a state, side by side."""

    def rows(self, part: Part) -> Matrix:
        return Slices.rows(replace(self, hidden=2 * self.hidden), part)


class Eagle3Plan(HeadPlan):
    def __init__(self, files: HeadFiles, model: Architecture) -> None:
        self._files, self.title = files, f"the EAGLE-3 head {files.name!r}"
        self._config = config = Eagle3Config.read(files.name, files.config, model.config)
        per_layer, uneven = divmod(len(model.sublayers), model.config.num_hidden_layers)
        if uneven:
            raise UnsuitableHead(files.name, "the model's layers differ in their sublayers")
        self.hidden = config.layer.hidden_size
        self.taps = [per_layer * index for index in config.tapped_layers]
        self._model_hidden, self._vocab_size = model.config.hidden_size, model.config.vocab_size
        names = files.weights.shapes if files.weights else {}
        self._name = "layers.0" if "layers.0.hidden_norm.weight" in names else "midlayer"
        self._has_embeddings = self.hidden != self._model_hidden or (
            "embed_tokens.weight" in names and not config.copies_embeddings
        )
        try:
            self._attention, self._mlp = self._describe_layer(config.layer)
        except NotCovered as error:
            raise UnsuitableHead(files.name, f"Shoal's heads do not have {error}") from None

    def _describe_layer(self, config: PreTrainedConfig) -> tuple[AttentionPlan, MlpPlan]:
        is_qwen = config.model_type == "qwen3"
        attention = llama.attention(
            config,
            0,
            name=f"{self._name}.self_attn",
            rotary=_OwnRotary(llama.head_dim(config), config=config),
            window=llama.window_by_type(config, 0) if is_qwen else None,
            bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        weights, norms = self._files.weights, [f"{attention.name}.{side}_norm" for side in "qk"]
        if weights and f"{norms[0]}.weight" in weights:
            attention = replace(attention, head_norms=(self._norm(norms[0]), self._norm(norms[1])))
        mlp = llama.mlp(config, 0, bias=getattr(config, "mlp_bias", False))
        return attention, replace(mlp, name=f"{self._name}.mlp")

    def needs(self, hidden: int, division: Division) -> Sequence[Needs]:
        own, tapped = self.hidden, len(self.taps) * hidden
        attention = self._attention.needs(own, division)
        sizes = [self._config.draft_vocab_size] + [self._vocab_size] * self._has_embeddings
        tables = [(len(split_width(size, division.size)[division.rank]), own) for size in sizes]
        second_input = attention.matrices[0]
        matrices = [second_input, joining_shape(own, tapped, division), *tables]
        plain_bytes = 4 * (4 * own + tapped) + 8 * self._config.draft_vocab_size
        rest = Needs(matrices, activations=tapped + 4 * own, plain_bytes=plain_bytes)
        return [attention, self._mlp.needs(own, division), rest]

    def load(self, slices: Slices, ends: ModelEnds, collective: Collective) -> HeadLayer:
        assert self._files.weights is not None
        weights = AuditedWeights(self._files.weights, slices.kernels.dtype)
        own = replace(slices, weights=weights, hidden=self.hidden, prefix="")
        try:
            layer = self._load(own, ends, collective)
            weights.check_values()
        except SetupError as error:
            raise UnsuitableHead(self._files.name, str(error)) from None
        unknown = [name for name in weights.unused() if name not in _SPARE]
        if unknown and collective.rank == 0:
            raise UnsuitableHead(
                self._files.name, f"Shoal has no place for its {unknown[0]!r:.120}"
            )
        self._files.weights.release()
        return layer

    def _load(self, slices: Slices, ends: ModelEnds, collective: Collective) -> HeadLayer:
        normed, config = slices.kernels.add_rms_norm, self._config
        embed = self._load_embeddings(slices, collective) if self._has_embeddings else ends.embed
        embedding_norm, state_norm, mlp_norm = (
            self._norm(f"{self._name}.{name}").load(slices)
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )

        def enter(token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
            both = normed(embed(token_ids), None, embedding_norm), normed(states, None, state_norm)
            return both[1] if config.norm_before_residual else states, torch.cat(both, 1)

        parts = (slices.weights, slices.format, slices.kernels, slices.hidden, slices.division)
        return HeadLayer(
            fuse=self._load_fusion(slices, collective),
            enter=enter,
            attention=self._attention.load(_TwoInputs(*parts)),
            mlp_norm=mlp_norm,
            mlp=self._mlp.load(slices),
            final_norm=self._norm("norm").load(slices),
            feeds_back_normed=config.norm_output,
            logits=self._load_output(slices, collective),
        )

    def _load_fusion(self, slices: Slices, collective: Collective) -> Transform:
        count, normed = len(self.taps), slices.kernels.add_rms_norm
        width = count * self._model_hidden
        join = load_joining(slices, "fc", width, collective)
        if self._config.norm_before_fc:
            names = ["input_norm"]
        elif self._config.fc_norm:
            names = [f"fc_norm.{index}" for index in range(count)]
        else:
            return join
        norms = [self._norm(name).load(slices, width // len(names)) for name in names]

        def fuse(tapped: Tensor) -> Tensor:
            parts = zip(tapped.tensor_split(len(norms), 1), norms, strict=True)
            return join(torch.cat([normed(x.contiguous(), None, norm) for x, norm in parts], 1))

        return fuse

    def _load_embeddings(self, slices: Slices, collective: Collective) -> Transform:
        vocabulary = VocabularySlice(self._vocab_size, slices.kernels, collective)
        (table,) = slices.tables(["embed_tokens"], vocabulary, tied=False)
        return lambda token_ids: vocabulary.embed(token_ids, table)

    def _load_output(
        self, slices: Slices, collective: Collective
    ) -> Callable[[Tensor], Tensor | None]:
        """It scores only the commonest tokens. `d2t` has how far each lies from the model's id."""
        size = self._config.draft_vocab_size
        vocabulary = VocabularySlice(size, slices.kernels, collective)
        (table,) = slices.tables(["lm_head"], vocabulary, tied=False)
        if size == self._vocab_size:
            return lambda states: vocabulary.logits(states, table)
        token_ids = slices.weights.read("d2t", [size]).long() + torch.arange(size, device="cpu")
        if token_ids.min() < 0 or token_ids.max() >= self._vocab_size:
            raise SetupError("its d2t names a token that the model does not have")
        token_ids = token_ids.to(slices.kernels.device)

        def logits(states: Tensor) -> Tensor | None:
            if (own := vocabulary.logits(states, table)) is None:
                return None
            return own.new_full((len(own), self._vocab_size), BANNED).index_copy_(1, token_ids, own)

        return logits

    def _norm(self, name: str) -> RmsNorm:
        return RmsNorm(name, self._config.layer.rms_norm_eps)
