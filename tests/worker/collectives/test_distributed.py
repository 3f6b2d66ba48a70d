"""Real gloo groups over loopback, with a thread for each rank."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ipaddress import ip_address

import psutil
import pytest
import torch

from shoal.worker.collectives import distributed
from shoal.worker.collectives.distributed import DistributedCollective
from shoal.worker.collectives.interface import RankLost
from shoal.worker.collectives.tcp_links import TcpListener, connect_to_leader


def on_each(ranks, action):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(torch.inference_mode()(action), ranks))


@contextmanager
def group_of(size, leader=None):
    leader = leader or DistributedCollective.create(size, 60)

    def meet(rank):
        if rank:
            return DistributedCollective.join(leader.address, rank, size, 60)
        leader.accept()
        return leader

    ranks = on_each(range(size), meet)
    on_each(ranks, DistributedCollective.connect)
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.close()


@pytest.fixture(scope="module")
def trio():
    with group_of(3) as ranks:
        yield ranks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [0, 1, 301])
def test_sums_run_in_rank_order_whatever_the_batch(trio, dtype, rows):
    parts = torch.randn(3, rows, 97, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = (parts[0].float() + parts[1] + parts[2]).to(dtype)
    for total in on_each(trio, lambda c: c.all_reduce(parts[c.rank].clone())):
        assert torch.equal(total, expected)


def test_the_library_sum_that_gpus_use_by_default(trio, monkeypatch):
    for rank in trio:
        monkeypatch.setattr(rank, "exact", False)
    for total in on_each(trio, lambda c: c.all_reduce(torch.full((2, 3), c.rank + 1.0).T)):
        assert torch.equal(total, torch.full((3, 2), 6.0))


def test_uneven_columns_are_joined_on_rank_0(trio):
    whole, widths = torch.arange(24.0).view(3, 8), [5, 0, 3]
    joined, *others = on_each(
        trio, lambda c: c.gather_columns(whole.split(widths, 1)[c.rank], widths)
    )
    assert torch.equal(joined, whole)
    assert others == [None, None]


def test_broadcast_overwrites_a_strided_tensor(trio):
    tensors = [torch.full((4, 2), rank + 7)[:, 0] for rank in range(3)]
    on_each(trio, lambda c: c.broadcast(tensors[c.rank]))
    assert [x.tolist() for x in tensors] == [[7] * 4] * 3


def test_plans_of_any_size_arrive_in_order(trio):
    plans = [b"", b"step", os.urandom(9_000_000), b"last"]

    def exchange(c):
        return [c.receive_message() if c.rank else c.send_message(plan) for plan in plans]

    assert on_each(trio, exchange)[1:] == [plans, plans]


def test_listeners_keep_to_loopback_and_groups_coexist(trio):
    def listeners():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    before = listeners()
    with group_of(2) as pair:
        opened = listeners() - before
        assert opened
        assert all(ip_address(address.ip).is_loopback for address in opened)
        totals = on_each([*pair, *trio], lambda c: c.all_reduce(torch.ones(1)).item())
        assert totals == [2, 2, 3, 3, 3]


def test_an_idle_follower_outlasts_the_time_out():
    with group_of(2) as (leader, follower), ThreadPoolExecutor(1) as pool:
        follower.timeout_s = 0.05
        plan = pool.submit(follower.receive_message)
        time.sleep(0.3)
        leader.send_message(b"late")
        assert plan.result() == b"late"


@pytest.mark.parametrize("closer", [0, 1])
def test_closing_either_end_wakes_a_waiting_follower(closer):
    with group_of(2) as ranks, ThreadPoolExecutor(1) as pool:
        plan = pool.submit(ranks[1].receive_message)
        time.sleep(0.05)
        ranks[closer].close()
        with pytest.raises(RankLost):
            plan.result(30)


def test_a_silent_rank_times_out_and_ends_the_group():
    with group_of(2) as (leader, _):
        leader.timeout_s = 0.2
        with pytest.raises(RankLost, match="lost touch"):
            leader.all_reduce(torch.ones(4))
        with pytest.raises(RankLost):
            leader.send_message(b"more")


@pytest.mark.parametrize("fault", ["stuck", "gone"])
def test_the_watch_ends_a_group_whose_gpu_work_cannot_finish(monkeypatch, fault):
    monkeypatch.setattr(distributed, "WATCH_INTERVAL_S", 0.01)
    monkeypatch.setattr(distributed, "mark_queue", lambda device: lambda: False)
    with group_of(2) as (leader, follower):
        leader.check()
        if fault == "stuck":
            leader.timeout_s = 0.05
        else:
            follower.close()
        leader._watch()
        with pytest.raises(RankLost, match="did not end" if fault == "stuck" else "rank 1 is gone"):
            leader.check()


def test_a_rank_that_never_joins_is_named():
    with pytest.raises(RankLost, match="rank 1 did not join"):
        DistributedCollective.create(2, 0.1).accept()


def test_a_caller_without_the_secret_is_turned_away():
    leader = DistributedCollective.create(2, 60)
    port = int(leader.address.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), 30) as stranger:
        stranger.sendall(bytes(16) + (1).to_bytes(4))
        with group_of(2, leader) as pair:
            assert stranger.recv(1) == b""
            assert on_each(pair, lambda c: c.all_reduce(torch.ones(1)).item()) == [2, 2]


def test_links_are_in_the_order_of_ranks_whichever_joins_first():
    listener = TcpListener("127.0.0.1")
    followers = [connect_to_leader(listener.address, rank, 60)[0] for rank in (3, 1, 2)]
    links = listener.accept(4, 60, lambda: None)
    assert [link.peer for link in links] == [1, 2, 3]
    for link in *links, *followers:
        link.close()
