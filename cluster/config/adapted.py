"""A `model` that holds an adapter is served as its base model, with that adapter on its names."""

from shoal.cluster.config.model import Config
from shoal.engine.errors import SetupError
from shoal.worker.adapters.sources import split_adapter


def with_own_adapter(config: Config) -> Config:
    """It may ask the Hub. Call it once, before anything reads the model's files."""
    base, source = split_adapter(config)
    names = config.served_model_name or [config.model]
    if taken := sorted(config.adapters.keys() & names):
        raise SetupError(f"adapters: {taken[0]!r} is the name of the model")
    if source is None:
        return config
    adapters = dict.fromkeys(names, source) | config.adapters
    return base.model_copy(update={"served_model_name": names, "adapters": adapters})
