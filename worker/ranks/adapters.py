"""An `AdapterStore` on a replica's ranks. Rank 0 reads the files, and sends the others the rest."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from shoal.engine.adapters.store import AdapterContent
from shoal.engine.cache.memory_plan import format_size
from shoal.engine.errors import InvalidRequest, Overloaded, SetupError
from shoal.engine.inputs import Adapter
from shoal.worker.adapters import tensors
from shoal.worker.adapters.config import read_adapter_config
from shoal.worker.adapters.copies import AdapterCopies
from shoal.worker.adapters.holder import as_parts
from shoal.worker.adapters.sources import fetch_adapter, weights_file
from shoal.worker.loading.access import hub_access
from shoal.worker.models.fused import FusedBlueprint
from shoal.worker.ranks.commands import DropAdapter, PutAdapter
from shoal.worker.ranks.group import RankGroup

_WIDEST = 8  # bytes in a file for each that a rank holds, as of float32 for a weight in 4 bits


class RankAdapters:
    def __init__(self, ranks: RankGroup, copies: AdapterCopies | None = None) -> None:
        self._ranks, self._copies, self._access = ranks, copies, hub_access()
        self.max_count = ranks.settings.max_adapters
        self.max_bytes = ranks.memory_plan.usage[0].adapters

    def examine(self, name: str, source: str) -> tuple[Adapter, AdapterContent]:
        """On any thread. Raises `InvalidRequest`, with the cause, if it does not suit the model."""
        with _refusing(name):
            return self._examine_and_copy(name, source, None)

    def read(self, adapter: Adapter) -> AdapterContent:
        name, digest = adapter.name, adapter.digest
        if copy := self._copies and self._copies.find(digest):
            with suppress(InvalidRequest), _refusing(name):
                return self._examine(name, str(copy), digest)[1]
        with _refusing(name):
            return self._examine_and_copy(name, adapter.source, digest)[1]

    def install(self, slot: int, content: AdapterContent) -> Iterator[None]:
        for index, part in enumerate(content.parts):
            if index:
                yield
            self._ranks.command(PutAdapter(slot, part))
            if self._ranks.leader.adapters.ran_out:
                raise Overloaded("the device has no memory left for this request's adapter")

    def evict(self, slot: int) -> None:
        self._ranks.command(DropAdapter(slot))

    def _examine_and_copy(
        self, name: str, source: str, digest: str | None
    ) -> tuple[Adapter, AdapterContent]:
        adapter, content = self._examine(name, source, digest)
        if self._copies and (folder := Path(adapter.source)).is_absolute():  # not of the Hub
            self._copies.keep(adapter.digest, folder)
        return adapter, content

    @torch.no_grad()
    def _examine(
        self, name: str, source: str, digest: str | None
    ) -> tuple[Adapter, AdapterContent]:
        ranks, leader = self._ranks, self._ranks.leader
        blueprint, holder = leader.blueprint, leader.adapters
        if not (blueprint.takes_adapters and blueprint.generates):
            raise SetupError(
                "adapters need a decoder that generates text, and not an encoder-decoder or a "
                "model that embeds or reranks; merge it with PEFT's merge_and_unload()"
            )
        if not self.max_count:
            raise SetupError("max_adapters is 0")
        with self._access.applied():
            folder, source = fetch_adapter(source)
        config, path = read_adapter_config(folder), weights_file(folder)
        held = sum(usage.weights + usage.adapters for usage in ranks.memory_plan.usage)
        if (size := path.stat().st_size) > _WIDEST * held:
            raise SetupError(f"its {format_size(size)} are far more than this model's weights")
        pairs, others = tensors.find_pairs(tensors.load_tensors(path), config)
        adapter = Adapter(name, source, tensors.digest_of_pairs(pairs))
        if digest not in (None, adapter.digest):
            raise SetupError("its files have changed since it was loaded; load it again")
        renamed = blueprint.architecture.renamed if isinstance(blueprint, FusedBlueprint) else ()
        factors = tensors.fit_pairs(pairs, holder.catalogue, renamed, ranks.dtype)
        if digest is None:  # later, the model may have been given other weights
            tensors.check_copies(others, ranks.checkpoint.weights)
        num_bytes = holder.num_elements(factors) * ranks.dtype.itemsize
        if num_bytes > self.max_bytes:
            raise SetupError(
                f"it takes {format_size(num_bytes)} of a rank, and adapter_memory is "
                f"{format_size(self.max_bytes)}; raise that to {-(-num_bytes >> 20)}MiB or more"
            )
        return adapter, AdapterContent(num_bytes, as_parts(factors))


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except (SetupError, OSError, RuntimeError) as error:  # torch raises the last for odd tensors
        raise InvalidRequest(f"the adapter {name[:128]!r} cannot be used: {error}") from None
