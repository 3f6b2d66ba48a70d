"""What a replica reserves from Ray, and so what it may assume about its host."""

import math
from typing import Any

import psutil
import ray

from shoal.cluster.config.model import Config
from shoal.cluster.sharing.hosts import ranks_on_a_host

# Not a whole CPU, so that ranks may outnumber cores, but enough to keep off a head that has none.
_TOKEN_CPU = 0.01


def rank_resources(config: Config) -> dict[str, float]:
    gpu = {"GPU": 1.0} if config.device == "cuda" else {}
    return {"CPU": _TOKEN_CPU} | gpu | config.rank_resources


def bundle_index(config: Config, rank: int) -> int:
    return rank // (config.ranks_per_node or 1)


def bundles(config: Config) -> list[dict[str, float]]:
    """The placement group: one bundle per rank, or per node if `ranks_per_node` is set."""
    indices = [bundle_index(config, rank) for rank in range(config.num_ranks)]
    each = rank_resources(config)
    return [
        {name: round(amount * indices.count(index), 4) for name, amount in each.items()}
        for index in range(indices[-1] + 1)
    ]


def actor_options(resources: dict[str, float]) -> dict[str, Any]:
    """The same resources as Ray's actors spell them."""
    custom = dict(resources)
    options: dict[str, Any] = {"num_cpus": custom.pop("CPU"), "num_gpus": custom.pop("GPU", 0)}
    if "memory" in custom:
        options["memory"] = int(custom.pop("memory"))
    return options | {"resources": custom}


def has_room_for_another(config: Config) -> bool:
    """Whether one more replica like this process's could start now."""
    free, ranks = ray.available_resources(), config.num_ranks
    if any(free.get(name, 0) < each * ranks for name, each in rank_resources(config).items()):
        return False
    if config.device == "cuda":
        return True
    # A pool that is sized by what is free would come out too small for good.
    needed = (psutil.Process().memory_info().rss + (config.kv_memory or 0)) * ranks
    return config.memory_fraction is None and psutil.virtual_memory().available > 2 * needed


def replicas_on_host(config: Config, ranks_here: int) -> int:
    """How many replicas may come to share this host's cores and memory, this one included."""
    return max(_most_on_host(config, ranks_here), 1)


def copies_on_host(config: Config) -> int:
    """The same of another model, counting only replicas that compute on the CPU."""
    return _most_on_host(config, ranks_on_a_host(config)) if config.device == "cpu" else 0


def _most_on_host(config: Config, ranks_here: int) -> int:
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    node_id = ray.get_runtime_context().get_node_id()
    host = next(node for node in nodes if node["NodeID"] == node_id)["NodeManagerHostname"]
    here = [node["Resources"] for node in nodes if node["NodeManagerHostname"] == host]
    if not (config.device == "cuda" or config.rank_resources):
        return math.ceil(config.most_replicas * len(here) / len(nodes))
    each = rank_resources(config).items()
    fit = sum(
        min(int(has.get(name, 0) / (amount * ranks_here) + 1e-6) for name, amount in each)
        for has in here
    )
    return min(fit, config.most_replicas)
