"""Reads a checkpoint's config. It needs no torch, so a gateway reads it as a replica does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.engine.errors import SetupError
from shoal.engine.pooling.recipe import CONFIG_FIELD
from shoal.worker.loading.files import CONFIG, QUANTIZATION_CONFIGS, as_utf8, read_json
from shoal.worker.loading.recipes import read_recipe

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def read_config(
    folder: Path, trust_remote_code: bool, overrides: Mapping[str, Any] | None = None
) -> "PreTrainedConfig":
    from transformers import AutoConfig

    what = f"{CONFIG} with hf_overrides" if overrides else CONFIG
    with as_utf8(folder, overrides) as readable, explained(what):
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            readable, trust_remote_code=trust_remote_code
        )
    config.name_or_path = str(folder)
    for name, method in QUANTIZATION_CONFIGS.items():
        if (folder / name).is_file() and not quantization_of(config):
            settings = read_json(folder / name)
            settings["quant_method"] = settings.get("quant_method") or method
            config.quantization_config = settings
    vars(config).pop(CONFIG_FIELD, None)  # only the files below may say
    if recipe := read_recipe(folder, config, overrides or {}):
        setattr(config, CONFIG_FIELD, recipe)
    return config


def quantization_of(config: "PreTrainedConfig") -> Any:
    parts = (config, config.get_text_config(decoder=True))
    names = ("quantization_config", "compression_config")
    return next(filter(None, (getattr(part, name, None) for part in parts for name in names)), None)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """transformers reports a bad file with any of a dozen exceptions, in several paragraphs."""
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise SetupError(
                "this model needs code that ships with it; if you trust that code, pass "
                "--trust-remote-code"
            ) from None
        cause = " ".join(str(error).strip().split("\n\n")[0].split())[:400]
        raise SetupError(f"cannot read {what}: {cause}") from error
