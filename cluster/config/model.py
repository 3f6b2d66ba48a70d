"""Every setting of a server. Flags, `SHOAL_*` variables, files and the chart all end up here."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PrivateAttr

from shoal.cluster.api.settings import ApiSettings
from shoal.cluster.routing.autoscaling import AutoscalingSettings
from shoal.cluster.routing.policies import DEFAULT_POLICY, PolicyName
from shoal.engine.settings import EngineSettings

_RANGE = re.compile(r"\s*(\d{1,5})\s*(?::\s*(\d{1,5})\s*)?", re.ASCII)


def _replica_range(value: object) -> int | str:
    match = _RANGE.fullmatch(str(value))
    if not match:
        raise ValueError("write a count such as 2, or a range such as 0:4")
    least, most = int(match[1]), int(match[2] or match[1])
    if most < 1:
        raise ValueError("must allow at least one replica")
    if least > most:
        raise ValueError(f"the minimum, {least}, is above the maximum, {most}")
    return most if least == most else f"{least}:{most}"


class Config(ApiSettings, EngineSettings):
    """The engine's settings, the fronts' settings, and the cluster's own."""

    replicas: Annotated[int | str, BeforeValidator(_replica_range)] = Field(
        1, description="A count, or MIN:MAX to autoscale. MIN may be 0."
    )
    autoscaling: AutoscalingSettings = Field(
        AutoscalingSettings(), description="How the count moves between MIN and MAX."
    )
    routing: PolicyName = Field(DEFAULT_POLICY, description="How a request's replica is chosen.")
    gateways: int = Field(1, ge=1, description="Gateway processes.")

    max_queued: int = Field(
        1024, ge=0, description="Sequences that may wait, per gateway. More are refused with 429."
    )
    stall_timeout_s: float = Field(
        60, gt=0, description="A step or a silence this long means that the replica is lost."
    )
    replica_wait_s: float = Field(
        300, ge=0, description="How long a request waits while no replica is ready."
    )
    drain_timeout_s: float = Field(
        60, ge=0, description="How long a stopping gateway or replica lets its streams run on."
    )

    ray_address: str | None = Field(
        None, min_length=1, description="A Ray cluster to join. Unset, Shoal starts its own."
    )
    ingress: Literal["auto", "direct", "proxy"] = Field(
        "auto",
        description="Who listens: the gateways, or Serve's proxies. "
        "auto is direct under `shoal serve`, else proxy.",
    )
    ranks_per_node: int | None = Field(
        None,
        ge=1,
        description="Puts a replica's ranks on separate nodes, this many on each. "
        "Unset, they take as few nodes as they can.",
    )
    rank_resources: dict[str, Annotated[float, Field(gt=0)]] = Field(
        {}, description="Ray resources that each rank reserves, such as CPU or a custom one."
    )

    _listed_as: str | None = PrivateAttr(None)

    @property
    def listed_as(self) -> str | None:
        """Its first name, if this is the config of one entry of `models`."""
        return self._listed_as

    @property
    def min_replicas(self) -> int:
        return int(str(self.replicas).partition(":")[0])

    @property
    def max_replicas(self) -> int:
        return int(str(self.replicas).rpartition(":")[2])

    def engine_settings(self) -> EngineSettings:
        """The part that ranks need. It holds no key."""
        given = self.model_fields_set & EngineSettings.model_fields.keys()
        return EngineSettings(**{name: getattr(self, name) for name in given})
