"""A rank's draft head, with an executor for each of its two passes."""

from dataclasses import dataclass, replace

from torch import Tensor

from shoal.engine.plan import Capacity
from shoal.engine.runner import HeadShape
from shoal.worker.checks import Checks
from shoal.worker.collectives.interface import Collective
from shoal.worker.devices.cpu import Device
from shoal.worker.devices.executor import LoadedRank
from shoal.worker.kernels.interface import Kernels
from shoal.worker.loading.fingerprint import FilesChanged
from shoal.worker.loading.head_files import HeadFiles
from shoal.worker.models.heads.headed import HeadedDecoder
from shoal.worker.models.heads.passes import DraftPass, PlacedHead, StorePass
from shoal.worker.models.interface import Blueprint, Model
from shoal.worker.ranks.spec import RankSpec


@dataclass(slots=True)
class _LoadedPass:
    """A `LoadedRank` whose model is one pass of the head."""

    blueprint: Blueprint
    kernels: Kernels
    collective: Collective
    pool: Tensor
    checks: Checks
    model: Model
    capacity: Capacity


class RankHead:
    def __init__(self, head: PlacedHead, rank: LoadedRank, device: Device) -> None:
        self.shape = HeadShape(head.group, head.capacity.max_scored_rows)
        self.store, self.draft = map(device.executor, _passes(head, rank))


def _passes(head: PlacedHead, rank: LoadedRank) -> tuple[LoadedRank, LoadedRank]:
    shared = (rank.blueprint, rank.kernels, rank.collective, rank.pool, rank.checks)
    one_token_each = replace(head.capacity, max_batch_tokens=head.capacity.max_scored_rows)
    return (
        _LoadedPass(*shared, StorePass(head), head.capacity),
        _LoadedPass(*shared, DraftPass(head), one_token_each),
    )


def open_named_head(spec: RankSpec) -> HeadFiles | None:
    head = HeadFiles.open(spec.settings)
    if head and spec.rank and head.digest() != spec.head_digest:
        raise FilesChanged(f"its copy of the draft_head {head.name!r} is not the same as rank 0's")
    return head


def start_head(rank: LoadedRank, device: Device) -> RankHead | None:
    """Every rank calls this at once, with its pool attached."""
    model = rank.model
    return RankHead(model.head, rank, device) if isinstance(model, HeadedDecoder) else None


def measure_head(rank: LoadedRank, device: Device) -> int:
    """As `Device.measure`, with the head's passes. It also compiles the head's kernels."""
    if not isinstance(rank.model, HeadedDecoder):
        return 0
    return device.measure(rank, *_passes(rank.model.head, rank)) or 0
