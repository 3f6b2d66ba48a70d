"""Ranks as threads of one process, which start far sooner than processes do."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.interface import Collective, RankLost
from shoal.worker.devices.cpu import Device
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks.rank import Rank
from shoal.worker.ranks.spec import Placement, RankSpec


class ThreadCollective(Collective):
    def __init__(self, rank, barrier, posts):
        self.rank, self.size, self._barrier, self._posts = rank, len(posts), barrier, posts

    def _exchange(self, x):
        try:
            self._posts[self.rank] = x.clone()
            self._barrier.wait()
            parts = list(self._posts)
            self._barrier.wait()
        except threading.BrokenBarrierError:
            raise RankLost("another thread failed") from None
        return parts

    def all_reduce(self, x):
        return x.copy_(torch.stack(self._exchange(x)).sum(0))

    def gather_columns(self, x, widths):
        joined = self.all_gather_columns(x, widths)
        return joined if self.rank == 0 else None

    def all_gather_columns(self, x, widths):
        parts = self._exchange(x)
        assert [part.shape[1] for part in parts] == list(widths)
        return torch.cat(parts, 1)

    def broadcast(self, x):
        return x.copy_(self._exchange(x)[0])

    def send_message(self, message):
        raise NotImplementedError

    def receive_message(self):
        raise NotImplementedError

    def close(self):
        self._barrier.abort()


class ThreadRanks:
    """A `Runner` like `RankGroup`."""

    asynchronous = False

    def __init__(self, folder, tensor_parallel=1, dtype="float32", **options):
        options = {"device": "cpu", "threads": 1, "block_size": 4, "num_blocks": 512} | options
        settings = EngineSettings(
            model=str(folder), tensor_parallel=tensor_parallel, dtype=dtype, **options
        )
        checkpoint = Checkpoint.open(settings)
        places = (Placement(),) * tensor_parallel
        barrier, posts = threading.Barrier(tensor_parallel, timeout=120), [None] * tensor_parallel
        self.ranks = []
        for index in range(tensor_parallel):
            spec = RankSpec(settings=settings, rank=index, placements=places)
            rank = Rank(spec, checkpoint, Device(), ThreadCollective(index, barrier, posts))
            rank.load()
            self.ranks.append(rank)
        self._threads = ThreadPoolExecutor(tensor_parallel)
        self._on_all(Rank.settle)
        leader = self.ranks[0]
        self.capacity, self.blueprint = leader.capacity, leader.blueprint
        self.vocab_size, self.sampling_ops = self.blueprint.vocab_size, leader.kernels.sampling_ops
        for rank in self.ranks:
            rank.pool.fill_(255)  # NaN, so that a read of a slot that was never written shows

    def run(self, plan, last_sampled=None):
        return self._on_all(
            lambda rank: rank.execute(plan, last_sampled if rank.spec.rank == 0 else None)
        )

    def _on_all(self, call):
        def guarded(rank):
            try:
                with torch.no_grad():
                    return call(rank)
            except BaseException:
                rank.collective.close()
                raise

        futures = [self._threads.submit(guarded, rank) for rank in self.ranks]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, RankLost))
        return futures[0].result()
