"""A decoder that is a list of sublayers, which the kernels can run as a whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shoal.engine.cache.kinds import State
from shoal.engine.cache.memory_plan import CacheShape, Footprint
from shoal.engine.errors import SetupError
from shoal.engine.plan import Capacity
from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.interface import Collective
from shoal.worker.formats.kv import LeastScales
from shoal.worker.formats.published.scheme import OUTPUT_PROJECTION, Scheme
from shoal.worker.kernels.interface import Decoder, DecoderPass, Kernels, Sublayer
from shoal.worker.kernels.operands import LayerCache, StatePlace
from shoal.worker.loading.renaming import with_replaced
from shoal.worker.loading.weights import Weights
from shoal.worker.models.block_map import BlockMap, Stored
from shoal.worker.models.cache_layout import CacheLayout
from shoal.worker.models.interface import Blueprint, DeviceStep, Model, TwoStageModel
from shoal.worker.models.layer_runs import LayerRun, divide_layers
from shoal.worker.models.rotary import GridTable, Rotary, context_length
from shoal.worker.models.sharding import EMBEDDING, Division, named, split_width
from shoal.worker.models.slices import Slices
from shoal.worker.models.stored_parts import BlockPart
from shoal.worker.models.sublayers.interface import Architecture, Needs, PoolPlaces
from shoal.worker.models.vocabulary import VocabularySlice

_STATE_ALIGNMENT = 64  # floats


class FusedBlueprint(Blueprint):
    name = "fused decoder"
    repeatable = True
    takes_adapters = True
    takes_stages = True

    def __init__(
        self,
        architecture: Architecture,
        settings: EngineSettings,
        scheme: Scheme | None = None,
        beside: Callable[[int, Division], Sequence[Needs]] = lambda hidden, division: (),
    ) -> None:
        """`beside` gives the needs of whatever else shares the ranks and the pool."""
        super().__init__(settings, scheme)
        config, self.architecture = architecture.config, architecture
        self.vocab_size, self.hidden = config.vocab_size, config.hidden_size
        length = context_length(config, settings.max_model_len, self.notes)
        whole = [
            [part.body.needs(self.hidden, division) for part in architecture.sublayers]
            + [*beside(self.hidden, division)]
            for division in map(self.division, range(self.size))
        ]
        self.runs = divide_layers(architecture, whole[0], settings)
        self._needs = [own[run.sublayers] for run in self.runs for own in whole]  # of every rank
        self.rotaries = {needs.rotary for needs in whole[0] if needs.rotary}
        for rotary in self.rotaries:  # it refuses a scaling before any weight is read
            rotary.table(config, 1)
        self.heads = [next(n.heads for n in needs if n.heads) for needs in self._needs]
        caches = [needs.cache.within(length) for needs in whole[0] if needs.cache]
        self.kv_modules = [needs.kv_module for needs in whole[0] if needs.cache]
        stored = [[self._stored(needs) for needs in own if needs.cache] for own in whole]
        self._sizes = [max(each.elements for each in layer) for layer in zip(*stored, strict=True)]
        self.layout = CacheLayout.of(caches, self._sizes)
        self.block_maps = [
            BlockMap.of(self.layout_of(run), own[run.cached]) for run in self.runs for own in stored
        ]
        self.context = CacheShape((*self.layout.groups, *self._state_groups()), length)

    @property
    def has_stages(self) -> bool:
        return len(self.runs) > 1

    def run_of(self, rank: int) -> LayerRun:
        return self.runs[rank // self.size]

    def layout_of(self, run: LayerRun) -> CacheLayout:
        return self.layout.of_stage(run.cached, self._sizes) if self.has_stages else self.layout

    def layers_of(self, rank: int) -> range | None:
        return self.run_of(rank).layers if self.has_stages else None

    def _stored(self, needs: Needs) -> Stored:
        if not needs.has_values and self.settings.kv_cache_dtype == "int8":
            raise SetupError(
                "kv_cache_dtype int8 does not suit latent attention, whose latent and rotary key "
                "differ in size and would share a scale; use fp8"
            )
        return Stored(self.kv_format.width(*needs.kv_shape), needs.has_values)

    def _state_groups(self) -> list[State]:
        """Ranks share their block tables, so a state has the blocks that the neediest takes."""
        size = self.settings.block_size
        blocks = max(
            -(-self.state_bytes(rank) // math.prod(self.pool_shape(rank, 1, size)))
            for rank in range(len(self._needs))
        )
        return [State(blocks)] if blocks else []

    def state_bytes(self, rank: int) -> int:
        return 4 * sum(
            _aligned(part.floats) for needs in self._needs[rank] for part in needs.states
        )

    def kv_shapes(self, rank: int) -> list[tuple[int, int]]:
        return [needs.kv_shape for needs in self._needs[rank] if needs.cache]

    def stored_parts(self, rank: int) -> Iterator[BlockPart]:
        scale = self.settings.block_size * self.kv_format.dtype.itemsize
        cached = [needs for needs in self._needs[rank] if needs.cache]
        layout = self.layout_of(stage := self.run_of(rank))
        for layer, (needs, start) in enumerate(
            zip(cached, self.block_maps[rank].starts, strict=True)
        ):
            heads = needs.heads.kv if needs.heads and needs.has_values else range(1)
            unit = scale * self.kv_format.width(1, needs.kv_shape[1])
            for part in range(1 + needs.has_values):
                offset = scale * start + part * unit * len(heads)
                name = (stage.cached.start + layer, part)
                yield BlockPart(layout.group_of(layer), name, offset, unit, heads)
        start = 0
        for number, state in enumerate(
            (part for needs in self._needs[rank] for part in needs.states), stage.first_state
        ):
            offset, start = 4 * start, start + _aligned(state.floats)
            for run, (unit, units) in enumerate(state.runs):
                yield BlockPart(len(self.layout.groups), (number, run), offset, 4 * unit, units)
                offset += 4 * unit * len(units)

    def pool_shape(self, rank: int, num_blocks: int, block_size: int) -> tuple[int, int, int]:
        block, itemsize = self.block_maps[rank], self.kv_format.dtype.itemsize
        return block.planes, num_blocks, block_size * block.plane_width * itemsize

    def footprint(self, rank: int) -> Footprint:
        """An adapter is counted by its fullest stage, so every stage has that one's room."""
        in_its_place = range(rank % self.size, len(self._needs), self.size)
        stages = [self._own_footprint(each) for each in in_its_place]
        return replace(stages[rank // self.size], adapters=max(each.adapters for each in stages))

    def _own_footprint(self, rank: int) -> Footprint:
        hidden, needs = self.hidden, self._needs[rank]
        model, run = self.architecture, self.run_of(rank)
        table = (len(split_width(self.vocab_size, self.size)[rank % self.size]), hidden)
        tables, inputs = [], model.layer_inputs
        if not run.layers.start:
            needs = [*needs, inputs.needs(hidden, own_tokens=table[0])] if inputs else needs
            tables = named(EMBEDDING, table) + named(OUTPUT_PROJECTION, table) * (not model.tied)
        # What a stage takes and gives, and the copies that are on their way.
        handed = 4 * (hidden + (inputs.total_width if inputs else 0)) * self.has_stages
        norms = sum(bool(p.before) + bool(p.after) for p in model.sublayers[run.sublayers]) + 1
        floats = self.dtype.itemsize * sum(each.float_elements for each in needs)
        footprint = self._footprint(
            rank,
            matrices=[*tables, *(shape for each in needs for shape in each.matrices)],
            plain_bytes=4 * hidden * norms + floats + sum(each.plain_bytes for each in needs),
            activations=4 * hidden + handed + 2 * max(each.activations for each in needs),
            per_position=4 * sum(rotary.width for rotary in self.rotaries),
        )
        spare = max(each.spare_bytes for each in needs)
        return replace(footprint, runtime=footprint.runtime + spare)

    def load(self, weights: Weights, kernels: Kernels, collective: Collective) -> Model:
        return FusedDecoder(self, weights, kernels, collective)


class FusedDecoder(TwoStageModel):
    """In a pipeline the first stage has both tables, so that tied ones are held once."""

    def __init__(
        self, blueprint: FusedBlueprint, weights: Weights, kernels: Kernels, collective: Collective
    ) -> None:
        self._blueprint, self._kernels, self._collective = blueprint, kernels, collective
        self._architecture = model = blueprint.architecture
        weights = with_replaced(weights, model.renamed)
        self._vocabulary = VocabularySlice(blueprint.vocab_size, kernels, collective)
        last = f"{model.final_norm.name}.weight"
        prefix, head = next((x for x in model.layouts if x[0] + last in weights), model.layouts[0])
        division = blueprint.division(collective.rank)
        slices = partial(
            Slices, weights, blueprint.format, kernels, blueprint.hidden, division, adaptable=True
        )
        self.run, inside, inputs = blueprint.runs[collective.stage], slices(prefix), None
        if not collective.stage:
            self._embedding, self._head = slices().tables(
                [prefix + model.embedding, head], self._vocabulary, tied=model.tied
            )
            inputs = model.layer_inputs
        # transformers rounds it to the model's dtype.
        self._embedding_scale = torch.tensor(model.embedding_scale, dtype=blueprint.dtype).item()
        self._final_norm = model.final_norm.load(inside)
        self._kv_scales = [
            blueprint.kv_format.least_scales(weights, prefix + name)
            for name in blueprint.kv_modules[self.run.cached]
        ]
        self._make_layer_inputs = inputs.load(inside, self._vocabulary) if inputs else None
        self._sublayers = [
            (
                part.before.load(inside) if part.before else None,
                part.body.load(inside),
                part.after.load(inside) if part.after else None,
                part.gain,
                inside.number(part.scale) if part.scale else 1.0,
            )
            for part in model.sublayers[self.run.sublayers]
        ]
        if not collective.stage:
            self._load_beside(inside)

    def attach(self, pool: Tensor, capacity: Capacity) -> None:
        self.layer_inputs = self._room_for_layer_inputs(capacity)
        places = _Places(
            self._blueprint,
            self._collective.stage * self._blueprint.size + self._collective.rank,
            pool,
            capacity,
            self.layer_inputs,
            self._kv_scales,
        )
        self._grid_tables = places.grid_tables
        sublayers = [
            Sublayer(before, place(places), after, gain, scale)
            for before, place, after, gain, scale in self._sublayers
        ]
        final_norm = self._final_norm if self.run is self._blueprint.runs[-1] else None
        self._decode = self._bind(Decoder(sublayers, final_norm), places, capacity)

    def _load_beside(self, slices: Slices) -> None:
        """Read whatever else shares the ranks."""

    def _bind(self, decoder: Decoder, places: PoolPlaces, capacity: Capacity) -> DecoderPass:
        return self._kernels.bind(decoder, self._collective)

    def states(self, step: DeviceStep) -> Tensor:
        return self.run_layers(self.embed(step), step)

    def embed(self, step: DeviceStep) -> Tensor:
        embeddings = self._vocabulary.embed(step.token_ids, self._embedding)
        if self._embedding_scale != 1:
            embeddings *= self._embedding_scale
        if images := step.images:
            embeddings.index_copy_(0, images.rows, images.embeddings)
        if self._make_layer_inputs:
            made = self._make_layer_inputs(step.token_ids, embeddings)
            self.layer_inputs[: len(made)] = made
        return embeddings

    def run_layers(self, hidden: Tensor, step: DeviceStep) -> Tensor:
        """As a `DecoderPass`."""
        if images := step.images:
            for table in self._grid_tables:
                assert images.places is not None
                table.write(images.places)
        return self._decode(hidden, step.batches, step.scored_rows)

    def logits(self, states: Tensor) -> Tensor | None:
        logits = self._vocabulary.logits(states, self._head)
        scale, cap = self._architecture.logit_scale, self._architecture.logit_cap
        if logits is not None and scale != 1:
            logits *= scale
        return self._kernels.soft_cap(logits, cap) if logits is not None and cap else logits

    def _room_for_layer_inputs(self, capacity: Capacity) -> Tensor:
        inputs, kernels = self._architecture.layer_inputs, self._kernels
        shape = (capacity.max_batch_tokens, inputs.total_width if inputs else 0)
        with torch.inference_mode(False):  # steps write it in any mode
            return torch.empty(shape, dtype=kernels.activation_dtype, device=kernels.device)


class _Places:
    """Deals out the pool's layers, in the order that they are asked for."""

    def __init__(
        self,
        blueprint: FusedBlueprint,
        rank: int,
        pool: Tensor,
        capacity: Capacity,
        layer_inputs: Tensor,
        kv_scales: Sequence[LeastScales],
    ) -> None:
        self.layer_inputs, self._kv_scales = layer_inputs, kv_scales
        config, positions = blueprint.architecture.config, capacity.max_model_len
        self._tables = {r: r.table(config, positions).to(pool.device) for r in blueprint.rotaries}
        self.grid_tables: list[GridTable] = []
        if blueprint.tower and (sections := blueprint.tower.traits.rotary_sections):
            for rotary, table in self._tables.items():
                self.grid_tables.append(GridTable(table, sections, capacity.max_batch_tokens))
                self._tables[rotary] = self.grid_tables[-1].table
        self._run = run = blueprint.run_of(rank)
        self._layout, self._pool = blueprint.layout_of(run), pool
        self._block_size = capacity.block_size
        self._dtype, self._block = blueprint.kv_format.dtype, blueprint.block_maps[rank]
        self._state_floats = 0
        self._layers = iter(range(len(self._layout.places)))

    def cache(self, kv_heads: int, owner: int | None = None) -> tuple[LayerCache, int]:
        layer = next(self._layers) if owner is None else owner - self._run.cached.start
        view = self._block.view(self._pool, layer, kv_heads, self._block_size, self._dtype)
        return replace(view, least_scales=self._kv_scales[layer]), self._layout.group_of(layer)

    def state(self, floats: int) -> StatePlace:
        offset = self._state_floats
        self._state_floats += _aligned(floats)
        return StatePlace(self._pool.view(torch.float32), offset)

    def rotary_table(self, rotary: Rotary) -> Tensor:
        return self._tables[rotary]


def _aligned(floats: int) -> int:
    return -(-floats // _STATE_ALIGNMENT) * _STATE_ALIGNMENT
