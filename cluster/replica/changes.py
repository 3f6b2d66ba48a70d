"""A replica's part in live changes: it examines what is offered, and takes new weights."""

import asyncio
import gc
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress

from shoal.cluster.background import Chores, until
from shoal.cluster.catalog import Catalog, CatalogStore, Edition
from shoal.cluster.replica.host import EngineHost
from shoal.cluster.transport import wire
from shoal.cluster.transport.channel import Channel
from shoal.cluster.transport.explanations import explain
from shoal.engine.errors import InvalidRequest, SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.fingerprint import FilesChanged
from shoal.worker.ranks.starting import CannotOpen
from shoal.worker.startup import RunningEngine
from shoal.worker.updates.examination import examine, hub_name_or_folder, locate

logger = logging.getLogger(__name__)

_LOOK_S = 0.02


def open_as_listed(settings: EngineSettings, catalog: Catalog | None) -> Checkpoint:
    """During an update it prefers the old weights, for the streams of a replica that was lost."""
    own = Checkpoint.open(settings)
    if catalog is None:
        return own
    if catalog.incoming:
        with suppress(SetupError):
            return _with_edition(own, catalog.weights)
    return _with_edition(own, catalog.wanted)


def listed_version(store: CatalogStore, engine: RunningEngine, adapters: Mapping[str, str]) -> int:
    """The first replica writes the catalog, once it has loaded: broken files can be replaced."""
    own = Edition(None, engine.checkpoint.digests[1])
    if store.read() is None:
        examined = {}
        for name, source in adapters.items():
            try:
                examined[name] = engine.examine_adapter(name, source)
            except InvalidRequest as error:
                raise SetupError(f"adapters: {error}") from None
        store.write(Catalog(own, examined))
    catalog = store.read()
    assert catalog is not None
    if catalog.version == 1 and catalog.weights != own:
        raise _other_weights(engine.checkpoint.name)
    return catalog.version


class ChangeDesk:
    """`reopen` has the replica serve its engine's new loop, and `fail` ends the replica."""

    def __init__(
        self,
        host: EngineHost,
        engine: RunningEngine,
        catalog_key: str,
        version: int,
        reopen: Callable[[], None],
        fail: Callable[[str], None],
    ) -> None:
        self._host, self._engine, self._reopen, self._fail = host, engine, reopen, fail
        self._catalog_key, self._version = catalog_key, version
        self._refused: tuple[int, str] | None = None
        self._is_loading = False
        self._released: set[Channel] = set()
        self._one_at_a_time = asyncio.Lock()
        self._chores = Chores()

    def describe(self, snapshot: wire.Snapshot) -> None:
        snapshot.catalog_key, snapshot.refused = self._catalog_key, self._refused
        snapshot.is_loading = self._is_loading

    def hear(self, channel: Channel, message: wire.Change) -> None:
        match message:
            case wire.Examine():
                self._chores.start(self._answer(channel, message))
            case wire.Release():
                self._released.add(channel)
            case wire.Update() if self._is_due(message):
                self._version, self._released = message.version, set()
                self._host.announce("updating", "its streams are ending on the old weights")
                self._chores.start(self._update(message.edition))

    def _is_due(self, order: wire.Update) -> bool:
        """Every gateway sends it, and some have yet to hear of the latest catalog."""
        is_new = order.edition.digest != self._engine.ranks.fingerprint.weights
        return self._host.state == "ready" and order.version >= self._version and is_new

    async def _answer(self, channel: Channel, asked: wire.Examine) -> None:
        try:
            async with self._one_at_a_time:
                found = await asyncio.to_thread(self._examine, asked)
        except Exception as error:
            channel.send(wire.Verdict(asked.question, fault=explain(error)))
        else:
            channel.send(wire.Verdict(asked.question, *found))

    def _examine(self, asked: wire.Examine) -> tuple[str, str]:
        if asked.adapter_name is not None:
            adapter = self._engine.examine_adapter(asked.adapter_name, asked.source)
            return adapter.source, adapter.digest
        current, settings = self._engine.checkpoint, self._engine.ranks.settings
        source = hub_name_or_folder(asked.source, locate(asked.source, current, settings))
        if Checkpoint.open(settings).digests[0] != current.digests[0]:
            raise FilesChanged(
                "the config or tokenizer files that the server started with have changed, so no "
                "replica could be replaced; put them back, or restart the server"
            )
        examine(new := current.with_weights_of(source), settings)
        return source, new.digests[1]

    async def _update(self, edition: Edition) -> None:
        host = self._host
        await until(
            lambda: host.state != "updating" or (host.idle and host.channels <= self._released),
            look_s=_LOOK_S,
        )
        if host.state != "updating":  # it is being drained
            return
        self._is_loading = True
        host.announce("updating", "it is loading new weights")
        try:
            async with self._one_at_a_time:
                fault = await asyncio.to_thread(self._load, edition)
        except Exception as error:
            logger.exception("New weights could not be loaded")
            self._fail(f"it could not load new weights: {explain(error)}")
            return
        self._is_loading, self._refused = False, (self._version, fault) if fault else None
        if host.state == "updating":
            self._reopen()

    def _load(self, edition: Edition) -> str | None:
        """Returns why it has kept the old weights, if it has."""
        engine, fault = self._engine, None
        try:
            base = engine.checkpoint if edition.source else Checkpoint.open(engine.ranks.settings)
            checkpoint = _with_edition(base, edition)
        except (SetupError, OSError) as error:
            return explain(error)
        engine.pause()
        gc.unfreeze()  # or the old model would never be collected
        try:
            engine.ranks.load(checkpoint)
        except CannotOpen as error:
            fault = explain(error)
        engine.resume()
        gc.collect()
        gc.freeze()
        return fault


def _with_edition(checkpoint: Checkpoint, edition: Edition) -> Checkpoint:
    if edition.source:
        checkpoint = checkpoint.with_weights_of(edition.source)
    if checkpoint.digests[1] != edition.digest:
        raise _other_weights(edition.source or checkpoint.name)
    return checkpoint


def _other_weights(source: str) -> FilesChanged:
    return FilesChanged(
        f"the weights of {source!r} differ from those that this server started with or was given; "
        "put the old files back, or restart the server to serve the new ones"
    )
