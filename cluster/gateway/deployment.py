"""The Serve deployment that holds the HTTP and gRPC fronts."""

import asyncio
import gc
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ray import serve

from shoal.cluster.api.telemetry.tracing import start_tracing
from shoal.cluster.background import until
from shoal.cluster.config.model import Config
from shoal.cluster.gateway.hosted import DeployedModel, HostedModel
from shoal.cluster.gateway.serve_backend import ServeView
from shoal.cluster.on_ray import ray_internals
from shoal.cluster.on_ray.site import Site
from shoal.cluster.transport import console
from shoal.cluster.transport.explanations import explain
from shoal.engine.errors import Unavailable

if TYPE_CHECKING:
    from prometheus_client.core import Metric
    from starlette.types import ASGIApp

    from shoal.cluster.api.servers import Servers
    from shoal.cluster.api.service import Service

_LAST_WRITES_S = 2.0
_SHARE_METRICS_S = 2.0
_SLOW_FILES_S = 20.0
_SLOW_MODELS_S = 30.0  # how long the banner waits for the rest, once one model is served
_NOTICE_S = 4.0  # for a balancer's probes to see that a gateway has come, or is going


class Gateway:
    """Listens on its own ports. The fronts are imported late, since only this process runs them."""

    async def __init__(  # type: ignore[misc]
        self,
        config: Config,
        site: Site,
        models: Sequence[DeployedModel],
        variables: Mapping[str, str],
    ) -> None:
        site.settle_in()
        os.environ.update(variables)
        context = serve.get_replica_context()
        self._id = context.replica_id.unique_id
        self._config = config
        self._notice_s = _NOTICE_S if site.console is None else 0.0
        self._servers: Servers | None = None
        self._draining: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._is_up = False
        self._console = await console.Console.open(site.console, self._on_drain)
        await asyncio.to_thread(import_module, "shoal.cluster.api.service")
        view, notice = ServeView(context.app_name), self._console.notice
        self._owner = f"gateway-{self._id}"
        self._tracing = await asyncio.to_thread(start_tracing, self._owner, notice)
        # A checkpoint's own code may need torch, and transformers looks for that only once.
        without_torch = not any(each.config.trust_remote_code for each in models)
        self._models = [
            HostedModel(each, view, notice, without_torch=without_torch) for each in models
        ]
        try:
            await (self._start_reading() if config.models else self._models[0].read_files())
            self._service = self._make_service(site)
            if site.direct:
                from shoal.cluster.api import servers

                self._servers = await servers.Servers.start(
                    self._service, reuse_port=site.share_ports
                )
        except Exception as error:
            self._console.tell(console.StartFailed(explain(error)))
            raise
        gc.freeze()
        self._is_up = True
        self._console.tell(console.GatewayUp())
        announce = self._announce_models if config.models else self._announce_health
        self._tasks.append(asyncio.create_task(announce()))
        if config.gateways > 1:
            self._tasks.append(asyncio.create_task(self._share_metrics()))
        if site.direct:  # KubeRay moves the traffic here as soon as Serve has seen this return
            await asyncio.sleep(self._notice_s)
        else:  # Serve would call `__del__` only after the last stream had ended
            loop = asyncio.get_running_loop()
            ray_internals.when_stopping(lambda: loop.call_soon_threadsafe(self._leave))

    async def check_health(self) -> None:
        for model in self._models:
            model.backend.check()

    async def __del__(self) -> None:
        """Serve awaits this when it redeploys or shuts down."""
        if self._is_up:
            await self._leave()

    async def _start_reading(self) -> None:
        """Returns once each model's files are read or have failed, or the slow have had a while."""
        for model in self._models:
            self._tasks += map(asyncio.create_task, (model.keep_reading(), model.watch()))
        rows = [model.row for model in self._models]
        await until(lambda: all(row.model or row.file_fault for row in rows), _SLOW_FILES_S)

    def _make_service(self, site: Site) -> "Service":
        from shoal.cluster.api.model_table import ModelTable
        from shoal.cluster.api.service import Service

        rows = [model.row for model in self._models]
        return Service(
            self._config,
            ModelTable.of_rows(rows, is_list=bool(self._config.models)),
            owner=self._owner,
            log=self._console.request_line,
            peer_metrics=self._peer_metrics,
            is_proxied=not site.direct,
            tracing=self._tracing,
            log_secret=site.deployment_id,
        )

    async def _announce_health(self) -> None:
        await self._models[0].backend.loaded.wait()
        model = self._service.models.find(None).model
        chosen = model.template.chosen
        formats = chosen.calls_summary, chosen.thinking_summary
        tasks: list[str] = [*self._models[0].row.tasks]
        self._console.tell(console.GatewayHealthy(model.name, tasks, *formats))

    async def _announce_models(self) -> None:
        def all_settled() -> bool:
            return all(model.is_settled for model in self._models)

        await until(lambda: self._service.healthy or all_settled())
        await until(all_settled, _SLOW_MODELS_S)
        lines = [
            console.ModelLine(each.row.name, [*each.row.tasks], each.is_settled, each.row.fault)
            for each in self._models
        ]
        self._console.tell(console.ModelsSettled(lines))

    async def _peer_metrics(self) -> "list[Metric]":
        if self._config.gateways == 1:
            return []
        router = self._models[0].backend.router
        return await router.swap_metrics(self._id, self._service.metrics.snapshot())

    async def _share_metrics(self) -> None:
        while True:
            await self._service.swap_metrics()
            await asyncio.sleep(_SHARE_METRICS_S)

    def _on_drain(self, order: console.Drain) -> None:
        self._draining = self._draining or asyncio.create_task(self._drain(order.timeout_s))

    def _leave(self) -> asyncio.Task[None]:
        self._on_drain(console.Drain(self._config.drain_timeout_s))
        assert self._draining is not None
        return self._draining

    async def _drain(self, timeout_s: float) -> None:
        """Turn unready, let streams finish, and end the rest with an error that invites a retry."""
        self._service.is_leaving, closing = True, None
        if self._notice_s:
            await asyncio.sleep(self._notice_s)
            if self._servers is not None:  # so that clients which keep a connection open another
                closing = asyncio.create_task(self._servers.stop(timeout_s + _LAST_WRITES_S))
        for model in self._models:
            model.backend.stop_admitting()
        await self._wait_until_quiet(timeout_s)
        for model in self._models:
            model.backend.fail_all(Unavailable("the server is shutting down"))
        await self._wait_until_quiet(_LAST_WRITES_S)
        if self._servers is not None:
            await (closing or self._servers.stop(_LAST_WRITES_S))
        if self._tracing is not None:
            await asyncio.to_thread(self._tracing.close)
        self._console.tell(console.Drained())

    async def _wait_until_quiet(self, timeout_s: float) -> None:
        await until(lambda: not self._service.active, timeout_s)


class ProxiedGateway(Gateway):
    """Behind Serve's proxies, which call a gRPC method by its bare name."""

    def __serve_build_asgi_app__(self) -> "ASGIApp":
        from shoal.cluster.api.http.app import create_app
        from shoal.cluster.api.rpc.servicer import Servicer

        self._rpc = Servicer(self._service)
        return create_app(self._service)

    async def Generate(self, request: Any, grpc_context: Any) -> Any:
        return await self._rpc.Generate(request, grpc_context)

    async def GenerateStream(self, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        from shoal.cluster.api.rpc.heartbeats import with_heartbeats

        stream = with_heartbeats(self._rpc.GenerateStream(request, grpc_context), grpc_context)
        async with aclosing(stream) as replies:
            async for reply in replies:
                yield reply

    async def Tokenize(self, request: Any, grpc_context: Any) -> Any:
        return await self._rpc.Tokenize(request, grpc_context)

    async def Embed(self, request: Any, grpc_context: Any) -> Any:
        return await self._rpc.Embed(request, grpc_context)

    async def Rerank(self, request: Any, grpc_context: Any) -> Any:
        return await self._rpc.Rerank(request, grpc_context)

    async def Detokenize(self, request: Any, grpc_context: Any) -> Any:
        return await self._rpc.Detokenize(request, grpc_context)

    async def GetStatus(self, request: Any, grpc_context: Any) -> Any:
        return await self._rpc.GetStatus(request, grpc_context)

    async def DrainReplica(self, request: Any, grpc_context: Any) -> Any:
        return await self._rpc.DrainReplica(request, grpc_context)

    async def LoadAdapter(self, request: Any, grpc_context: Any) -> Any:
        return await self._rpc.LoadAdapter(request, grpc_context)

    async def UnloadAdapter(self, request: Any, grpc_context: Any) -> Any:
        return await self._rpc.UnloadAdapter(request, grpc_context)

    async def UpdateWeights(self, request: Any, grpc_context: Any) -> Any:
        return await self._rpc.UpdateWeights(request, grpc_context)

    async def Check(self, request: Any, grpc_context: Any) -> Any:
        return await self._rpc.Check(request, grpc_context)

    async def Watch(self, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        async with aclosing(self._rpc.Watch(request, grpc_context)) as replies:
            async for reply in replies:
                yield reply
