"""One model in a gateway: its files, its back end, and whether it has failed."""

import asyncio
import itertools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ray.serve.handle import DeploymentHandle

from shoal.cluster.background import in_background, pause_after
from shoal.cluster.config.model import Config
from shoal.cluster.gateway.serve_backend import ServeBackend, ServeView
from shoal.cluster.on_ray.pins import OVERRIDES, TEXT, Pins
from shoal.cluster.on_ray.site import Site
from shoal.cluster.sharing.planning import check_adapter_is_known
from shoal.cluster.transport.explanations import explain

if TYPE_CHECKING:
    from shoal.cluster.api.model import ServedModel

_LOOK_S = 0.2
_TURN_S = 30.0
_READING = threading.Lock()  # transformers imports lazily, which two threads cannot do at once


class DeployedModel(NamedTuple):
    config: Config
    site: Site
    replicas: DeploymentHandle[Any]
    prefill_replicas: DeploymentHandle[Any] | None = None
    refusal: str | None = None  # why it gets no replica at all


class HostedModel:
    """The fronts are imported late, since only a gateway's process runs them."""

    def __init__(
        self,
        deployed: DeployedModel,
        view: ServeView,
        notice: Callable[[str], None],
        *,
        without_torch: bool,
    ) -> None:
        from shoal.cluster.api.model_table import TableRow

        self._deployed, self._without_torch = deployed, without_torch
        config, site, replicas, prefill_replicas, refusal = deployed
        prefix = f"{config.listed_as}: " if config.listed_as else ""
        self._notice: Callable[[str], None] = lambda text: notice(prefix + text)
        self.backend = ServeBackend(config, view, replicas, prefill_replicas, self._notice, site)
        self.row = TableRow(config.names, config.model, self.backend, replica_fault=refusal)
        if refusal:
            self.backend.wants_retry = False

    @property
    def is_settled(self) -> bool:
        """Whether it has loaded or failed."""
        return self.backend.loaded.is_set() or self.row.fault is not None

    async def read_files(self) -> None:
        self.row.model = model = await in_background(self._read)
        self.row.file_fault = None
        self.backend.open(model.name, model.text_digest, model.form)

    async def keep_reading(self) -> None:
        """Until the files can be read."""
        for failures in itertools.count(1):
            try:
                return await self.read_files()
            except Exception as error:
                self.row.file_fault = explain(error)
            await asyncio.sleep(pause_after(failures))

    async def watch(self) -> None:
        """Refuse the model's calls from when every replica has failed until one is ready."""
        row, fleet, told = self.row, self.backend.fleet, ""
        while True:
            states = [
                link.snapshot for link in fleet.links.values() if link.has_answered and link.decodes
            ]
            if fleet.usable():
                row.replica_fault = None
            elif states and all(each.state == "failed" for each in states):
                row.replica_fault = states[0].reason
            if row.fault:
                self.backend.fail_all(row.failure())
                row.was_asked_for &= not (states or row.file_fault or self._deployed.refusal)
            self.backend.wants_retry = row.was_asked_for if row.fault else None
            news = f"FAILED to load: {row.fault}" if row.fault else "ready" * self.is_settled
            if news not in (told, ""):
                self._notice(told := news)
            await asyncio.sleep(_LOOK_S)

    def _read(self) -> "ServedModel":
        from shoal.cluster.api.model import ServedModel
        from shoal.worker.loading.text_files import TextFiles, fetch_model

        config = self._deployed.config
        if config.listed_as:  # downloads take no turns
            check_adapter_is_known(config)
            TextFiles(config, fetch_model(config, weights=False))
        has_turn = _READING.acquire(timeout=_TURN_S)
        try:
            model = ServedModel.load(config, without_torch=self._without_torch)
        finally:
            if has_turn:
                _READING.release()
        digests = {TEXT: model.text_digest, OVERRIDES: model.overrides_digest}
        Pins(self._deployed.site.deployment_id, model.source).claim(digests)
        return model
