import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch

from shoal.worker.collectives.interface import RankLost
from shoal.worker.collectives.shared_memory import SharedMemoryCollective

pytestmark = pytest.mark.skipif(not SharedMemoryCollective.available(), reason="no C library")

# Followers are forked from one process that has imported torch, which saves seconds for each.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["shoal.worker.collectives.shared_memory"])

FOLLOWER = """
import torch
from shoal.worker.collectives.shared_memory import SharedMemoryCollective
torch.set_num_threads(1)
group = SharedMemoryCollective.join(address, rank, size, 60)
while plan := group.receive_message():
    exec(plan)
"""


@contextmanager
def ranks(size):
    """A leader, and followers that run each plan as Python."""
    with closing(SharedMemoryCollective.create(size, 60)) as leader:
        scopes = [{"address": leader.address, "rank": r, "size": size} for r in range(1, size)]
        followers = [PROCESSES.Process(target=exec, args=(FOLLOWER, scope)) for scope in scopes]
        try:
            for follower in followers:
                follower.start()
            leader.accept()
            yield leader, followers
        finally:
            for follower in followers:
                follower.kill()
                follower.join()


def on_all(leader, code):
    leader.send_message(code.encode())
    exec(code, {"group": leader, "rank": 0, "size": leader.size, "torch": torch})


EXCHANGES = """
def part(rank, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank))

for count in (0, 1, 577, 150_001):  # the last takes several rounds
    expected = sum((part(r, count) for r in range(1, size)), part(0, count))
    assert torch.equal(group.all_reduce(part(rank, count)), expected)
assert group.all_reduce(torch.tensor([[2**40 + 1]])).tolist() == [[size * 2**40 + size]]
assert group.all_reduce(torch.ones(3, dtype=torch.bfloat16)).tolist() == [size] * 3

widths = [20_001, 0, 7, 30_000, 1][:size]
joined = group.gather_columns(part(rank, 5, widths[rank]), widths)
expected = torch.cat([part(r, 5, width) for r, width in enumerate(widths)], 1)
assert torch.equal(joined, expected) if rank == 0 else joined is None
assert torch.equal(group.all_gather_columns(part(rank, 5, widths[rank]), widths), expected)

assert torch.equal(group.broadcast(part(rank, 300, 301).T), part(0, 300, 301).T)
for step in range(200):
    assert group.all_reduce(torch.tensor([float(step)])) == step * size
"""


@pytest.mark.parametrize("size", [2, 5])
def test_every_rank_gets_the_sum_in_rank_order(size):
    with ranks(size) as (leader, followers):
        on_all(leader, EXCHANGES + "#" * 3_000_000)  # a plan far larger than a socket's buffer
        leader.send_message(b"")
        for follower in followers:
            follower.join(30)
            assert follower.exitcode == 0


def test_a_killed_rank_fails_the_others_and_leaves_nothing_behind():
    before = set(Path("/dev/shm").glob("*shoal*"))
    with ranks(3) as (leader, (killed, survivor)):
        leader.check()
        os.kill(killed.pid, signal.SIGSTOP)
        threading.Timer(0.1, killed.kill).start()
        with pytest.raises(RankLost, match="rank 1 is gone"):
            on_all(leader, "group.all_reduce(torch.ones(4))")
        survivor.join(30)
        assert survivor.exitcode == 1
    assert set(Path("/dev/shm").glob("*shoal*")) == before


@pytest.mark.parametrize("code", ["group.all_reduce(torch.ones(4))", "#" * 3_000_000], ids=len)
def test_a_paused_rank_is_not_waited_for_for_ever(code):
    with ranks(2) as (leader, (follower,)):
        leader.timeout_s = 0.2
        os.kill(follower.pid, signal.SIGSTOP)
        with pytest.raises(RankLost, match=r"did not answer within 0\.2 s"):
            on_all(leader, code)


def test_closing_wakes_every_waiter():
    with ranks(2) as (leader, (follower,)), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(leader.all_reduce, torch.ones(4))
        leader.close()
        assert isinstance(waiting.exception(30), RankLost)
        follower.join(30)
        assert follower.exitcode == 1


def test_a_rank_that_never_comes_is_named():
    leader = SharedMemoryCollective.create(2, 0.1)
    with pytest.raises(RankLost, match="rank 1 did not join"):
        leader.accept()
    with pytest.raises(RankLost, match="rank 0 is gone"):
        SharedMemoryCollective.join(leader.address, 1, 2, 0.1)
