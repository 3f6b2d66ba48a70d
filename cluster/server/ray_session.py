"""Brings the application up on Ray and takes it down again, for `shoal serve`. Its calls block."""

import logging
import os
import socket
import sys
from contextlib import chdir, suppress
from dataclasses import replace

from shoal.cluster.config.model import Config
from shoal.cluster.on_ray import ray_internals
from shoal.cluster.server import preflight
from shoal.cluster.server.embedded import EmbeddedNode, private_ray_environment
from shoal.cluster.server.imports import import_quickly
from shoal.cluster.sharing.lineup import Lineup, ListedModel
from shoal.cluster.sharing.survey import Survey
from shoal.cluster.transport.connections import Endpoint
from shoal.engine.errors import SetupError

APPLICATION = "shoal"

_REACH_S = 5.0


class RaySession:
    """Ray is imported late: it reads its settings from the environment as it is imported."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._deployed_at: float | None = None
        self._unused_gpu_note: str | None = None
        self._node: EmbeddedNode | None = None
        if config.ray_address is None:
            os.environ.pop("RAY_ADDRESS", None)
            os.environ.update(private_ray_environment(proxy_host=config.host))
            self._node = EmbeddedNode({})

    @property
    def log_folder(self) -> str | None:
        return str(self._node.folder / "session_latest" / "logs") if self._node else None

    def connect(self) -> str:
        """Join the cluster, and return this node's address in it."""
        if self._config.ray_address is not None:
            _check_reachable(self._config.ray_address)
        import_quickly("shoal.cluster.app")  # while the node starts
        import ray

        address = self._node.wait_for_address() if self._node else self._config.ray_address
        try:
            # Ray puts the working folder first on every worker's path, where the user's own
            # `tokenizers.py`, or a clone named `shoal`, would hide what is installed.
            with chdir(os.path.dirname(sys.executable)), ray_internals.without_error_listener():
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray raises many kinds, some from its native library
            cause = " ".join(str(error).split())[:300]
            raise SetupError(f"cannot join Ray at {address}: {cause}") from None
        return str(ray.util.get_node_ip_address())

    def find_room(self, config: Config) -> tuple[Config, str | None]:
        """`config` with its device decided, and a warning if that leaves a GPU unused."""
        from shoal.cluster.on_ray.device_choice import choose_device

        self._check_name_is_free()
        config, warning, self._unused_gpu_note = choose_device(
            config, ranks_run_here=self._node is not None
        )
        self._check_room(config)
        return config, warning

    def line_up(self, config: Config, survey: Survey) -> tuple[Lineup, str | None]:
        """The same for a config with `models`. One that will never fit is refused alone."""
        import ray

        from shoal.cluster.on_ray.device_choice import choose_devices
        from shoal.cluster.sharing import planning
        from shoal.worker.loading.commits import with_commits

        self._check_name_is_free()
        configs, warning, self._unused_gpu_note = choose_devices(
            config.each_model(), ranks_run_here=self._node is not None
        )
        models = planning.prepared(configs, lambda each: preflight.read_files(with_commits(each)))
        gpus = int(ray.cluster_resources().get("GPU", 0)) if self._node else None
        lineup = planning.line_up(config, models, own_gpus=gpus, survey=survey)
        return replace(lineup, models=[*map(self._with_refusal, lineup.models)]), warning

    def _with_refusal(self, model: ListedModel) -> ListedModel:
        try:
            self._check_room(model.config)
        except SetupError as error:
            return replace(model, refusal=model.refusal or str(error))
        return model

    def _check_room(self, config: Config) -> None:
        """Refuse what will never fit. A range of replicas on a joined Ray may wait for nodes."""
        import ray

        found = ray.cluster_resources()
        is_fixed = all(isinstance(n, int) for n in (config.replicas, config.prefill_replicas))
        if config.device == "cuda" and (self._node or is_fixed):
            preflight.check_gpus(config, int(found.get("GPU", 0)))
        if self._node is None:
            return
        if (config.ranks_per_node or config.num_ranks) < config.num_ranks:
            raise SetupError("ranks_per_node spreads a replica over nodes: give --ray-address")
        for name, amount in config.rank_resources.items():
            needed = amount * config.num_ranks * config.first_replicas
            if needed > (has := found.get(name, 0)):
                raise SetupError(f"rank_resources: {needed:g} {name} needed, and {has:g} found")

    def deploy(self, config: Config, console: Endpoint, lineup: Lineup | None = None) -> None:
        """Returns once Serve has the order. The gateways tell `console` when they are up."""
        import ray
        from ray import serve

        from shoal.cluster import app
        from shoal.cluster.on_ray.site import Site

        direct = config.ingress != "proxy"
        site = Site(
            direct=direct,
            unused_gpu_note=self._unused_gpu_note,
            share_ports=config.gateways > 1 or self._node is None,
            console=console,
            node_id=ray.get_runtime_context().get_node_id() if direct else None,
            working_folder=os.getcwd(),
        )
        application = app.assemble(config, site, lineup)
        logging.getLogger("ray.serve").disabled = True
        if direct:
            serve.start(proxy_location="Disabled")
        else:
            serve.start(
                proxy_location="EveryNode",
                http_options={"host": config.host, "port": config.port},
                grpc_options={
                    "port": config.grpc_port,
                    "grpc_servicer_functions": list(app.GRPC_SERVICER_FUNCTIONS),
                },
            )
        self._check_name_is_free()  # again, since starting Serve takes seconds
        target = serve.RunTarget(application, APPLICATION, route_prefix=None if direct else "/")
        serve.run_many(
            [target],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )
        self._deployed_at = serve.status().applications[APPLICATION].last_deployed_time_s

    def is_running(self) -> bool:
        """Whether Serve counts the application as up. Raises if Serve has given up on it."""
        from ray import serve

        status = serve.status().applications[APPLICATION]
        gateway = status.deployments.get("gateway")
        # Of several models, one that is lost during the start has Serve say so for a moment.
        is_one_model = self._config.models and gateway and gateway.status != "DEPLOY_FAILED"
        if status.status == "DEPLOY_FAILED" and not is_one_model:
            messages = [d.message for d in status.deployments.values() if d.message]
            cause = " ".join(" ".join(messages or [status.message]).split())[-400:]
            raise SetupError(f"the server could not start; is there enough memory? {cause}")
        return gateway is not None and "RUNNING" in gateway.replica_states

    def check(self) -> str | None:
        """Raise if the embedded Ray has died, or return a warning. Does not block."""
        if self._node is None:
            return None
        if not self._node.is_alive():
            raise SetupError(f"the embedded Ray has died: {self._node.autopsy()}")
        with suppress(OSError):  # a cleaner of temporary files may have taken the folder
            return self._node.free_some_disk()
        return None

    def withdraw(self) -> None:
        """Remove the application from a joined cluster, unless another has taken its place."""
        if self._node is None and self._deployed_at is not None:
            from ray import serve

            applications = serve.status().applications
            ours = applications.get(APPLICATION)
            if ours is not None and ours.last_deployed_time_s == self._deployed_at:
                # Serve's listeners are fixed when it starts, so leave none behind for the next.
                serve.shutdown() if len(applications) == 1 else serve.delete(APPLICATION)

    def stop_node(self) -> None:
        if self._node is not None:
            self._node.stop()

    def _check_name_is_free(self) -> None:
        """Serve would replace an application of the same name without a word."""
        from ray import serve

        if self._node is None and APPLICATION in serve.status().applications:
            raise SetupError(
                f"the Ray cluster at {self._config.ray_address} already runs an application named "
                f"{APPLICATION}; stop the `shoal serve` that started it, or remove it with "
                f"ray.serve.delete({APPLICATION!r})"
            )


def _check_reachable(address: str) -> None:
    """Ray would try a wrong address for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise SetupError(f"--ray-address takes HOST:PORT of Ray's head, or auto, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _REACH_S).close()
    except (OSError, UnicodeError) as error:
        raise SetupError(f"no Ray cluster answers at {address}: {error}") from None
