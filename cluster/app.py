"""The Ray Serve application: gateways in front of replicas.

applications:
  - import_path: shoal.cluster.app:build_app
    args: {model: HuggingFaceTB/SmolLM2-135M-Instruct, replicas: "1:4"}
"""

import logging
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from shoal.cluster.api.telemetry.tracing import trace_variables
from shoal.cluster.config.adapted import with_own_adapter
from shoal.cluster.config.model import Config
from shoal.cluster.config.sources import load_config
from shoal.cluster.config.yaml_file import NO_SECRET, is_secret
from shoal.cluster.gateway.deployment import Gateway, ProxiedGateway
from shoal.cluster.gateway.hosted import DeployedModel
from shoal.cluster.on_ray.device_choice import choose_devices
from shoal.cluster.on_ray.router_actor import model_key
from shoal.cluster.on_ray.site import Site
from shoal.cluster.replica import resources
from shoal.cluster.replica.deployment import Replica
from shoal.cluster.replica.listed import ListedReplica
from shoal.cluster.replica.ray_ranks import KEEP_GPUS_VISIBLE
from shoal.cluster.routing.autoscaling import BlockDemandPolicy
from shoal.cluster.sharing.lineup import Lineup, ListedModel
from shoal.cluster.sharing.planning import line_up, prepared
from shoal.engine.errors import SetupError
from shoal.worker.loading.commits import with_commits

__all__ = ["build_app"]

# For Serve's `grpc_options`, when its proxies are the ingress.
GRPC_SERVICER_FUNCTIONS = (
    "shoal.protos.generation_pb2_grpc.add_GenerationServiceServicer_to_server",
    "grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server",
)

_AFTER_DRAIN_S = 10.0
_UNLIMITED = 1_000_000  # the gateway bounds its own queue, and answers as the protocols prescribe


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """The application builder for `serve deploy` and KubeRay. `args` are the config file's keys.

    `SHOAL_*` variables fill in what `args` leave out. Pass API keys that way: Serve logs `args`.
    """
    for key, value in args.items():
        if value is None and is_secret(Config, key):
            raise SetupError(f"{key} {NO_SECRET}")
    config = load_config(Config, flags=args)
    configs, warning, note = choose_devices(config.each_model())
    if warning:
        logging.getLogger("shoal").warning(warning)
    site = Site(direct=config.ingress == "direct", unused_gpu_note=note)
    if not config.models:
        return assemble(with_commits(with_own_adapter(configs[0])), site)
    return assemble(config, site, line_up(config, prepared(configs, with_commits), own_gpus=None))


def assemble(config: Config, site: Site, lineup: Lineup | None = None) -> serve.Application:
    """`config` has its device decided and names commits, or has `models` and a `lineup` that do."""
    if config.tls_cert and not site.direct:
        raise SetupError(
            "Serve's gRPC proxy has no TLS: set ingress to direct, or end TLS before it"
        )
    if lineup is None:
        models = [_deploy(Replica, "replica", config.without_keys(), site)]
    else:
        models = [_deploy_listed(model, site, lineup) for model in lineup.models]
    drain_s = config.drain_timeout_s + _AFTER_DRAIN_S
    gateway_class = Gateway if site.direct else serve.ingress()(ProxiedGateway)
    gateway: Any = serve.deployment(gateway_class, name="gateway")
    # `shoal serve` drains the gateways of its own Ray, so one that Serve stops there is frozen.
    is_embedded = site.console is not None and config.ray_address is None
    gateway = gateway.options(
        **_watching(config),
        graceful_shutdown_timeout_s=0 if is_embedded else drain_s,
        **_gateway_placement(site),
        num_replicas=config.gateways,
    )
    # A joined Ray's nodes lack the command's variables. Elsewhere each node's own are meant.
    variables = trace_variables() if site.console is not None else {}
    application: serve.Application = gateway.bind(config, site, models, variables)
    return application


def _deploy_listed(model: ListedModel, site: Site, lineup: Lineup) -> DeployedModel:
    config, key = model.config, model_key(model.config)
    site = replace(site, deployment_id=f"{site.deployment_id}-{key}")
    name = f"replica-{re.sub(r'[^a-zA-Z0-9]+', '-', model.name)[-40:].strip('-')}-{key[:6]}"
    if model.refusal:  # at zero for good, and asking Ray for nothing that it lacks
        config = config.model_copy(update={"replicas": "0:1", "prefill_replicas": 0})
    return _deploy(ListedReplica, name, config, site, lineup, refusal=model.refusal)


def _deploy(
    kind: type[Replica],
    name: str,
    config: Config,
    site: Site,
    *arguments: Lineup,
    refusal: str | None = None,
) -> DeployedModel:
    """Each kind of replica is a deployment of its own, so each scales on its own demand."""
    deployment = _replica_deployment(kind, name, config, site, starts=not refusal)
    replicas, prefill = deployment.bind(config, site, *arguments), None
    if config.prefill_replicas:
        deployment = _replica_deployment(kind, f"prefill-{name}", config.of_prefill(), site)
        prefill = deployment.bind(config, replace(site, role="prefill"), *arguments)
    return DeployedModel(config, site, replicas, prefill, refusal)


def _replica_deployment(
    kind: type[Replica], name: str, config: Config, site: Site, *, starts: bool = True
) -> Any:
    drain_s = config.drain_timeout_s + _AFTER_DRAIN_S
    deployment: Any = serve.deployment(kind, name=name)
    return deployment.options(
        **_watching(config),
        graceful_shutdown_timeout_s=drain_s + site.handover_s(config.replica_wait_s),
        **_scaling(config, starts),
        **_replica_placement(config),
    )


def _watching(config: Config) -> dict[str, Any]:
    return {
        "graceful_shutdown_wait_loop_s": 0.1,
        "health_check_period_s": 2,  # how soon a dead process is replaced
        "health_check_timeout_s": max(config.stall_timeout_s / 3, 5),  # Serve waits for three
        "max_ongoing_requests": _UNLIMITED,
        "logging_config": {"enable_access_log": False},
    }


def _scaling(config: Config, starts: bool) -> dict[str, Any]:
    if config.min_replicas == config.max_replicas:
        return {"num_replicas": config.max_replicas}
    settings = config.autoscaling
    with warnings.catch_warnings():
        # The successor of `metrics_interval_s` is a variable that every node would need.
        warnings.simplefilter("ignore", DeprecationWarning)
        autoscaling = AutoscalingConfig(
            min_replicas=config.min_replicas,
            # One starts at once, so that a model which cannot load fails now.
            initial_replicas=max(config.min_replicas, int(starts)),
            max_replicas=config.max_replicas,
            upscale_delay_s=settings.upscale_delay_s,
            downscale_delay_s=settings.downscale_delay_s,
            look_back_period_s=settings.look_back_s,
            metrics_interval_s=min(settings.look_back_s / 2, 1.0),
            policy=AutoscalingPolicy(
                policy_function=BlockDemandPolicy, policy_kwargs=settings.model_dump()
            ),
        )
    return {"autoscaling_config": autoscaling}


def _replica_placement(config: Config) -> dict[str, Any]:
    actor = resources.actor_options(resources.rank_resources(config))
    if config.num_ranks == 1:
        return {"ray_actor_options": actor}
    if actor["num_gpus"]:
        actor["runtime_env"] = {"env_vars": KEEP_GPUS_VISIBLE}
    return {
        "ray_actor_options": actor,
        "placement_group_bundles": resources.bundles(config),
        "placement_group_strategy": "STRICT_SPREAD" if config.ranks_per_node else "PACK",
    }


def _gateway_placement(site: Site) -> dict[str, Any]:
    actor: dict[str, Any] = {"num_cpus": 0}
    if site.node_id is not None:
        actor["label_selector"] = {"ray.io/node-id": site.node_id}
    elif site.direct:
        return {"ray_actor_options": actor, "max_replicas_per_node": 1}
    return {"ray_actor_options": actor}
