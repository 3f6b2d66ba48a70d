"""Solves for the KV pool and the step's size from the memory that there is."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shoal.engine.cache.image_room import ImageBytes, ImageShape, image_room
from shoal.engine.cache.kinds import CacheKind, Cross
from shoal.engine.errors import SetupError
from shoal.engine.plan import Capacity
from shoal.engine.settings import EngineSettings

GIB = 1 << 30

USUAL_FRACTION = {"cpu": 0.8, "cuda": 0.9}
_BATCH_TOKENS = {"cpu": 512, "cuda": 8192}
_TEXT_TOKENS = {"cpu": 2048, "cuda": 16384}  # no stream waits for the steps of an encoder
_SMALLEST_STEP = 16
_SCORED_ROWS = 256
# Unless asked for more, a CPU's pool holds one full context, within these bounds.
_CPU_POOL = (2 * GIB, 8 * GIB)


@dataclass(frozen=True, slots=True)
class Memory:
    """One GPU, or one host within its cgroup's limit, before the replica loads."""

    total: int
    available: int  # with what the replicas that share it already hold
    replicas: int = 1
    name: str = "cpu"  # ranks that give the same name share this memory


@dataclass(frozen=True, slots=True)
class Footprint:
    """What one rank needs, in bytes."""

    weights: int
    per_slot: int  # KV of one token in one block
    per_token: int  # activations at their peak, for each token of a step
    per_row: int  # logits and the sampler's copies, for each scored row
    per_position: int = 0  # tables that grow with the context
    runtime: int = 0  # libraries, drivers and the allocator's slack
    adapters: int = 0  # kept free for those that are loaded later
    measured: int | None = None  # everything but the pool, where the device can profile it
    images: ImageBytes = field(default_factory=ImageBytes)


@dataclass(frozen=True, slots=True)
class CacheShape:
    """What a model's sequences look like to the cache."""

    groups: tuple[CacheKind, ...]
    max_len: int
    extensible: bool = False  # whether `max_model_len` may go past `max_len`
    reads_once: bool = False  # whether every sequence ends in the step that encodes it
    images: ImageShape = field(default_factory=ImageShape)

    @property
    def takes_attachments(self) -> bool:
        return Cross() in self.groups


@dataclass(frozen=True, slots=True)
class MemoryUse:
    """One rank's planned peak, in bytes."""

    weights: int
    kv: int
    activations: int
    logits: int
    runtime: int
    adapters: int = 0
    images: int = 0  # features, and the tower's working memory
    offloaded: int = 0  # of a CPU rank, whose host tier is in the same memory

    @property
    def working(self) -> int:
        extras = self.adapters + self.images + self.offloaded
        return self.activations + self.logits + self.runtime + extras

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.working


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    capacity: Capacity
    usage: tuple[MemoryUse, ...]  # of each rank
    budgets: tuple[int, ...]  # of the memory that each rank is in
    notes: tuple[str, ...]

    @property
    def full_length_requests(self) -> int:
        return self.capacity.num_blocks // _blocks_for(self.capacity, self.capacity.max_model_len)


def format_size(size: float) -> str:
    for unit, name in ((GIB, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if abs(size) >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"


def usable_bytes(memory: Memory, fraction: float, device: str) -> int:
    # A GPU's share is of its whole memory, so that servers given half each get the same
    # whichever starts first. A host's memory is mostly other programs' to begin with.
    if device == "cuda":
        return max(min(int(fraction * memory.total), memory.available - memory.total // 50), 0)
    return int(fraction * memory.available)


def _blocks_for(capacity: Capacity, length: int) -> int:
    return capacity.blocks_for(length, min(capacity.max_attached_len, length))


def plan_memory(
    settings: EngineSettings,
    context: CacheShape,
    footprints: Sequence[Footprint],
    memories: Sequence[Memory],
    step: Capacity | None = None,
) -> MemoryPlan:
    """Fill in what the settings leave open. `footprints` and `memories` have one entry per rank.

    Given the `step` that the footprints were measured with, only the pool is solved for.
    """
    return _Solver(settings, context, footprints, memories).solve(step)


class _Solver:
    def __init__(
        self,
        settings: EngineSettings,
        context: CacheShape,
        footprints: Sequence[Footprint],
        memories: Sequence[Memory],
    ) -> None:
        self.settings, self.context, self.footprints = settings, context, footprints
        self.device = "cuda" if settings.device == "cuda" else "cpu"
        self.fraction = settings.memory_fraction or USUAL_FRACTION[self.device]
        first = {memory.name: memory for memory in reversed(memories)}
        self.memories = [first[memory.name] for memory in memories]
        self.budgets = {name: self._budget(memory) for name, memory in first.items()}
        self.block_bytes = [footprint.per_slot * settings.block_size for footprint in footprints]
        self.length = settings.max_model_len or context.max_len

    def solve(self, step: Capacity | None) -> MemoryPlan:
        if self.length > self.context.max_len and not self.context.extensible:
            raise SetupError(
                f"max_model_len is {self.length}, but the model's context is "
                f"{self.context.max_len} tokens; lower --max-model-len or leave it unset"
            )
        capacity = step or self._choose_step()
        room = self._room(capacity)
        blocks = self._asked_blocks() or min(room, self._useful_blocks(capacity))
        capacity = replace(capacity, num_blocks=blocks)
        if not 0 < blocks <= room:
            raise SetupError(self._shortage(capacity, room))
        capacity = self._fit_length(capacity)
        return MemoryPlan(
            capacity,
            tuple(self._usage(footprint, capacity) for footprint in self.footprints),
            tuple(self.budgets[memory.name] for memory in self.memories),
            tuple(self._notes(capacity)),
        )

    def _budget(self, memory: Memory) -> int:
        share = usable_bytes(memory, self.fraction, self.device) // memory.replicas
        return min(share, self.settings.memory_limit or share)

    def _choose_step(self) -> Capacity:
        """The largest step that leaves the pool what it needs, or else two thirds of the rest."""
        settings = self.settings
        usual = _TEXT_TOKENS if self.context.reads_once else _BATCH_TOKENS
        tokens = settings.max_batch_tokens or usual[self.device]
        rows = max(settings.max_running, _SCORED_ROWS)
        steps = [self._step(tokens, rows)]
        while max(rows, 0 if settings.max_batch_tokens else tokens) > _SMALLEST_STEP:
            rows = max(min(rows, tokens) // 2, _SMALLEST_STEP)
            tokens = settings.max_batch_tokens or max(tokens // 2, _SMALLEST_STEP)
            steps.append(self._step(tokens, rows))
        reach = self._reach(steps[-1])
        steps = [replace(step, max_model_len=reach) for step in steps]
        asked, most = self._asked_blocks(), self._room(steps[-1])
        pool = asked or most
        # A window holds a chunk too, so a smaller one may fit.
        if not self.context.takes_attachments:
            steps = [step for step in steps if _blocks_for(step, self.length) <= pool] or steps
        for step in steps:
            whole = _blocks_for(step, self.length)
            if self._room(step) >= (asked or max(most * 2 // 3, whole if whole <= most else 0)):
                return step
        return steps[-1]

    def _reach(self, step: Capacity) -> int:
        """The longest context to budget tables for. Those of a vast one could fill the memory."""
        if not any(footprint.per_position for footprint in self.footprints):
            return self.length
        asked, most = self._asked_blocks(), self._room(replace(step, max_model_len=2))

        def too_long(length: int) -> bool:
            room = self._room(replace(step, max_model_len=length))
            return room < (asked or most // 2) or _blocks_for(step, length) > (asked or room)

        return max(bisect_left(range(self.length + 1), True, key=too_long) - 1, min(self.length, 2))

    def _step(self, tokens: int, rows: int) -> Capacity:
        attached, text_tokens = 0, tokens * self.context.reads_once
        if self.context.takes_attachments:  # each is encoded whole, in one step
            attached = (
                tokens - 1 if self.settings.max_batch_tokens else min(self.length, 16 * tokens)
            )
            attached = min(attached, self.length)
            tokens = self.settings.max_batch_tokens or tokens + attached
            if attached < 1:
                raise SetupError("a model with an encoder needs --max-batch-tokens of 2 or more")
        size, groups = self.settings.block_size, self.context.groups
        if tokens < (run := self.context.images.longest_run):
            tokens = run + _SMALLEST_STEP
        step = Capacity(0, size, self.length, tokens, min(rows, tokens), groups, attached)
        largest, slots = self._image_room()
        return replace(step, text_tokens=text_tokens, max_image_tokens=largest, feature_slots=slots)

    def _image_room(self) -> tuple[int, int]:
        """The tower is on rank 0."""
        pairs, home = zip(self.footprints, self.memories, strict=True), self.memories[0]
        left = self.budgets[home.name] - sum(own.weights for own, there in pairs if there is home)
        largest = min(self.context.images.max_tokens, self.length)
        return image_room(self.footprints[0].images, largest, left)

    def _usage(self, footprint: Footprint, capacity: Capacity) -> MemoryUse:
        logits = footprint.per_row * capacity.max_scored_rows
        activations = footprint.per_token * capacity.max_batch_tokens
        activations += footprint.per_position * capacity.max_model_len
        features = footprint.images.per_slot * capacity.feature_slots
        if footprint.measured is not None:
            others = footprint.weights + logits + footprint.runtime + features
            activations = max(footprint.measured - others, 0)
        images = features + footprint.images.working(capacity.max_image_tokens)
        kv = footprint.per_slot * capacity.block_size * capacity.num_blocks
        return MemoryUse(
            footprint.weights,
            kv,
            activations,
            logits,
            footprint.runtime,
            footprint.adapters,
            images,
            self.settings.kv_offload.least_memory * (self.device == "cpu"),
        )

    def _rooms(self, capacity: Capacity) -> dict[str, int]:
        """How many blocks each memory has left beside everything else."""
        left, block_bytes = Counter(self.budgets), Counter[str]()
        for footprint, memory in zip(self.footprints, self.memories, strict=True):
            usage = self._usage(footprint, capacity)
            left[memory.name] -= usage.total - usage.kv
            block_bytes[memory.name] += footprint.per_slot * capacity.block_size
        return {name: left[name] // block_bytes[name] for name in self.budgets}

    def _room(self, capacity: Capacity) -> int:
        return min(self._rooms(capacity).values())

    def _asked_blocks(self) -> int | None:
        blocks, kv_memory = self.settings.num_blocks, self.settings.kv_memory
        if kv_memory is None:
            return blocks
        need = (blocks or 1) * max(self.block_bytes)
        if need > kv_memory:
            raise SetupError(
                f"kv_memory is {format_size(kv_memory)}, but {blocks or 1} block(s) take "
                f"{format_size(need)}; raise --kv-memory" + " or lower --num-blocks" * bool(blocks)
            )
        return blocks or kv_memory // max(self.block_bytes)

    def _useful_blocks(self, capacity: Capacity) -> int:
        whole = _blocks_for(capacity, self.length)
        if self.context.reads_once:  # each text of a step has a block of its own, and ends in one
            step = capacity.max_batch_tokens // capacity.block_size + 2 * capacity.max_scored_rows
            return max(whole, step)
        useful = whole * max(self.settings.max_running, _SCORED_ROWS)
        if self.device == "cuda" or self.settings.memory_fraction:
            return useful
        least, most = (size // sum(self.block_bytes) for size in _CPU_POOL)
        if self.settings.max_model_len:
            most = whole
        return min(useful, max(least, min(whole, most)))

    def _fit_length(self, capacity: Capacity) -> Capacity:
        low, high = 0, capacity.max_model_len
        while low < high:
            middle = (low + high + 1) // 2
            fits = _blocks_for(capacity, middle) <= capacity.num_blocks
            low, high = (middle, high) if fits else (low, middle - 1)
        if low < 2:
            raise SetupError(
                f"a pool of {capacity.num_blocks} block(s) cannot hold a request, which takes at "
                f"least {_blocks_for(capacity, 2)}; raise --num-blocks, --kv-memory or "
                "--memory-fraction"
            )
        attached = min(capacity.max_attached_len, low)
        low = attached if self.context.reads_once else low  # gateways cut texts to it
        return replace(capacity, max_model_len=low, max_attached_len=attached)

    def _notes(self, capacity: Capacity) -> list[str]:
        notes = []
        if self.context.reads_once and capacity.max_model_len < self.length:
            notes.append(
                f"texts are limited to {capacity.max_model_len} of the model's {self.length} "
                "tokens, as one step must hold each; raise --max-batch-tokens, and --num-blocks "
                "if it is set"
            )
        elif capacity.max_model_len < self.length:
            need = _blocks_for(capacity, self.length)
            notes.append(
                f"max_model_len is lowered from {self.length} to {capacity.max_model_len}: the "
                f"pool has {capacity.num_blocks} blocks, and the full context takes {need} "
                f"(--kv-memory {-(-need * max(self.block_bytes) >> 20)}MiB)"
            )
        if 0 < capacity.max_attached_len < capacity.max_model_len:
            notes.append(
                f"prompts are limited to {capacity.max_attached_len} tokens, as the encoder reads "
                "each in one step; --max-batch-tokens raises that"
            )
        if capacity.max_image_tokens < min(self.context.images.max_tokens, capacity.max_model_len):
            notes.append(
                f"images are limited to {capacity.max_image_tokens} tokens, for lack of memory; "
                "--image-processor can scale larger ones down"
            )
        if (asked := self.settings.max_batch_tokens) and asked < capacity.max_batch_tokens:
            notes.append(
                f"max_batch_tokens is raised to {capacity.max_batch_tokens}, as this model reads "
                "each image in one step"
            )
        return notes

    def _shortage(self, capacity: Capacity, room: int) -> str:
        rooms = self._rooms(capacity)
        memory = min(self.memories, key=lambda memory: rooms[memory.name])
        capacity = replace(capacity, num_blocks=max(capacity.num_blocks, 1))
        usage = [
            self._usage(footprint, capacity)
            for footprint, other in zip(self.footprints, self.memories, strict=True)
            if other is memory
        ]
        weights, budget = sum(u.weights for u in usage), self.budgets[memory.name]
        if room > 0:
            flag = "--num-blocks" if self.settings.num_blocks else "--kv-memory"
            kv_memory = format_size(room * max(self.block_bytes))
            advice = f"lower {flag} ({room} blocks, or {kv_memory} a rank, would fit)"
        elif weights < budget and self.settings.max_batch_tokens:
            advice = "lower --max-batch-tokens"
        elif self.device == "cuda":
            advice = (
                "raise --tensor-parallel or --pipeline-parallel, use --quantization fp8 or int4"
            )
        else:
            advice = "use --dtype bfloat16 or --quantization int8 or int4, run fewer --replicas"
        advice += ", set --images off" * bool(capacity.max_image_tokens)
        sharing = f", shared by {memory.replicas} replicas" if memory.replicas > 1 else ""
        limit = f"memory fraction {self.fraction:g}, {format_size(memory.available)} available"
        limit, knob = limit + sharing, "--memory-fraction"
        if budget == self.settings.memory_limit:
            limit = knob = "memory_limit"
        return (
            f"not enough memory on {memory.name}: {format_size(sum(u.total for u in usage))} is "
            f"needed ({format_size(weights)} of weights, "
            f"{format_size(sum(u.working for u in usage))} of working memory, "
            f"{format_size(sum(u.kv for u in usage))} for {capacity.num_blocks} KV "
            f"block(s)) and the budget is {format_size(budget)} ({limit}); "
            f"{advice}, or raise {knob}"
        )
