"""The fused decoder, with pooling and a recipe's stages in place of its output projection."""

import copy
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from shoal.engine.cache.memory_plan import Footprint
from shoal.engine.errors import SetupError
from shoal.engine.plan import Capacity
from shoal.engine.pooling.marks import ID_MASK
from shoal.engine.pooling.recipe import ClassifierStage, ContrastStage, DenseStage, Recipe
from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.interface import Collective
from shoal.worker.formats.published.scheme import Scheme
from shoal.worker.kernels.bodies import Attention
from shoal.worker.kernels.interface import Decoder, DecoderPass, Kernels, Sublayer
from shoal.worker.loading.weights import Weights
from shoal.worker.models.block_map import BlockMap
from shoal.worker.models.families import architecture_of
from shoal.worker.models.fused import FusedBlueprint, FusedDecoder
from shoal.worker.models.interface import DeviceStep, Model
from shoal.worker.models.slices import Slices
from shoal.worker.models.sublayers.attention import AttentionPlan
from shoal.worker.models.sublayers.interface import Architecture, PoolPlaces
from shoal.worker.models.sublayers.mixture import MixturePlan
from shoal.worker.models.sublayers.mlp import MlpPlan
from shoal.worker.pooling.contrast import load_contrast
from shoal.worker.pooling.pooling import pool
from shoal.worker.pooling.stages import count_weights, load_stages
from shoal.worker.pooling.whole_texts import (
    for_vectors,
    scratch_layout,
    scratch_shape,
    text_length,
    window_bias,
)


def decoder_blueprint(
    config: PreTrainedConfig, recipe: Recipe, settings: EngineSettings, scheme: Scheme | None
) -> "PooledBlueprint | None":
    """None for a model that is not on the fused path."""
    if getattr(config, "use_bidirectional_attention", False) and config.model_type != "gemma3_text":
        raise SetupError(f"use_bidirectional_attention is not supported for {config.model_type}")
    causal = copy.copy(config)  # the families describe only those
    vars(causal).update(is_causal=True, use_bidirectional_attention=False)
    architecture = architecture_of(causal)
    return PooledBlueprint(architecture, recipe, settings, scheme) if architecture else None


class PooledBlueprint(FusedBlueprint):
    name = "pooled decoder"
    generates = False

    def __init__(
        self, model: Architecture, recipe: Recipe, settings: EngineSettings, scheme: Scheme | None
    ) -> None:
        # Tied to an output projection that no checkpoint has, the embedding is the only table read.
        layouts = [(prefix, "unused") for prefix, _ in model.layouts]
        super().__init__(replace(model, tied=True, layouts=layouts), settings, scheme)
        self.as_saved, self.recipe = model, recipe
        own_head = DenseStage("score", self.hidden, 1, bias=False)
        self.stages = [own_head if each == ClassifierStage() else each for each in recipe.stages]
        length = text_length(recipe, settings, self.context.max_len)
        self.context = replace(self.context, max_len=length)
        if recipe.reads_whole:
            self._share_one_layer_of_kv()

    def _share_one_layer_of_kv(self) -> None:
        if self.has_stages:
            raise SetupError(
                "pipeline_parallel needs an embedder that is causal and pooled by its last token; "
                "use --tensor-parallel"
            )
        bodies = [part.body for part in self.architecture.sublayers]
        is_plain = all(
            body.kv_from is None and not body.chunked
            if isinstance(body, AttentionPlan)
            else isinstance(body, MlpPlan | MixturePlan)
            for body in bodies
        )
        if not is_plain or len({*self.block_maps[0].layers}) > 1:
            raise SetupError(
                f"a {self.architecture.config.model_type} model can only be causal, and pooled by "
                "its last token"
            )
        count = len(self.layout.places)
        self.layout, self.context = scratch_layout(count), scratch_shape(self.context.max_len)
        self.block_maps = [
            BlockMap(own.layers, (0,) * count, 2, own.layers[0].width) for own in self.block_maps
        ]

    def footprint(self, rank: int) -> Footprint:
        own = for_vectors(super().footprint(rank), self.recipe, self.hidden)
        return replace(own, weights=own.weights + self.dtype.itemsize * count_weights(self.stages))

    def load(self, weights: Weights, kernels: Kernels, collective: Collective) -> Model:
        kind = WholeTextDecoder if self.recipe.reads_whole else LastTokenDecoder
        return kind(self, weights, kernels, collective)


class LastTokenDecoder(FusedDecoder):
    """Its texts are prompts like any other: chunked, cached by prefix, and run in graphs."""

    _blueprint: PooledBlueprint

    def _load_beside(self, slices: Slices) -> None:
        model, stages = self._blueprint.as_saved, self._blueprint.stages
        self._contrast = None
        if stages and isinstance(stages[0], ContrastStage):
            self._contrast, stages = load_contrast(stages[0], model, slices), stages[1:]
        self._finish = load_stages(stages, slices)

    def logits(self, states: Tensor) -> Tensor:
        if not len(states):
            return states.new_empty(0, self._blueprint.recipe.width, dtype=torch.float32)
        vectors = states.to(torch.float32, copy=True)
        return self._finish(self._contrast(vectors) if self._contrast else vectors)


class WholeTextDecoder(LastTokenDecoder):
    """For pooling over all tokens, and for attention that goes both ways."""

    capturable = False

    def states(self, step: DeviceStep) -> Tensor:
        marked_ids, texts = step.attached_ids, step.attached
        assert marked_ids is not None
        assert texts is not None
        rows = torch.arange(len(marked_ids), dtype=torch.int32, device=marked_ids.device)
        states = super().states(DeviceStep(marked_ids & ID_MASK, [texts, texts], rows))
        return pool(self._blueprint.recipe.modes, states, marked_ids, texts)

    def _bind(self, decoder: Decoder, places: PoolPlaces, capacity: Capacity) -> DecoderPass:
        if not self._blueprint.recipe.is_causal:
            decoder = replace(decoder, sublayers=[*map(self._both_ways, decoder.sublayers)])
        return super()._bind(decoder, places, capacity)

    def _both_ways(self, sublayer: Sublayer) -> Sublayer:
        if not isinstance(body := sublayer.body, Attention):
            return sublayer
        spec, radius, bias = body.spec, self._blueprint.recipe.radius, None
        if spec.window:
            bias = window_bias(len(spec.kv_head_of), radius or spec.window, self._kernels.device)
        spec = replace(spec, causal=False, window=None, relative_bias=bias)
        return replace(sublayer, body=replace(body, spec=spec))
