"""The ranks of one replica, as the engine sees them: something that runs plans."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal.engine.errors import SetupError
from shoal.engine.images.placed import PlacedImage
from shoal.engine.plan import Ints, StepPlan
from shoal.engine.scheduling.image_queue import ImageWork
from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.interface import Collective, RankLost, Solo
from shoal.worker.devices.availability import require_cuda
from shoal.worker.devices.choice import open_device
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.fingerprint import Fingerprint, digest_of
from shoal.worker.loading.head_files import HeadFiles
from shoal.worker.models import decide
from shoal.worker.models.interface import Tower
from shoal.worker.ranks import phases
from shoal.worker.ranks.announcing import announce_start, dtype_note
from shoal.worker.ranks.commands import (
    CopyBlocks,
    DraftWithHead,
    FinishStep,
    Load,
    Order,
    RankCommand,
    RunStep,
    StoreForHead,
    Unload,
    encode_command,
)
from shoal.worker.ranks.launch import ChildProcesses, Launcher
from shoal.worker.ranks.peers import Peers, create_peers
from shoal.worker.ranks.rank import Rank
from shoal.worker.ranks.roll_call import RankDidNotStart, RollCall
from shoal.worker.ranks.spec import Placement, RankSpec
from shoal.worker.ranks.starting import CannotOpen, RankStart, replaced

_CAUSE_WAIT_S = 30.0  # how long a launcher may take to learn why a follower ended


class RankGroup:
    """A `StagedRunner`. Rank 0 runs in the caller's thread, and the launcher starts the others.

    A lone rank needs no launcher, and takes the CUDA index `gpu`.
    """

    def __init__(
        self,
        settings: EngineSettings,
        checkpoint: Checkpoint,
        *,
        launcher: Launcher | None = None,
        gpu: int = 0,
        replicas_on_host: int = 1,
        progress: Callable[[str], object] | None = None,
    ) -> None:
        self._launcher, self._gpu = launcher or ChildProcesses(), gpu
        self._started: RankStart | None = None
        self.deferred: CopyBlocks | None = None  # to run before the next plan
        self._peers: Peers | None = None
        self._cleanup = ExitStack()
        self._finalizer = weakref.finalize(self, self._cleanup.close)
        self._cleanup.callback(self._launcher.close)
        try:
            start = self._start(
                settings, checkpoint, replicas_on_host, progress or (lambda _: None)
            )
        except BaseException:
            self.close()
            raise
        self._spec = start.rank.spec
        self.settings = self._spec.settings  # with `device` and `dtype` decided
        self._adopt(start, checkpoint)

    def _adopt(self, start: RankStart, checkpoint: Checkpoint) -> None:
        rank, self.checks, self.checkpoint = start.rank, start.checks, checkpoint
        self.deferred = None
        self.ranks, self.threads = rank.peers, rank.threads
        self.memory_plan = rank.memory_plan
        self.capacity = rank.capacity
        self.vocab_size = rank.blueprint.vocab_size
        self.device, self.dtype = rank.kernels.device, rank.kernels.dtype
        self.asynchronous = rank.device.asynchronous
        self.sampling_ops = rank.kernels.sampling_ops
        self.kernels_name = rank.kernels.name
        self.repeatable = rank.repeatable
        self.head = rank.head.shape if rank.head else None
        self.head_digest = rank.spec.head_digest
        self.arithmetic = _numerics(start, on_any_layout=True)
        self.fingerprint = Fingerprint(*checkpoint.digests, _numerics(start))

    def run(self, plan: StepPlan, last_sampled: Tensor | None = None) -> Tensor:
        if self.settings.pipeline_parallel > 1:
            return self.finish(self.launch(plan))
        logits = self._execute(RunStep, plan, last_sampled)
        assert logits is not None
        return logits

    def launch(self, plan: StepPlan) -> int:
        self._execute(RunStep, plan, None)
        return self.leader.stage_steps().num_launched

    @torch.inference_mode()
    def finish(self, number: int) -> Tensor:
        rank = self.leader
        try:
            for link in rank.everyone.links:
                if link.peer < rank.collective.size:
                    link.send(encode_command(FinishStep(number)), rank.everyone.timeout_s)
            logits = rank.stage_steps().finish(number)
        except RankLost as error:
            raise RankLost(self._launcher.failure() or str(error)) from error
        assert logits is not None
        return logits

    @property
    def tower(self) -> Tower | None:
        return self.leader.model.tower

    def encode_image(self, image: PlacedImage, slots: Ints) -> ImageWork:
        assert self.tower is not None
        return self.tower.start(image, slots)

    def store_for_head(self, plan: StepPlan, last_sampled: Tensor | None) -> None:
        self._execute(StoreForHead, plan, last_sampled)

    def draft_with_head(self, plan: StepPlan, last_sampled: Tensor | None) -> Tensor:
        logits = self._execute(DraftWithHead, plan, last_sampled)
        assert logits is not None
        return logits

    @torch.no_grad()
    def _execute(
        self, command: type[RunStep], plan: StepPlan, last_sampled: Tensor | None
    ) -> Tensor | None:
        rank = self.leader
        try:
            if self.deferred:
                self.run_deferred()
            if self._peers is not None:
                self._peers.send_message(encode_command(command.of(plan)))
            return command.executor(rank)(plan, last_sampled)
        except RankLost as error:
            raise RankLost(self._launcher.failure() or str(error)) from error

    def command(self, command: RankCommand) -> None:
        """Run it on every rank. Beside a running engine, go through `between_steps`."""
        rank = self.leader
        self._tell_followers(command)
        command.run(rank)

    def run_deferred(self) -> None:
        copies, self.deferred = self.deferred, None
        if copies:
            self.command(copies)

    def unload(self) -> None:
        """Free the weights and the pool on every rank. No engine may be running."""
        with self._told(Unload()) as start:
            start.unload()

    def load(self, checkpoint: Checkpoint) -> None:
        """Start again in the same processes. No engine may be running.

        After `CannotOpen` nothing has changed. Any other failure leaves a lone rank unloaded, and
        closes a larger group.
        """
        spec = self._spec.model_copy(update=_whereabouts(self.settings, checkpoint))
        with self._told(Load(spec.model_dump_json())) as start:
            start.run_again(spec, lambda: checkpoint)
            self._adopt(start, checkpoint)

    @property
    def is_closed(self) -> bool:
        return self._started is None

    def _tell_followers(self, order: Order) -> None:
        if self._peers is not None:
            self._peers.send_message(encode_command(order))

    @contextmanager
    def _told(self, order: Unload | Load) -> Iterator[RankStart]:
        if (start := self._started) is None:
            raise RankLost("the ranks have been closed")
        try:
            self._tell_followers(order)
            yield start
        except CannotOpen:
            raise
        except BaseException:
            (start.unload if self._peers is None else self.close)()
            raise

    def check(self) -> None:
        """Raise `RankLost` if a rank is gone. Safe from any thread."""
        if self._peers is not None:
            if failure := self._launcher.failure():
                raise RankLost(failure)
            self._peers.check()
            if (start := self._started) and start.links:
                start.links.check()

    def close(self) -> None:
        """End every follower, and wake a step that waits for one. Safe from any thread."""
        self._started = None
        self._finalizer()

    @property
    def leader(self) -> Rank:
        """Not to be kept: new weights bring a new one."""
        if (start := self._started) is None:
            raise RankLost("the ranks have been closed")
        return start.rank

    def _start(
        self,
        settings: EngineSettings,
        checkpoint: Checkpoint,
        replicas_on_host: int,
        progress: Callable[[str], object],
    ) -> RankStart:
        spec = self._leader_spec(settings, checkpoint, replicas_on_host)
        device = open_device(spec.settings.device, spec.placement.gpu)
        collective = self._launch(spec, device.torch_device)
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        if was_rounded := dtype_note(settings, spec.settings, checkpoint):
            progress(was_rounded)
        start = RankStart(spec, device, collective, self._await_followers(), progress)
        start.run(lambda: checkpoint, self._cleanup)
        self._started = start
        announce_start(start, progress)
        return start

    def _leader_spec(
        self, settings: EngineSettings, checkpoint: Checkpoint, replicas_on_host: int
    ) -> RankSpec:
        size, folder = settings.num_ranks, checkpoint.folder
        settings = decide(settings, checkpoint.config)
        placements = self._launcher.place(size) if size > 1 else [Placement(gpu=self._gpu)]
        if settings.device == "cuda":
            require_cuda()
            here = [p.gpu for p in placements if p.node == placements[0].node]
            if max(here) >= (found := torch.cuda.device_count()):
                raise SetupError(
                    f"{len(here)} rank(s) need a GPU each, but {found} are visible; lower "
                    "--tensor-parallel or --pipeline-parallel, or use --device cpu"
                )
        if size > 1 and folder is None:
            raise SetupError("a model that is already in memory runs on one rank only")
        if head := HeadFiles.open(settings):
            settings = settings.model_copy(update={"draft_head": head.source()})
        return RankSpec(
            settings=settings,
            rank=0,
            placements=tuple(placements),
            replicas_on_host=replicas_on_host,
            **_whereabouts(settings, checkpoint),
            head_digest=head.digest() if head else None,
        )

    def _launch(self, spec: RankSpec, device: torch.device) -> Collective:
        size, timeout_s = len(spec.placements), phases.JOINING.limit_s
        if size == 1:
            return Solo()
        transport, peers = create_peers(spec, spec.placements, device, timeout_s)
        self._peers = peers
        self._cleanup.callback(peers.close)
        self._cleanup.callback(self._launcher.close)  # first, so that nothing waits on a frozen one
        meeting = {"transport": transport, "rendezvous": peers.address}
        self._launcher.start(
            [spec.model_copy(update=meeting | {"rank": rank}) for rank in range(1, size)]
        )
        return peers

    def _await_followers(self) -> RollCall | None:
        if self._peers is None:
            return None
        try:
            self._peers.accept(self._check_launcher)
        except RankLost as error:
            cause = self._launcher.failure() or f"{error}; {phases.JOINING.cause}"
            raise RankDidNotStart(cause) from error
        return RollCall(self._peers, partial(_explain_loss, self._launcher))

    def _check_launcher(self) -> None:
        if failure := self._launcher.failure():
            raise RankLost(failure)


def _explain_loss(launcher: Launcher, error: RankLost) -> str:
    deadline = time.monotonic() + _CAUSE_WAIT_S
    while not (failure := launcher.failure()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return failure or str(error)


def _whereabouts(settings: EngineSettings, checkpoint: Checkpoint) -> dict[str, Any]:
    """The fields of a `RankSpec` by which followers find the same files."""
    folder, origin = checkpoint.folder, checkpoint.origin
    from_hub = not Path(settings.model).expanduser().is_dir()
    return {
        "folder": folder and str(folder),
        "origin": origin and str(origin),
        "commit": origin.name if origin and from_hub else None,
        "new_weights": checkpoint.new_weights,
        "weights_digest": checkpoint.digests[1],
    }


def _numerics(start: RankStart, *, on_any_layout: bool = False) -> str:
    """All that decides the rounding, beside the batch."""
    rank, settings = start.rank, start.rank.spec.settings
    on_gpu = settings.device == "cuda"
    return digest_of(
        (
            settings.dtype,
            settings.quantization,
            on_any_layout or rank.repeatable or settings.tensor_parallel,
        ),
        settings.kv_cache_dtype,
        (settings.device, on_gpu and settings.deterministic),
        (*sorted(set(start.kernels_names)), rank.blueprint.name),
        rank.blueprint.context.max_len,  # which tells LongRoPE's two sets of frequencies apart
        (replaced(start.checks), start.sums_in_one_shot and not on_any_layout),
    )
