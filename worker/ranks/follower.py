"""The whole life of a rank other than 0: it joins the leader, and runs its commands."""

from contextlib import ExitStack, closing, suppress
from functools import partial

from shoal.worker.collectives.distributed import DistributedCollective
from shoal.worker.collectives.interface import RankLost
from shoal.worker.collectives.shared_memory import SharedMemoryCollective
from shoal.worker.devices.choice import open_device
from shoal.worker.devices.cpu import Device
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.fingerprint import FilesChanged
from shoal.worker.ranks import stages
from shoal.worker.ranks.commands import RankCommand, Unload, decode_command
from shoal.worker.ranks.roll_call import Peers, RollCall
from shoal.worker.ranks.spec import RankSpec
from shoal.worker.ranks.starting import CannotOpen, RankStart


def follow(spec: RankSpec) -> None:
    device = open_device(spec.settings.device, spec.placement.gpu)
    with closing(_join(spec, device)) as peers, ExitStack() as cleanup:
        start = RankStart(spec, device, peers, RollCall(peers))
        start.run(partial(_open_checkpoint, spec), cleanup)
        while True:
            try:
                command = decode_command(peers.receive_message())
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


def _join(spec: RankSpec, device: Device) -> Peers:
    timeout_s = 2 * stages.JOINING.limit_s  # rank 0 gives up first, as it knows who is missing
    arguments = (spec.rendezvous, spec.rank, len(spec.placements), timeout_s)
    if spec.transport == "shared-memory":
        return SharedMemoryCollective.join(*arguments)
    return DistributedCollective.join(
        *arguments, device=device.torch_device, deterministic=spec.settings.deterministic
    )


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
