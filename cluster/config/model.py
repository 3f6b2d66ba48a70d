"""Every setting of a server. Flags, `SHOAL_*` variables, files and the chart all end up here."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PrivateAttr, model_validator

from shoal.cluster.api.settings import AnswerSettings, ApiSettings
from shoal.cluster.routing.autoscaling import AutoscalingSettings
from shoal.cluster.routing.policies import DEFAULT_POLICY, PolicyName
from shoal.engine.settings import EngineSettings

_RANGE = re.compile(r"\s*(\d{1,5})\s*(?::\s*(\d{1,5})\s*)?", re.ASCII)
# They describe one checkpoint, so they cannot be the defaults of several.
OWN_KEYS = (
    "model",
    "revision",
    "tokenizer",
    "hf_overrides",
    "served_model_name",
    "chat_template",
    "adapters",
    "assistant_models",
    "draft_head",
)


def _range_from_zero(value: object) -> int | str:
    match = _RANGE.fullmatch(str(value))
    if not match:
        raise ValueError("write a count such as 2, or a range such as 0:4")
    least, most = int(match[1]), int(match[2] or match[1])
    if least > most:
        raise ValueError(f"the minimum, {least}, is above the maximum, {most}")
    return most if least == most else f"{least}:{most}"


def _replica_range(value: object) -> int | str:
    if (counts := _range_from_zero(value)) == 0:
        raise ValueError("must allow at least one replica")
    return counts


class ModelSettings(AnswerSettings, EngineSettings):
    """All that may differ between two models of one server."""

    replicas: Annotated[int | str, BeforeValidator(_replica_range)] = Field(
        1, description="A count, or MIN:MAX to autoscale. MIN may be 0."
    )
    prefill_replicas: Annotated[int | str, BeforeValidator(_range_from_zero)] = Field(
        0, description="Further replicas that only compute long prompts. A count, or MIN:MAX."
    )
    prefill_threshold: int = Field(
        512, ge=1, description="A prompt with this many uncached tokens goes to a prefill replica."
    )
    autoscaling: AutoscalingSettings = Field(
        AutoscalingSettings(), description="How the count moves between MIN and MAX."
    )
    routing: PolicyName = Field(DEFAULT_POLICY, description="How a request's replica is chosen.")
    rebalancing: bool = Field(True, description="Move requests off a replica that is overloaded.")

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

    ranks_per_node: int | None = Field(
        None,
        ge=1,
        description="Puts a replica's ranks on separate nodes, this many on each. "
        "Unset, they take as few nodes as they can.",
    )
    rank_resources: dict[str, Annotated[float, Field(gt=0)]] = Field(
        {}, description="Ray resources that each rank reserves, such as CPU or a custom one."
    )

    @property
    def names(self) -> list[str]:
        return self.served_model_name or [self.model]


class ModelEntry(ModelSettings):
    """One of several models. What it leaves out comes from the top level, and null unsets that."""

    @model_validator(mode="before")
    @classmethod
    def _has_model(cls, values: Any) -> Any:
        if isinstance(values, str):
            return {"model": values}
        if not isinstance(values, dict):
            return values
        if misplaced := sorted((values.keys() & Config.model_fields) - cls.model_fields.keys()):
            raise ValueError(f"{misplaced[0]} is the whole server's: put it at the top level")
        if not values.get("model"):
            raise ValueError("it needs `model`, a Hub name or a folder")
        optional = {key for key, field in cls.model_fields.items() if field.default is None}
        return {key: value for key, value in values.items() if value is not None or key in optional}


def _no_clash(entries: list[ModelEntry]) -> list[ModelEntry]:
    owners: dict[str, int] = {}
    for index, entry in enumerate(entries):
        for name in (*entry.names, *entry.adapters):
            if owners.setdefault(name, index) != index:
                raise ValueError(
                    f"entries {owners[name] + 1} and {index + 1} both answer to {name[:128]!r}; "
                    "rename one, as with served_model_name"
                )
    return entries


class Config(ApiSettings, ModelSettings):
    """The engine's settings, the fronts' settings, and the cluster's own."""

    models: Annotated[list[ModelEntry], AfterValidator(_no_clash)] = Field(
        [], description="Several models behind one port, each with its own keys, in place of model."
    )
    gateways: int = Field(1, ge=1, description="Gateway processes.")
    ray_address: str | None = Field(
        None, min_length=1, description="A Ray cluster to join. Unset, Shoal starts its own."
    )
    ingress: Literal["auto", "direct", "proxy"] = Field(
        "auto",
        description="Who listens: the gateways, or Serve's proxies. "
        "auto is direct under `shoal serve`, else proxy.",
    )

    _listed_as: str | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _model_or_models(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and values.get("models")):
            return values
        if values.get("model"):
            raise ValueError("give `model` or `models`, not both; MODEL and SHOAL_MODEL count too")
        if own := [key for key in OWN_KEYS if values.get(key)]:
            raise ValueError(f"{own[0]} belongs to one model: beside `models`, put it in an entry")
        return values | {"model": "several models"}

    def each_model(self) -> list[Self]:
        """For each model, the config that would serve it alone."""
        return [self._with(entry) for entry in self.models] or [self]

    def without_keys(self) -> Self:
        """For processes that check none."""
        return self.model_copy(
            update={"api_key": [], "admin_key": [], "metrics_key": [], "tenants": {}}
        )

    def _with(self, entry: ModelEntry) -> Self:
        own = {
            key: _over(getattr(entry, key), getattr(self, key)) for key in entry.model_fields_set
        }
        # At the top level, these bound all the models together.
        own |= {"memory_fraction": entry.memory_fraction, "memory_limit": entry.memory_limit}
        config = self.without_keys().model_copy(update=own | {"models": []})
        config._listed_as = entry.names[0]
        return config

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

    @property
    def max_prefill_replicas(self) -> int:
        return int(str(self.prefill_replicas).rpartition(":")[2])

    @property
    def first_replicas(self) -> int:
        """Of both kinds, as the server starts. One of each shows that it can load."""
        prefill = max(self.of_prefill().min_replicas, min(self.max_prefill_replicas, 1))
        return max(self.min_replicas, 1) + prefill

    @property
    def most_replicas(self) -> int:
        """Of both kinds."""
        return self.max_replicas + self.max_prefill_replicas

    def of_prefill(self) -> Self:
        """With the count of the prefill replicas in place of the others'."""
        return self.model_copy(update={"replicas": self.prefill_replicas, "prefill_replicas": 0})

    def engine_settings(self) -> EngineSettings:
        """The part that ranks need. It holds no key."""
        given = self.model_fields_set & EngineSettings.model_fields.keys()
        return EngineSettings(**{name: getattr(self, name) for name in given})


def _over(own: Any, default: Any) -> Any:
    """Mappings merge by key, as those of a flag and a file do."""
    if isinstance(own, BaseModel):
        return default.model_copy(update=own.model_dump(exclude_unset=True))
    return default | own if isinstance(own, dict) and isinstance(default, dict) else own
