"""Draws up the `Lineup` of a config with `models`. No model's fault is raised from here."""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import partial

from shoal.cluster.background import on_own_thread
from shoal.cluster.config.adapted import with_own_adapter
from shoal.cluster.config.model import Config
from shoal.cluster.sharing import gpus
from shoal.cluster.sharing.lineup import Lineup, ListedModel
from shoal.cluster.sharing.survey import Sizing, Survey
from shoal.engine.cache.memory_plan import Memory
from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings

_PREPARING_S = 20.0


def prepared(configs: Sequence[Config], prepare: Callable[[Config], Config]) -> list[ListedModel]:
    """One that fails or is slow goes on as far as it got. Its gateway and replicas will say why."""
    models = [ListedModel(config) for config in configs]

    def prepare_one(index: int) -> None:
        try:
            config = with_own_adapter(configs[index])
        except SetupError as error:
            models[index] = ListedModel(configs[index], refusal=str(error))
            return
        models[index] = ListedModel(config)
        with suppress(Exception):
            models[index] = ListedModel(prepare(config))

    wait([on_own_thread(partial(prepare_one, index)) for index in range(len(models))], _PREPARING_S)
    return models.copy()


def check_adapter_is_known(config: Config) -> None:
    """An adapter that `prepared` did not get in time must not be taken for a whole model."""
    if config.names[0] not in config.adapters and with_own_adapter(config) is not config:
        raise SetupError(
            f"{config.model!r} holds an adapter that had not arrived when the server started; "
            "it has now, so restart the server"
        )


def line_up(
    server: Config,
    models: Sequence[ListedModel],
    *,
    own_gpus: int | None,
    survey: Survey | None = None,
) -> Lineup:
    """`own_gpus` counts this machine's, if the ranks run here."""
    configs = [model.config for model in models if not model.refusal]
    crowds_gpus = own_gpus is not None and gpus.are_too_few(configs, own_gpus)
    sharers = [
        config
        for config in configs
        if (crowds_gpus if config.device == "cuda" else _may_meet_another(config, configs))
    ]
    sizings: list[Sizing] = []
    gpu = None
    if sharers:
        to_size = [settings_to_size(server, config) for config in sharers]
        sizings, gpu = (survey or Survey()).ask(to_size, with_gpu=crowds_gpus)
    elif survey:
        survey.close()
    found = {config.names[0]: sizing for config, sizing in zip(sharers, sizings, strict=True)}
    return assign(server, models, found, own_gpus if crowds_gpus else None, gpu)


def assign(
    server: Config,
    models: Sequence[ListedModel],
    sizings: dict[str, Sizing],
    scarce_gpus: int | None,
    gpu: Memory | None,
) -> Lineup:
    """`scarce_gpus` is how many there are, if they are too few for every rank to have its own."""

    def sized(model: ListedModel) -> ListedModel:
        sizing = sizings.get(model.name, "it was not expected to share a host")
        return (
            replace(model, unsized=sizing)
            if isinstance(sizing, str)
            else replace(model, need=sizing)
        )

    lineup = Lineup([*map(sized, models)], server.memory_fraction, server.memory_limit)
    if scarce_gpus is None:
        return gpus.as_asked(lineup)
    return gpus.share_gpus(lineup, scarce_gpus, gpu or Memory(0, 0))


def settings_to_size(server: Config, config: Config) -> EngineSettings:
    """With any `memory_fraction`, a CPU's pool is wanted as large as it can be."""
    fills = config.memory_fraction or server.memory_fraction
    return config.model_copy(update={"memory_fraction": 1.0 if fills else None}).engine_settings()


def _may_meet_another(config: Config, configs: Sequence[Config]) -> bool:
    """Models that each ask for a resource of their own, as the chart's do, have their own nodes."""
    return any(
        other is not config
        and other.device == "cpu"
        and not (_custom(config) - _custom(other) and _custom(other) - _custom(config))
        for other in configs
    )


def _custom(config: Config) -> set[str]:
    return config.rank_resources.keys() - {"CPU", "GPU", "memory"}
