"""Starts that hang, crawl or disagree. Followers are threads, which share the test's patches."""

import logging
import shutil
import signal
import socket
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.distributed import DistributedCollective
from shoal.worker.collectives.interface import RankLost
from shoal.worker.collectives.links import Link
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.models import decide
from shoal.worker.ranks import choices, errand, follower, phases, roll_call
from shoal.worker.ranks import rank as rank_module
from shoal.worker.ranks.launch import ChildProcesses, run_follower
from shoal.worker.ranks.rank import Rank
from shoal.worker.ranks.spec import Placement
from tests.worker.driver import Driver
from tests.worker.ranks.test_group import start


class Threads:
    """A `Launcher` with a node for each rank."""

    def __init__(self):
        self.threads, self.errors = [], []

    def place(self, size):
        return [Placement(node=f"node-{rank}") for rank in range(size)]

    def start(self, specs):
        self.threads = [threading.Thread(target=self._follow, args=[spec]) for spec in specs]
        for thread in self.threads:
            thread.start()

    def failure(self):
        return next(iter(self.errors), None)

    def close(self):
        pass

    def _follow(self, spec):
        try:
            run_follower(spec)
        except Exception as error:
            self.errors.append(f"rank {spec.rank} ended: {error}")


@pytest.fixture
def launcher(monkeypatch):
    monkeypatch.setattr(roll_call, "BEAT_S", 0.02)
    monkeypatch.setattr(errand, "_PATIENCE_S", 0.05)
    yield (launcher := Threads())
    for thread in launcher.threads:
        thread.join(60)
        assert not thread.is_alive()


@pytest.fixture
def hang(launcher):
    """Blocks until the test ends."""
    over = threading.Event()

    def hang(*_):
        over.wait()
        raise RankLost("the test is over")

    yield hang
    over.set()


def on_rank(monkeypatch, rank, owner, name, instead):
    real = getattr(owner, name)

    def method(self, *args):
        own = self.spec.rank if owner is Rank else self.rank
        return (instead if own == rank else real)(self, *args)

    monkeypatch.setattr(owner, name, method)


def shorten(monkeypatch, name, seconds=1):
    monkeypatch.setattr(phases, name, getattr(phases, name)._replace(limit_s=seconds))


@pytest.mark.parametrize(
    ("phase", "rank", "owner", "method", "cause"),
    [
        ("CONNECTING", 0, DistributedCollective, "connect", "NCCL_SOCKET_IFNAME"),
        ("CONNECTING", 1, DistributedCollective, "connect", "NCCL_SOCKET_IFNAME"),
        ("SUMMING", 1, DistributedCollective, "all_reduce", "NCCL_P2P_DISABLE"),
        ("CHOOSING", 1, Rank, "choose_kernels", "SHOAL_KERNELS"),
        ("SETTLING", 1, Rank, "prepare_steps", "SHOAL_CUDA_GRAPHS"),
    ],
)
def test_a_phase_that_hangs_names_the_rank_its_place_and_a_cause(
    tiny_llama, monkeypatch, launcher, hang, phase, rank, owner, method, cause
):
    shorten(monkeypatch, phase)
    on_rank(monkeypatch, rank, owner, method, hang)
    place = rf"rank {rank} \(in hang at test_starting.py:\d+.*"
    doing = getattr(phases, phase).doing
    with pytest.raises(SetupError, match=f"{place}did not finish {doing} within 1 s; .*{cause}"):
        start(tiny_llama, 2, launcher=launcher)


def test_a_rank_that_never_joins(tiny_llama, monkeypatch, launcher):
    shorten(monkeypatch, "JOINING", 0.2)
    monkeypatch.setattr(launcher, "start", lambda specs: None)
    with pytest.raises(SetupError, match=r"rank 1 did not join within 0.2 s; .*firewall"):
        start(tiny_llama, 2, launcher=launcher)


def test_a_follower_that_fails_to_connect_ends_the_wait_with_its_reason(
    tiny_llama, monkeypatch, launcher, hang
):
    def connect(group):
        if group.rank:
            raise OSError("no such interface")
        hang()

    monkeypatch.setattr(DistributedCollective, "connect", connect)
    with pytest.raises(SetupError, match="rank 1 ended: no such interface"):
        start(tiny_llama, 2, launcher=launcher)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stuck_disk_ends_the_start(tiny_llama, monkeypatch, launcher, hang, rank):
    def load(self):
        if self.spec.rank == rank:
            monkeypatch.setattr(roll_call, "SILENCE_S", 1)
            hang()

    monkeypatch.setattr(Rank, "load", load)
    with pytest.raises(SetupError, match=rf"^rank {rank} .* stood still during loading.*disk"):
        start(tiny_llama, 2, launcher=launcher)


def test_a_frozen_rank_is_named_though_its_socket_is_full(monkeypatch):
    monkeypatch.setattr(roll_call, "BEAT_S", 0.001)
    monkeypatch.setattr(roll_call, "SILENCE_S", 1)
    ours, frozen = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    with frozen, closing(Link(ours, 1)) as link:
        peers = SimpleNamespace(rank=0, size=2, links=[link], check=link.check, close=lambda: None)
        with pytest.raises(SetupError, match=r"^rank 1 .* stood still during loading"):
            roll_call.RollCall(peers)(phases.LOADING, lambda: None)
        assert not link.has_room()


@pytest.mark.parametrize("ending", [SetupError, KeyboardInterrupt])
def test_a_failed_start_stops_rank_0s_loading(tiny_llama, monkeypatch, launcher, ending):
    began, stopped, finished = threading.Event(), threading.Event(), []

    def load(self):
        if self.spec.rank:
            began.wait(60)
            if ending is SetupError:
                raise OSError("the disk is gone")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return
        try:
            deadline = time.monotonic() + 60
            while time.monotonic() < deadline:
                time.sleep(0.02)
                began.set()
                sum(range(100_000))
            finished.append(True)
        finally:
            stopped.set()

    monkeypatch.setattr(Rank, "load", load)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(ending):
            start(tiny_llama, 2, launcher=launcher)
    finally:
        signal.signal(signal.SIGINT, before)
    assert stopped.wait(90)
    assert not finished


def test_a_slow_download_and_a_slow_disk_are_no_hang(tiny_llama, monkeypatch, launcher):
    load, open_checkpoint = Rank.load, follower._open_checkpoint

    def download(spec):
        monkeypatch.setattr(roll_call, "SILENCE_S", 1)
        time.sleep(1.5)  # as it does while other threads fetch the files
        return open_checkpoint(spec)

    def crawl(rank):
        for _ in range(30):
            time.sleep(0.05)
            sum(range(100_000))
        load(rank)

    monkeypatch.setattr(follower, "_open_checkpoint", download)
    on_rank(monkeypatch, 1, Rank, "load", crawl)
    with start(tiny_llama, 2, launcher=launcher) as group:
        assert Driver(group, [[5, 6]]).logits()[0].isfinite().all()


def test_a_wrong_sum_is_refused_before_any_weight_is_read(tiny_llama, monkeypatch, launcher):
    real = DistributedCollective.all_reduce
    on_rank(monkeypatch, 2, DistributedCollective, "all_reduce", lambda *a: real(*a) + 1)
    monkeypatch.setattr(Rank, "load", None)
    with pytest.raises(SetupError, match=r"on rank 2 a sum of .* came out wrong"):
        start(tiny_llama, 3, launcher=launcher)


def test_a_follower_with_other_kernels_is_refused(tiny_llama, monkeypatch):
    class OnPlainTorch(ChildProcesses):
        def start(self, specs):
            with monkeypatch.context() as patch:
                patch.setenv("SHOAL_KERNELS", "reference")
                super().start(specs)

    monkeypatch.setenv("SHOAL_KERNELS", "portable")
    with pytest.raises(SetupError, match=r"kernels.*rank 0 has cpu-portable, and rank 1 has torch"):
        start(tiny_llama, 2, launcher=OnPlainTorch())


def test_other_versions_are_refused_before_the_ranks_connect(tiny_llama, monkeypatch, launcher):
    versions = iter(["2.11", "2.13"])
    monkeypatch.setattr(choices, "installed", lambda name: name != "torch" or next(versions))
    monkeypatch.setattr(DistributedCollective, "connect", None)
    with pytest.raises(SetupError, match=r"differ in the version of torch: .* rank 1 has 2\.1"):
        start(tiny_llama, 2, launcher=launcher)


def test_another_config_on_a_followers_node_is_refused(tiny_llama, tmp_path, monkeypatch, launcher):
    config = shutil.copytree(tiny_llama, tmp_path / "copy") / "config.json"
    config.write_text(config.read_text().replace("2048", "1024"))
    copy = Checkpoint.open(EngineSettings(model=str(config.parent)))
    monkeypatch.setattr(follower, "_open_checkpoint", lambda spec: copy)
    with pytest.raises(SetupError, match=r"the ranks differ in .*config\.json"):
        start(tiny_llama, 2, launcher=launcher)


class Parted(ReferenceKernels):
    """Kernels whose name says which of their two parts they do without."""

    def __init__(self, without):
        super().__init__(torch.device("cpu"), torch.float32)
        self.missing = set()
        self.do_without(without)

    def do_without(self, names):
        self.missing |= {"early", "late"} & set(names)
        self.name = f"without {sorted(self.missing)}"


@pytest.mark.parametrize("part", ["early", "late"])
def test_a_part_that_fails_on_one_rank_is_replaced_on_all(
    tiny_llama, monkeypatch, launcher, caplog, part
):
    """One is checked as the kernels load, and the other in the trial steps."""
    prepared, prepare, choose = {}, Rank.prepare_steps, Rank.choose_kernels

    def check(rank, name):
        def trial():
            if (rank.spec.rank, name) == (2, broken):
                raise ArithmeticError("it gave NaN")

        if name not in rank.kernels.missing and not rank.checks.passes(name, trial, "torch"):
            rank.kernels.do_without([name])

    def choose_kernels(rank, *without):
        choose(rank, *without)
        check(rank, "early")

    def prepare_steps(rank):
        check(rank, "late")
        prepare(rank)
        prepared[rank.spec.rank] = rank.kernels.name

    monkeypatch.setattr(rank_module, "load_kernels", lambda *_, without, **__: Parted(without))
    monkeypatch.setattr(Rank, "choose_kernels", choose_kernels)
    monkeypatch.setattr(Rank, "prepare_steps", prepare_steps)
    broken, lines = None, []
    with start(tiny_llama, 3, launcher=launcher, progress=lines.append) as sound:
        assert "passed its checks: sum over ranks, early, late" in lines
    broken = part
    with caplog.at_level(logging.WARNING), start(tiny_llama, 3, launcher=Threads()) as group:
        assert prepared == dict.fromkeys(range(3), f"without ['{part}']")
        assert [[c.name for c in own if c.fault] for own in group.checks] == [[], [], [part]]
        assert f"{part} failed its check on rank 2, so torch is used: it gave NaN" in caplog.text
        assert group.fingerprint.numerics != sound.fingerprint.numerics
        assert torch.isfinite(Driver(group, [[5, 6]]).logits()[0]).all()


@pytest.mark.parametrize(
    ("stored", "asked", "on_cpu", "on_gpu"),
    [
        (torch.float32, "auto", "float32", "bfloat16"),
        (None, "auto", "float32", "bfloat16"),
        (torch.float16, "auto", "float16", "float16"),
        (torch.float32, "float32", "float32", "float32"),
    ],
)
def test_auto_reaches_a_gpus_tensor_cores(tiny_llama, stored, asked, on_cpu, on_gpu):
    config = Checkpoint.open(EngineSettings(model=tiny_llama)).config
    config.dtype = stored
    for device, expected in ("cpu", on_cpu), ("cuda", on_gpu):
        settings = EngineSettings(model="-", device=device, dtype=asked)
        assert decide(settings, config).dtype == expected
