"""A stage hands on tensors of any size without waiting for the next."""

from contextlib import closing

import pytest
import torch

from shoal.worker.collectives.interface import RankLost
from shoal.worker.collectives.relays import SocketRelay


@pytest.fixture
def ring():
    """Of one stage, which receives what it has sent."""
    with closing(SocketRelay("127.0.0.1", 60)) as relay:
        relay.join(relay.address, 7)
        relay.accept(7, lambda: None)
        yield relay


def test_more_than_a_socket_holds_arrives_whole_and_in_order(ring):
    sizes = [3, 1 << 23, 5, 1 << 16, 1]
    for _ in range(2):
        sent = [torch.randn(size).bfloat16() for size in sizes]
        for tensor in sent:
            ring.send(copy := tensor.clone())
            copy.zero_()
        for tensor in sent:
            ring.receive(received := torch.empty_like(tensor))
            assert torch.equal(received, tensor)


def test_a_silent_or_lost_neighbour_is_named(ring):
    ring.set_timeout(0.05)
    with pytest.raises(RankLost, match="rank 7 did not answer"):
        ring.receive(torch.empty(1))
    ring.close()
    with pytest.raises(RankLost, match="rank 7 is gone"):
        ring.receive(torch.empty(1))
