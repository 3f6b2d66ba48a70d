"""What every rank does between joining its group and its first step, phase by phase."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec
import torch

from shoal.engine.errors import SetupError
from shoal.worker.checks import Check, Checks
from shoal.worker.collectives import symmetric_memory
from shoal.worker.collectives.distributed import DistributedCollective
from shoal.worker.collectives.interface import Collective, RankLost
from shoal.worker.collectives.symmetric_memory import OneShotSum, joined_by_nvlink
from shoal.worker.collectives.trials import try_exchanges, try_one_shot
from shoal.worker.devices.availability import is_switched_on
from shoal.worker.devices.cpu import Device
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks import choices, phases
from shoal.worker.ranks.peers import Peers
from shoal.worker.ranks.phases import StartPhase
from shoal.worker.ranks.rank import Rank, StageReport
from shoal.worker.ranks.readiness import announce_loaded
from shoal.worker.ranks.roll_call import RollCall
from shoal.worker.ranks.spec import RankSpec
from shoal.worker.ranks.stage_links import StageLinks

SUM = "sum over ranks"
ONE_SHOT_SUM = "one-shot sum"
STEP_TIMEOUT_S = 300.0
MEETING_TIMEOUT_S = 30.0


class CannotOpen(SetupError):
    """A rank could not open new weights."""


def replaced(checks: list[list[Check]]) -> list[str]:
    """The parts that failed on any rank."""
    return sorted({check.name for own in checks for check in own if check.fault})


class RankStart:
    """A lone rank has no `roll_call`, and works on the caller's thread."""

    checks: list[list[Check]]  # of every rank
    kernels_names: list[str]

    def __init__(
        self,
        spec: RankSpec,
        device: Device,
        collective: Collective,
        roll_call: RollCall | None,
        progress: Callable[[str], object] = lambda _: None,
    ) -> None:
        self._spec, self._device, self._collective = spec, device, collective
        self._roll_call, self._progress, self._own_checks = roll_call, progress, Checks()
        self._rank: Rank | None = None
        self.links: StageLinks | None = None
        self.sums_in_one_shot = False

    def run(self, open_checkpoint: Callable[[], Checkpoint], cleanup: ExitStack) -> None:
        if self._roll_call:
            self._prove_group(cleanup)
        cleanup.callback(self._close_rank)
        self._load(self._fetch(open_checkpoint))
        if loaded := announce_loaded():
            cleanup.enter_context(loaded)

    def run_again(self, spec: RankSpec, open_checkpoint: Callable[[], Checkpoint]) -> None:
        """Replace the rank. After `CannotOpen`, which all ranks raise, the old one remains."""
        opened: list[Checkpoint] = []

        def attempt() -> str | None:
            try:
                opened.append(open_checkpoint())
            except (SetupError, OSError) as error:
                return str(error)
            return None

        self._catch_up()
        faults = self._all(phases.FETCHING, attempt)
        self._set_timeout(STEP_TIMEOUT_S)
        for rank, fault in enumerate(faults):
            if fault:
                raise CannotOpen(f"on rank {rank}: {fault}" if rank else fault)
        self.unload()
        self._spec = spec
        self._load(opened.pop())

    def unload(self) -> None:
        """Returns once every rank has given its memory back."""

        def let_go() -> None:
            self._close_rank()
            self._rank = None
            self._device.give_back_memory()

        self._catch_up()
        self._all(phases.UNLOADING, let_go)
        self._set_timeout(STEP_TIMEOUT_S)

    @property
    def rank(self) -> Rank:
        if (rank := self._rank) is None:
            raise RankLost("the ranks hold no model")
        return rank

    def _catch_up(self) -> None:
        if self._rank is not None:
            self._rank.catch_up()

    def _set_timeout(self, seconds: float) -> None:
        self._collective.timeout_s = seconds
        if self.links:
            self.links.set_timeout(seconds)

    def _close_rank(self) -> None:
        if self._rank is not None:
            self._rank.close()

    def _fetch(self, open_checkpoint: Callable[[], Checkpoint]) -> Checkpoint:
        opened: list[Checkpoint] = []

        def fetch() -> choices.Choices:
            opened.append(open_checkpoint())
            return choices.of_files(opened[0]) if self._roll_call else {}

        choices.require_same(self._all(phases.FETCHING, fetch))
        return opened[0]

    def _load(self, checkpoint: Checkpoint) -> None:
        settings = self._spec.settings

        def make_rank() -> None:
            parts = (checkpoint, self._device, self._collective, self._own_checks)
            self._rank = Rank(self._spec, *parts, self.links)

        self._all(phases.CHOOSING, make_rank)
        rank = self.rank
        if self._roll_call:
            self._agree_before_loading()
        self._progress(
            f"loading {checkpoint.config.model_type} in {settings.dtype} on "
            f"{settings.num_ranks} {settings.device} rank(s): {rank.blueprint.name}, "
            f"{rank.kernels.name} kernels"
        )
        reports = self._all(phases.LOADING, rank.load)
        if self.links:
            heard = msgspec.convert([*filter(None, reports)], list[StageReport])
            self._all(phases.LOADING, partial(rank.hear_stages, heard))
        self._all(phases.SETTLING, rank.settle)
        self._agree_after_steps()
        self.checks = self._gather_checks()
        self.kernels_names = self._all(phases.COMPARING, lambda: rank.kernels.name)
        self._set_timeout(STEP_TIMEOUT_S)
        torch.set_num_threads(rank.threads)  # each thread has its own count

    def _prove_group(self, cleanup: ExitStack) -> None:
        """It takes seconds, so a group that cannot work fails before any weight is read."""
        settings, group, device = self._spec.settings, self._collective, self._device.torch_device
        own = partial(choices.of_installation, settings.device)
        choices.require_same(self._all(phases.COMPARING, own))
        if isinstance(group, DistributedCollective):
            self._all(phases.CONNECTING, group.connect)
        dtype = getattr(torch, settings.dtype)
        self._require(partial(try_exchanges, group, device, dtype))
        self._own_checks.record(SUM)
        if settings.pipeline_parallel > 1:
            links = self._link_stages(cleanup)
            self._require(links.try_relay)
            self._require(partial(try_exchanges, group := links.group, device, dtype))
        if isinstance(group, DistributedCollective) and not group.exact:
            if reason := self._adopt_one_shot(group):
                self._progress(f"every sum over ranks goes through NCCL, as {reason}")
            self.sums_in_one_shot = not reason

    def _require(self, trial: Callable[[], None]) -> None:
        def attempt() -> str | None:
            try:
                trial()
            except ArithmeticError as error:
                return str(error)
            return None

        for rank, fault in enumerate(self._all(phases.SUMMING, attempt)):
            if fault:  # there is nothing simpler to use instead
                raise SetupError(f"on rank {rank} {fault}; {phases.SUMMING.cause}")

    def _link_stages(self, cleanup: ExitStack) -> StageLinks:
        everyone = self._collective
        assert isinstance(everyone, Peers)
        timeout_s = 2 * phases.CONNECTING.limit_s
        self.links = links = StageLinks(self._spec, self._device.torch_device, timeout_s)
        cleanup.callback(links.close)
        offers = self._all(phases.CONNECTING, links.offer)
        self._all(phases.CONNECTING, partial(links.meet, offers, everyone.check))
        return links

    def _adopt_one_shot(self, group: DistributedCollective) -> str | None:
        """All ranks adopt it, or none does. Returns why not."""
        spec, device = self._spec, self._device.torch_device
        if not is_switched_on("SHOAL_ONE_SHOT_SUM"):
            return "SHOAL_ONE_SHOT_SUM is 0"
        is_spread = any(len({place.node for place in own}) > 1 for own in spec.by_stage)
        if is_spread or group.size > symmetric_memory.MAX_RANKS:
            return f"the one-shot sum needs at most {symmetric_memory.MAX_RANKS} GPUs of one node"
        if spec.settings.dtype == "float16":
            return "the one-shot sum has no float16"
        if len(set(self._all(phases.COMPARING, lambda: OneShotSum.meetings))) > 1:
            return "only the first group of a process can set up the one-shot sum"
        made: list[OneShotSum] = []

        def allocate() -> None:
            if joined_by_nvlink([placement.gpu for placement in spec.by_stage[spec.stage]]):
                made.append(OneShotSum(device))

        def meet() -> None:
            made[0].meet(group.open_store(MEETING_TIMEOUT_S), group.rank, group.size)

        failed = f"the {ONE_SHOT_SUM} failed its check"
        if not self._passes_on_all(allocate):
            return failed
        if not all(self._all(phases.COMPARING, lambda: bool(made))):
            return "NVLink does not join all the GPUs"
        trial = partial(try_one_shot, made[0], group, device)
        if not (self._passes_on_all(meet) and self._passes_on_all(trial)):
            return failed
        self._own_checks.record(ONE_SHOT_SUM)
        group.one_shot = made[0]
        return None

    def _passes_on_all(self, step: Callable[[], None]) -> bool:
        """One step of setting up the one-shot sum. Only a failure is recorded."""

        def attempt() -> bool:
            checks = Checks()
            if not (passed := checks.passes(ONE_SHOT_SUM, step, "NCCL")):
                self._own_checks.made += checks.made
            return passed

        return all(self._all(phases.SHARING_MEMORY, attempt))

    def _agree_before_loading(self) -> None:
        """All ranks go without each part that failed on any. What replaces it may fail in turn."""
        left_out: list[str] = []
        while (failed := replaced(self._gather_checks())) != left_out:
            left_out = failed
            self._all(phases.CHOOSING, partial(self.rank.choose_kernels, failed))
        choices.require_same(self._all(phases.COMPARING, partial(choices.of_rank, self.rank)))

    def _agree_after_steps(self) -> None:
        """A GPU's kernels are checked as the trial steps first use them."""
        kernels = self.rank.kernels

        def go_without(failed: list[str]) -> bool:
            before = kernels.name
            kernels.do_without(failed)
            return kernels.name != before

        while any(
            self._all(phases.COMPARING, partial(go_without, replaced(self._gather_checks())))
        ):
            self._all(phases.SETTLING, self.rank.prepare_steps)

    def _gather_checks(self) -> list[list[Check]]:
        plain = msgspec.to_builtins(self._all(phases.COMPARING, lambda: self._own_checks.made))
        return msgspec.convert(plain, list[list[Check]])

    def _all(self, phase: StartPhase, work: Callable[[], object]) -> list[Any]:
        """Every rank's result of `work`."""
        if self._roll_call is None:
            return [work()]
        device = self._device.torch_device
        if self.links:
            self.links.set_timeout(2 * phase.limit_s)

        def on_own_device() -> object:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # each thread has its own current device
            return work()

        return self._roll_call(phase, on_own_device)
