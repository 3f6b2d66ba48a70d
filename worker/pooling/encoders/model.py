"""An encoder on the kernels. A step's texts lie end to end, with no padding."""

from functools import partial

from torch import Tensor

from shoal.engine.cache.memory_plan import Footprint
from shoal.engine.errors import SetupError
from shoal.engine.plan import Capacity
from shoal.engine.pooling.recipe import ClassifierStage, ContrastStage, Recipe
from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.interface import Collective
from shoal.worker.formats.published.scheme import Scheme
from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.encoder_pass import Encoder, EncoderPass
from shoal.worker.kernels.interface import Kernels
from shoal.worker.loading.renaming import with_replaced
from shoal.worker.loading.weights import Weights
from shoal.worker.models.interface import Blueprint, DeviceStep, Model
from shoal.worker.models.sharding import EMBEDDING, named, scaled, split_heads, split_width
from shoal.worker.models.slices import Slices
from shoal.worker.models.vocabulary import VocabularySlice
from shoal.worker.pooling.encoders.embeddings import EncoderEmbeddings
from shoal.worker.pooling.encoders.layers import read_layer, read_norm
from shoal.worker.pooling.encoders.plan import EncoderPlan
from shoal.worker.pooling.pooling import pool
from shoal.worker.pooling.stages import count_weights, load_stages
from shoal.worker.pooling.whole_texts import (
    for_vectors,
    scratch_layout,
    scratch_shape,
    text_length,
)

_OLD_NAMES = (("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias"))


class EncoderBlueprint(Blueprint):
    name = "encoder"
    repeatable = True
    generates = False

    def __init__(
        self, plan: EncoderPlan, recipe: Recipe, settings: EngineSettings, scheme: Scheme | None
    ) -> None:
        super().__init__(settings, scheme)
        config, self.plan, self.recipe = plan.config, plan, recipe
        self.vocab_size, self.hidden = config.vocab_size, config.hidden_size
        self.head_dim = self.hidden // config.num_attention_heads
        self.heads = split_heads(config.num_attention_heads, config.num_attention_heads, self.size)
        self.layout = scratch_layout(1)
        self.context = scratch_shape(text_length(recipe, settings, plan.max_len))
        self.rotaries = {layer.rotary for layer in plan.layers if layer.rotary}
        self.modes, self.stages = recipe.modes, recipe.stages
        match recipe.stages:
            case (ClassifierStage(), *rest):
                self.modes, self.stages = (plan.classifier_mode,), (*plan.classifier, *rest)
            case (ContrastStage(), *_):
                raise SetupError(f"a {config.model_type} model has no next token to score by")

    def kv_shapes(self, rank: int) -> list[tuple[int, int]]:
        return [(len(self.heads[rank].kv), self.head_dim)]

    def footprint(self, rank: int) -> Footprint:
        plan, hidden, division = self.plan, self.hidden, self.division(rank)
        shares = [scaled(own.kv, self.head_dim) for own in self.heads]
        columns = split_width(plan.mlp_width, self.size)
        qkv, up = 3 * len(shares[rank]), (1 + plan.is_gated) * len(columns[rank])
        matrices = named(EMBEDDING, (len(split_width(self.vocab_size, self.size)[rank]), hidden))
        for layer in plan.layers:
            matrices += named(layer.projections[0], (qkv, hidden))
            matrices += named(layer.output, division.merge_shape(hidden, shares))
            matrices += named(layer.up, (up, hidden))
            matrices += named(layer.down, division.merge_shape(hidden, columns))
        tables = bool(plan.positions) * plan.config.max_position_embeddings * hidden
        vectors = len(plan.layers) * (6 * hidden + qkv + up)
        footprint = self._footprint(
            rank,
            matrices,
            self.dtype.itemsize * (tables + count_weights(self.stages)) + 4 * vectors,
            activations=4 * hidden + max(qkv, up) + plan.mlp_width,
            per_position=4 * sum(rotary.width for rotary in self.rotaries),
        )
        return for_vectors(footprint, self.recipe, hidden)

    def load(self, weights: Weights, kernels: Kernels, collective: Collective) -> Model:
        plan, weights = self.plan, with_replaced(weights, _OLD_NAMES)
        prefix = plan.prefix if f"{plan.prefix}{plan.first_norm}.weight" in weights else ""
        division = self.division(collective.rank)
        slices = Slices(weights, self.format, kernels, self.hidden, division, prefix)
        return TextEncoder(self, slices, collective)


class TextEncoder(Model):
    capturable = False

    def __init__(self, blueprint: EncoderBlueprint, slices: Slices, collective: Collective) -> None:
        self._blueprint, self._kernels, self._collective = blueprint, slices.kernels, collective
        self._plan = plan = blueprint.plan
        vocabulary = VocabularySlice(blueprint.vocab_size, slices.kernels, collective)
        self._embeddings = EncoderEmbeddings(plan, slices, vocabulary)
        self._first_norm = read_norm(plan, plan.first_norm, slices)
        self._layers = [read_layer(plan, layer, slices) for layer in plan.layers]
        self._finish = load_stages(blueprint.stages, slices)
        self._wants_first_only = blueprint.modes == ("cls",) and blueprint.recipe.pools_prompt

    def attach(self, pool: Tensor, capacity: Capacity) -> None:
        blueprint, plan, kernels = self._blueprint, self._plan, self._kernels
        shape = (*blueprint.kv_shapes(self._collective.rank)[0], capacity.block_size)
        cache = blueprint.layout.view(pool, 0, *shape, blueprint.kv_format)
        tables = {
            rotary: rotary.table(plan.config, capacity.max_model_len).to(pool.device)
            for rotary in blueprint.rotaries
        }
        layers = [
            place(cache, tables[layer.rotary] if layer.rotary else None)
            for layer, place in zip(plan.layers, self._layers, strict=True)
        ]
        encoder = Encoder(layers, plan.activation, plan.norms_residual, self._wants_first_only)
        self._encode: EncoderPass = partial(encoder.run, kernels, self._collective)
        if isinstance(kernels, CpuKernels) and self._collective.size == 1:
            self._encode = kernels.bind_encoder(encoder) or self._encode

    def forward(self, step: DeviceStep) -> Tensor:
        marked_ids, texts = step.attached_ids, step.attached
        assert marked_ids is not None
        assert texts is not None
        embeddings = self._embeddings(marked_ids, texts)
        x = self._encode(self._kernels.add_layer_norm(embeddings, None, self._first_norm), texts)
        if self._wants_first_only:
            return self._finish(x.float())
        return self._finish(pool(self._blueprint.modes, x, marked_ids, texts))
