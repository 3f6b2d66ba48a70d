"""Decides `device: auto` once for a deployment, so that ranks run on what Ray reserves for them."""

from collections.abc import Sequence
from typing import NamedTuple

import ray

from shoal.cluster.config.model import Config
from shoal.worker.devices.availability import cuda_failure_in_child, has_gpu_hardware


class DeviceChoice(NamedTuple):
    config: Config  # with `device` decided
    warning: str | None = None  # why this machine's GPU goes unused
    if_node_has_gpu: str | None = None  # the same, for a replica that finds one on its node


def choose_device(config: Config, *, ranks_run_here: bool = False) -> DeviceChoice:
    """Where ranks run elsewhere, only they can try CUDA, and they fail with its reason."""
    if config.device != "auto":
        return DeviceChoice(config)
    on_cpu, on_gpu = (config.model_copy(update={"device": kind}) for kind in ("cpu", "cuda"))
    if "GPU" in config.rank_resources:
        return DeviceChoice(on_gpu)
    asks_ray = ray.is_initialized()  # `serve run` builds an application before it connects
    if not (ray.cluster_resources().get("GPU") if asks_ray else has_gpu_hardware()):
        where = "Ray had no GPU" if asks_ray else "the machine that deployed it has no GPU"
        note = f"running on the CPU, though this node has a GPU: {where}; set device to cuda"
        return DeviceChoice(on_cpu, if_node_has_gpu=note)
    if (ranks_run_here or not asks_ray) and (failure := cuda_failure_in_child()):
        warning = f"running on the CPU, though this machine has a GPU: CUDA failed ({failure})"
        return DeviceChoice(on_cpu, warning)
    return DeviceChoice(on_gpu)


def choose_devices(
    configs: Sequence[Config], *, ranks_run_here: bool = False
) -> tuple[list[Config], str | None, str | None]:
    """The same for several models, with CUDA tried once."""
    undecided = [c for c in configs if c.device == "auto" and "GPU" not in c.rank_resources]
    choice = choose_device((undecided or configs)[0], ranks_run_here=ranks_run_here)
    decided = [
        config.model_copy(update={"device": choice.config.device})
        if config in undecided
        else choose_device(config).config
        for config in configs
    ]
    return decided, choice.warning, choice.if_node_has_gpu
