"""Puts an engine together: ranks, assistants, scheduler and the thread that steps them."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.engine.adapters.residency import Residency
from shoal.engine.decoding.assistant import Assistant
from shoal.engine.decoding.drafting.governor import Governor
from shoal.engine.decoding.drafting.head_passes import HeadPasses
from shoal.engine.decoding.jobs import JobFactory
from shoal.engine.engine import Engine
from shoal.engine.errors import SetupError
from shoal.engine.inputs import Adapter
from shoal.engine.loop import EngineLoop
from shoal.engine.messages import EngineStats, Event
from shoal.engine.pipelined import PipelinedEngine
from shoal.engine.plugins import Registry
from shoal.engine.scheduling.policies import POLICIES, SchedulingPolicy
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.smoothing import Smoothing
from shoal.engine.settings import EngineSettings, KvOffload
from shoal.engine.tiers.tiers import Tiers
from shoal.worker.adapters.copies import AdapterCopies
from shoal.worker.devices.host import threads_per_rank
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.commits import assistant_settings
from shoal.worker.ranks.adapters import RankAdapters
from shoal.worker.ranks.group import RankGroup
from shoal.worker.ranks.launch import ChildProcesses, Launcher
from shoal.worker.ranks.tiers import RankTiers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Each round an assistant recomputes its last partial block, so its blocks are small.
ASSISTANT_POOL: dict[str, Any] = {"block_size": 8, "num_blocks": 2048}
_ASSISTANT_INHERITS = (
    "model",
    "trust_remote_code",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "device",
    "deterministic",
    "memory_fraction",
)
_LAST_STEP_S = 5.0


class RunningEngine:
    """New weights bring a new `loop`, so nothing that the old ones computed can be used."""

    def __init__(
        self,
        ranks: RankGroup,
        start_loop: Callable[[RankGroup, EngineStats | None], EngineLoop],
        assistant_digests: dict[str, str],
        copies: AdapterCopies,
    ) -> None:
        self._copies = copies
        self.ranks, self.assistant_digests = ranks, assistant_digests
        self._start_loop, self.is_closed = start_loop, False
        self.loop = start_loop(ranks, None)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.ranks.checkpoint

    @property
    def adapters(self) -> RankAdapters:
        return RankAdapters(self.ranks, self._copies)

    def examine_adapter(self, name: str, source: str) -> Adapter:
        """It blocks, on any thread. Raises `InvalidRequest` if the model cannot take it."""
        return self.adapters.examine(name, source)[0]

    def retire_adapter(self, digest: str) -> None:
        """Free its memory once it is idle. A request that names it later brings it back."""
        if residency := self.loop.adapters:
            self.loop.between_steps(partial(residency.retire, digest))

    def pause(self) -> None:
        """End the loop, and with it any open request. The ranks may then be loaded or unloaded."""
        self.loop.save_kv()
        self.loop.stop()
        self.loop.join(None)

    def resume(self) -> None:
        self.loop = self._start_loop(self.ranks, self.loop.stats())

    def close(self) -> None:
        self.is_closed = True
        self.loop.save_kv()
        self.loop.stop()
        if self.loop.busy_for_s < _LAST_STEP_S:
            self.loop.join(_LAST_STEP_S)
        self.ranks.close()  # this also wakes a step that is stuck on a rank
        self.loop.join(_LAST_STEP_S)
        self._copies.close()


def start_engine(
    settings: EngineSettings,
    on_events: Callable[[list[Event]], None],
    *,
    launcher: Launcher | None = None,
    replicas_on_host: int = 1,
    progress: Callable[[str], object] | None = None,
    policy: SchedulingPolicy | None = None,
    checkpoint: Checkpoint | None = None,
    adapter_copies: Path | None = None,
) -> RunningEngine:
    """Load the model and start stepping. Raises `SetupError` if the settings cannot work."""
    processors = Registry("logits_processors", settings.logits_processors)
    criteria = Registry("stopping_criteria", settings.stopping_criteria)
    checkpoint = checkpoint or Checkpoint.open(settings)
    tokenizer = checkpoint.tokenizer
    if tokenizer is None and progress:
        progress("the checkpoint has no tokenizer, so it takes and gives only token ids")
    placements = (launcher or ChildProcesses()).place(settings.num_ranks)
    gpu, ranks_here = placements[0].gpu, sum(p.node == placements[0].node for p in placements)
    threads = settings.threads or threads_per_rank(ranks_here * replicas_on_host)
    assistants, digests = {}, {}
    # They load first, so that the model's memory plan sees what they have taken.
    for name, source in settings.assistant_models.items():
        draft = Checkpoint.open(assistant_settings(settings, source))
        assistants[name] = load_assistant(draft, checkpoint, settings, threads, gpu=gpu)
        digests[name] = "_".join(draft.digests)
    ranks = RankGroup(
        settings,
        checkpoint,
        launcher=launcher,
        gpu=gpu,
        replicas_on_host=replicas_on_host,
        progress=progress,
    )
    copies = AdapterCopies(adapter_copies)
    lasting = (settings, policy, processors, criteria, assistants, copies, on_events)
    try:
        return RunningEngine(ranks, partial(_start_loop, *lasting), digests, copies)
    except BaseException:
        ranks.close()
        raise


def _start_loop(
    settings: EngineSettings,
    policy: SchedulingPolicy | None,
    processors: Registry,
    criteria: Registry,
    assistants: Mapping[str, Assistant],
    copies: AdapterCopies,
    on_events: Callable[[list[Event]], None],
    ranks: RankGroup,
    so_far: EngineStats | None,
) -> EngineLoop:
    checkpoint, tokenizer = ranks.checkpoint, ranks.checkpoint.tokenizer
    scheduler = Scheduler(
        ranks.capacity,
        policy or POLICIES[settings.scheduler](),
        max_running=settings.max_running,
        admission_margin=settings.admission_margin,
        prefix_caching=settings.prefix_caching,
        image_encoder=ranks.encode_image,
        stages=settings.pipeline_parallel,
    )
    # On other kernels a draft changes rounding, and the clock would then decide between answers.
    # Whoever names a draft head has asked for that.
    drafts = settings.speculation == "auto" and (ranks.repeatable or settings.draft_head)
    has_stages = settings.pipeline_parallel > 1
    governor = Governor(scheduler, ranks.asynchronous and not has_stages) if drafts else None
    head = HeadPasses(ranks, ranks.head, scheduler.cache.pool) if drafts and ranks.head else None
    factory = JobFactory(
        ranks,
        ranks.device,
        tokenizer,
        processors,
        criteria,
        assistants,
        checkpoint.form,
        governor,
        head,
    )
    scheduler.tiers = tiers = Tiers(
        scheduler.cache, ranks.capacity, RankTiers(ranks), settings.kv_offload
    )
    adapters = Residency(RankAdapters(ranks, copies))
    if has_stages:
        engine: Engine = PipelinedEngine(ranks, scheduler, governor, adapters)
    else:
        engine = Engine(ranks, scheduler, governor, head, adapters)
    scheduler.smoothing = Smoothing(
        settings.wanted_gap_s, engine.times, ranks.device.type, settings.pipeline_parallel
    )
    if so_far:
        engine.count_on_from(so_far)
    return EngineLoop(engine, factory, on_events, tiers)


def load_assistant(
    draft: Checkpoint,
    target: Checkpoint,
    settings: EngineSettings,
    threads: int,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    gpu: int = 0,
) -> Assistant:
    """It runs whole, on rank 0's `threads` and `gpu`. `tokenizer` serves if `draft` has none."""
    tokenizer = draft.tokenizer if tokenizer is None else tokenizer
    if tokenizer is not None and target.tokenizer is not None:
        ours, theirs = target.tokenizer.get_vocab(), tokenizer.get_vocab()
        same_tokens = ours.items() <= theirs.items() or theirs.items() <= ours.items()
    else:
        same_tokens = _vocab_size(draft) == _vocab_size(target)
    if not same_tokens:
        raise SetupError("assistant_model must share the model's tokenizer, and this one does not")
    if draft.form is not target.form:
        raise SetupError("assistant_model and the model must both have an encoder, or neither")
    own = EngineSettings(
        **{name: getattr(settings, name) for name in _ASSISTANT_INHERITS},
        threads=threads,
        speculation="off",
        max_adapters=0,
        kv_offload=KvOffload(memory=0),
        images="off",
        **ASSISTANT_POOL,
    )
    return Assistant(RankGroup(own, draft, gpu=gpu))


def _vocab_size(checkpoint: Checkpoint) -> int:
    return int(checkpoint.config.get_text_config().vocab_size)
