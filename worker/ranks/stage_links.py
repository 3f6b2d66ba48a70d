"""What joins a rank of a pipeline to the others of its stage, and to the stages beside it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from shoal.worker.collectives.distributed import DistributedCollective
from shoal.worker.collectives.interface import Collective, Solo
from shoal.worker.collectives.relays import NcclRelay, Relay, SocketRelay
from shoal.worker.ranks.peers import Peers, create_peers, join_peers
from shoal.worker.ranks.spec import RankSpec

_TRIAL_NUMBERS = 1 << 16

Offer = Sequence[str]  # a rank's relay, and then the transport and address of a group that it leads


class StageLinks:
    """Every rank makes an `offer`, and then all `meet`."""

    relay: Relay

    def __init__(self, spec: RankSpec, device: torch.device, timeout_s: float) -> None:
        self._spec, self._device, self._timeout_s = spec, device, timeout_s
        self._size, self._peers = spec.settings.tensor_parallel, list[Peers]()
        if device.type == "cuda":
            self.relay = NcclRelay(spec.host, timeout_s, device, spec.settings.pipeline_parallel)
        else:
            self.relay = SocketRelay(spec.host, timeout_s)
        self.group: Collective = Solo()

    def offer(self) -> Offer:
        spec = self._spec
        if self._size == 1 or spec.rank % self._size:
            return [self.relay.address]
        members = spec.by_stage[spec.stage]
        transport, peers = create_peers(spec, members, self._device, self._timeout_s)
        self._peers.append(peers)
        return [self.relay.address, transport, peers.address]

    def meet(self, offers: Sequence[Offer], check: Callable[[], None]) -> None:
        spec, size = self._spec, self._size
        if self._peers:
            self._peers[0].accept(check)
        elif size > 1:
            _, transport, address = offers[spec.stage * size]
            self._peers.append(
                join_peers(spec, transport, address, size, self._device, self._timeout_s)
            )
        self.group = self._peers[0] if self._peers else self.group
        for link in self.group.links:  # errors name a rank by its number in the whole replica
            link.peer += spec.stage * size
        self.group.stage = spec.stage
        if isinstance(self.group, DistributedCollective):
            self.group.connect()
        before, after = ((spec.rank + step) % len(offers) for step in (-size, size))
        self._in_turn(
            partial(self.relay.join, offers[before][0], before),
            partial(self.relay.accept, after, check),
        )

    def try_relay(self) -> None:
        """Raises `ArithmeticError`, once it has done its part, if numbers arrive changed."""
        sent = torch.arange(_TRIAL_NUMBERS, dtype=torch.float32, device="cpu")
        own, received = sent.to(self._device), torch.zeros_like(sent, device=self._device)
        self._in_turn(partial(self.relay.receive, received), partial(self.relay.send, own))
        if not torch.equal(received.cpu(), sent):
            raise ArithmeticError("what the stage before it sent came out wrong")

    def set_timeout(self, seconds: float) -> None:
        self.group.timeout_s = seconds
        self.relay.set_timeout(seconds)

    def check(self) -> None:
        self.relay.check()
        for peers in self._peers:
            peers.check()

    def close(self) -> None:
        self.relay.close()
        for peers in self._peers:
            peers.close()

    def _in_turn(self, inward: Callable[[], None], outward: Callable[[], None]) -> None:
        """Each may wait for the neighbour's other one, so the first stage starts the round."""
        for work in (inward, outward) if self._spec.stage else (outward, inward):
            work()
