"""The whole life of a rank other than 0: it joins the leader, and runs its commands."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from queue import SimpleQueue

from shoal.worker.collectives.interface import RankLost
from shoal.worker.devices.choice import open_device
from shoal.worker.devices.cpu import Device
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.fingerprint import FilesChanged
from shoal.worker.ranks import phases
from shoal.worker.ranks.commands import (
    CopyBlocks,
    Order,
    RankCommand,
    RunStep,
    Unload,
    decode_command,
)
from shoal.worker.ranks.peers import Peers, join_peers
from shoal.worker.ranks.roll_call import RollCall
from shoal.worker.ranks.spec import RankSpec
from shoal.worker.ranks.starting import CannotOpen, RankStart

# Running these never uses the link to rank 0, so a thread may read on meanwhile.
_OF_STEPS = RunStep | CopyBlocks


def follow(spec: RankSpec) -> None:
    device = open_device(spec.settings.device, spec.placement.gpu)
    with closing(_join(spec, device)) as peers, ExitStack() as cleanup:
        start = RankStart(spec, device, peers, RollCall(peers))
        start.run(partial(_open_checkpoint, spec), cleanup)
        commands = (_read_ahead if spec.stage else _read)(peers)
        while True:
            try:
                command = next(commands)
                if isinstance(command, RankCommand):
                    command.run(start.rank)
                    continue
            except RankLost:  # that is how the leader closes the group
                return
            if isinstance(command, Unload):
                start.unload()
                continue
            new = RankSpec.model_validate_json(command.leader_spec)
            new = new.model_copy(update={"rank": spec.rank})
            with suppress(CannotOpen):  # the leader reports it
                start.run_again(new, partial(_open_checkpoint, new))


def _read(peers: Peers) -> Iterator[Order]:
    while True:
        yield decode_command(peers.receive_message())


def _read_ahead(peers: Peers) -> Iterator[Order]:
    """A later stage lags by a few steps, and rank 0 must not wait for it to read their plans.

    Any other command may use the link itself, so reading stops until that one has run.
    """
    unread: SimpleQueue[Order | Exception] = SimpleQueue()

    def read_steps() -> None:
        try:
            for command in _read(peers):
                unread.put(command)
                if not isinstance(command, _OF_STEPS):
                    return
        except Exception as error:
            unread.put(error)

    while True:
        threading.Thread(target=read_steps, name="shoal-commands", daemon=True).start()
        while isinstance(command := unread.get(), _OF_STEPS):
            yield command
        if isinstance(command, Exception):
            raise command
        yield command


def _join(spec: RankSpec, device: Device) -> Peers:
    timeout_s = 2 * phases.JOINING.limit_s  # rank 0 gives up first, as it knows who is missing
    group = (spec.transport, spec.rendezvous, len(spec.placements))
    return join_peers(spec, *group, device.torch_device, timeout_s)


def _open_checkpoint(spec: RankSpec) -> Checkpoint:
    beside_leader = spec.placement.node == spec.placements[0].node
    source = {"revision": spec.commit} if spec.commit else {"model": spec.origin}
    if beside_leader:
        source = {"model": spec.folder}
    # Only the leader reads text, so this node need not have a tokenizer from elsewhere.
    checkpoint = Checkpoint.open(spec.settings.model_copy(update=source | {"tokenizer": None}))
    if spec.new_weights and beside_leader:  # it has opened the very folder that the leader has
        return checkpoint
    if spec.new_weights:
        checkpoint = checkpoint.with_weights_of(spec.new_weights)
    if spec.weights_digest not in (None, checkpoint.digests[1]):
        raise FilesChanged(f"its copy of {spec.settings.model!r} has other weights than rank 0's")
    return checkpoint
